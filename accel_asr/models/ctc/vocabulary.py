"""The vocabulary of a CTC model: its tokenizer, its blank token and its letter case, as a checkpoint stores them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from accel_asr.models.biasing.spelling import TokenTexts, read_token_texts
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.subwords import TranscriptEncoder
from accel_asr.models.pretrained.text_case import normalize_text


@dataclass(frozen=True)
class HeadLayout:
    """How the rows of the CTC head (the output layer), one per token, relate to those of the pretrained model."""

    blank: int  # the id of the blank token
    rows: int  # the number of tokens that the head can predict
    pretrained_rows: int  # how many of the first rows have pretrained weights. It is 0 for a new vocabulary.
    added_characters: Sequence[str] = ()  # the characters that the pretrained vocabulary was extended by

    @property
    def is_pretrained(self) -> bool:
        """Whether the vocabulary is the pretrained model's, with no token added."""
        return self.rows == self.pretrained_rows


class Vocabulary:
    """Converts between text and the tokens of a CTC head."""

    def __init__(self, tokenizer: Any, case: str, head: HeadLayout) -> None:
        self.tokenizer = tokenizer  # from transformers
        self.case = case  # "keep", "lower" or "upper"
        self.head = head
        self._subword_encoder = TranscriptEncoder(tokenizer) if tokenizer.is_fast else None  # wav2vec2's is not
        self._is_known = functools.cache(self._can_write)
        # The word delimiter stands for a space, so it is kept even if the tokenizer lists it as a special token.
        self.word_delimiter: int | None = getattr(tokenizer, "word_delimiter_token_id", None)
        self._skipped_tokens = (set(tokenizer.all_special_ids) - {self.word_delimiter}) | {head.blank}

    def __reduce__(self) -> Any:
        """Leaves out the cache, which cannot be pickled, when the vocabulary is sent to a loader worker."""
        return Vocabulary, (self.tokenizer, self.case, self.head)

    def to_bytes(self) -> bytes:
        """Returns the zip archive that checkpoints store. Existing checkpoints fix the names of its keys."""
        metadata = {
            "case": self.case,
            "blank": self.head.blank,
            "rows": self.head.rows,
            "trained_rows": self.head.pretrained_rows,
            "added": list(self.head.added_characters),
        }
        return Description(metadata, tokenizer=self.tokenizer).to_bytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Vocabulary":
        stored = Description.from_bytes(content)
        metadata = stored.metadata
        head = HeadLayout(metadata["blank"], metadata["rows"], metadata["trained_rows"], metadata["added"])
        return cls(stored.tokenizer, metadata["case"], head)

    def encode(self, text: str) -> list[int]:
        """Returns a transcript's token ids, as the target of the CTC loss.

        They never include the blank, even if the text spells out that token's name. Tokens that the tokenizer has but
        the head has no row for are dropped too.
        """
        tokens = self._tokenize(normalize_text(text, self.case))
        return [token for token in tokens if token != self.head.blank and token < self.head.rows]

    def _tokenize(self, text: str) -> list[int]:
        if self._subword_encoder is not None:
            return self._subword_encoder.encode(text)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @functools.cached_property
    def token_texts(self) -> TokenTexts:
        return read_token_texts(self.detokenize, self.head.rows)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Returns the text of the tokens, without the blank and special tokens."""
        # Merging repeats, with the blanks gone, would turn "ll" into "l".
        text = self.tokenizer.decode(self.text_tokens(tokens), group_tokens=False, clean_up_tokenization_spaces=False)
        return " ".join(text.split())

    def text_tokens(self, tokens: Iterable[int]) -> list[int]:
        """Returns the tokens without the blank and special tokens, such as the one for unknown characters."""
        return [token for token in tokens if token not in self._skipped_tokens]

    def unknown_characters(self, text: str) -> list[str]:
        """Returns the characters of the text that the model cannot write, sorted."""
        characters = set(normalize_text(text, self.case)) - {" "}
        return sorted(character for character in characters if not self._is_known(character))

    def _can_write(self, character: str) -> bool:
        """Returns whether the character has tokens, all with a row in the head, and none the blank or unknown."""
        tokens = self._tokenize(character)
        if not tokens or max(tokens) >= self.head.rows:
            return False
        return self.tokenizer.unk_token_id not in tokens and self.head.blank not in tokens

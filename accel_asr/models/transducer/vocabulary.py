"""The vocabulary of a transducer: its tokenizer, its blank and its letter case, as a checkpoint stores them."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from accel_asr.models.biasing.spelling import TokenTexts, read_token_texts
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.subwords import TranscriptEncoder
from accel_asr.models.pretrained.text_case import normalize_text


@dataclass(frozen=True)
class TokenLayout:
    """How the tokens relate to those of the pretrained model."""

    origin: str  # "kept", "extended" or "new"
    blank: int
    padding: int  # the id that transformers pads labels with
    # For each token, its id in the pretrained model, or None if it is new. The model has a row for each entry.
    pretrained_ids: Sequence[int | None]

    @property
    def rows(self) -> int:
        return len(self.pretrained_ids)


class Vocabulary:
    """Converts between text and a transducer's tokens."""

    def __init__(self, tokenizer: Any, case: str, layout: TokenLayout) -> None:
        self.tokenizer = tokenizer  # from transformers
        self.case = case  # "keep", "lower" or "upper"
        self.layout = layout
        self._encoder = TranscriptEncoder(tokenizer)
        self._text_tokens = {token for token, token_id in tokenizer.get_vocab().items() if self._is_label(token_id)}

    def to_bytes(self) -> bytes:
        """Returns the zip archive that checkpoints store."""
        return Description({"case": self.case, "layout": asdict(self.layout)}, tokenizer=self.tokenizer).to_bytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Vocabulary":
        stored = Description.from_bytes(content)
        return cls(stored.tokenizer, stored.metadata["case"], TokenLayout(**stored.metadata["layout"]))

    @property
    def added_tokens(self) -> list[str]:
        """The tokens that the pretrained model lacks."""
        ids = [token_id for token_id, old_id in enumerate(self.layout.pretrained_ids) if old_id is None]
        return self.tokenizer.convert_ids_to_tokens(ids)

    def _is_label(self, token_id: int) -> bool:
        return token_id != self.layout.blank and token_id < self.layout.rows

    def encode(self, text: str) -> list[int]:
        """Returns a transcript's labels. They hold the unknown token for what `unknown_characters` returns."""
        return list(filter(self._is_label, self._encoder.encode(normalize_text(text, self.case))))

    @functools.cached_property
    def token_texts(self) -> TokenTexts:
        def detokenize(tokens: list[int]) -> str:
            labels = list(filter(self._is_label, tokens))
            return self.tokenizer.backend_tokenizer.decode(labels, skip_special_tokens=True)

        return read_token_texts(detokenize, self.layout.rows)

    def unknown_characters(self, text: str) -> list[str]:
        """Returns the characters of the text that the model cannot write, sorted, and as the tokenizer spells them."""
        characters = set(self._encoder.normalize(normalize_text(text, self.case))) - {" "}
        return sorted(characters - self._text_tokens)

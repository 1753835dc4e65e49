"""A pretrained CTC model's vocabulary: kept, extended or made anew."""

import functools
import json
import tempfile
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import transformers

from accel_asr.errors import UserError
from accel_asr.models.pretrained.family import CASES
from accel_asr.utils.text import format_list

_SPACE = "|"


def _characters_tokenizer(ids: dict[str, int], **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "vocab.json").write_text(json.dumps(ids))
        return transformers.Wav2Vec2CTCTokenizer(str(path), clean_up_tokenization_spaces=False, **settings)


def new_tokenizer(characters: Iterable[str]) -> Any:
    tokens = dict.fromkeys(["<pad>", "<unk>", _SPACE, *sorted(set(characters) - {" "})])
    return _characters_tokenizer({token: n for n, token in enumerate(tokens)}, bos_token=None, eos_token=None)


def extended(tokenizer: Any, characters: Sequence[str], rows: int) -> Any:
    """Every token keeps its number, and the characters follow the head's `rows`."""
    ids = tokenizer.get_vocab()
    taken = set(ids.values())
    ids |= {f"<unused{n}>": n for n in range(max(rows, max(taken) + 1)) if n not in taken}
    ids |= {character: len(ids) + n for n, character in enumerate(characters)}
    special = {name: getattr(tokenizer, name) for name in ("pad_token", "unk_token", "bos_token", "eos_token")}
    if isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        return _characters_tokenizer(ids, word_delimiter_token=tokenizer.word_delimiter_token, **special)
    # `add_tokens` would start a new word after each, so they go into the subword model itself.
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    known = layout["model"]["vocab"]
    if isinstance(known, list):  # unigram: pieces with their scores
        rarest = min(score for _, score in known)
        ids = known + [[token, rarest] for token in sorted(ids, key=ids.__getitem__)[len(known) :]]
    layout["model"]["vocab"] = ids
    backend = type(tokenizer.backend_tokenizer).from_str(json.dumps(layout))
    return type(tokenizer)(tokenizer_object=backend, **special)


def case_of(tokenizer: Any) -> str:
    """The one letter case that a vocabulary has, or "keep" if it has both or neither."""
    plain = (token for token in tokenizer.get_vocab() if len(token) < 3 or token[0] not in "<[")
    letters = "".join(plain)
    return "upper" if letters.isupper() else "lower" if letters.islower() else "keep"


class Vocabulary:
    def __init__(self, tokenizer: Any, blank: int, case: str, rows: int) -> None:
        self.tokenizer, self.blank, self.case, self._rows = tokenizer, blank, case, rows
        self._knows = functools.cache(self._writes)

    def __reduce__(self) -> Any:
        return Vocabulary, (self.tokenizer, self.blank, self.case, self._rows)

    def spelled(self, text: str) -> str:
        return unicodedata.normalize("NFC", CASES[self.case](text))

    def encode(self, text: str) -> list[int]:
        """A transcript that spells out the blank must not put it into a label."""
        ids = self.tokenizer.encode(self.spelled(text), add_special_tokens=False, verbose=False)
        return [token for token in ids if token != self.blank and token < self._rows]

    def _writes(self, character: str) -> bool:
        ids = self.tokenizer.encode(character, add_special_tokens=False)
        return bool(ids) and self.tokenizer.unk_token_id not in ids and self.blank not in ids and max(ids) < self._rows

    def unknown(self, text: str) -> list[str]:
        return sorted(character for character in set(self.spelled(text)) - {" "} if not self._knows(character))

    def decode(self, path: Sequence[int]) -> str:
        """`path` has a token per frame."""
        skipped = set(self.tokenizer.all_special_ids) - {getattr(self.tokenizer, "word_delimiter_token_id", None)}
        ids = [token for n, token in enumerate(path) if n == 0 or token != path[n - 1]]
        ids = [token for token in ids if token != self.blank and token not in skipped]
        return " ".join(self.tokenizer.decode(ids, group_tokens=False, clean_up_tokenization_spaces=False).split())

    def require(self, text: str) -> None:
        if unknown := self.unknown(text):
            raise UserError(
                f"This model's tokenizer cannot be extended by {format_list(map(repr, unknown))}, since it rewrites or "
                'drops them. Set model.vocabulary = "new", or "keep" to leave out those utterances.'
            )

"""Character and SentencePiece vocabularies."""

import io
import itertools
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from accel_asr.errors import UserError

BLANK, UNKNOWN, BOUNDARY = 0, 1, 2  # BOUNDARY starts and ends a sentence for the attention decoder
TOKENS_FILE, PIECES_FILE = "vocabulary.json", "sentencepiece.model"

_SPECIAL = ["<blank>", "<unk>", "<sos/eos>"]


class Vocabulary:
    def __init__(self, assets: Mapping[str, bytes]) -> None:
        self.tokens: list[str] = json.loads(assets[TOKENS_FILE])
        self._ids = {token: number for number, token in enumerate(self.tokens) if number >= len(_SPECIAL)}
        self._pieces = _processor(assets[PIECES_FILE]) if PIECES_FILE in assets else None

    def __len__(self) -> int:
        return len(self.tokens)

    def to_bytes(self) -> bytes:
        return _assets(self.tokens[len(_SPECIAL) :])[TOKENS_FILE]

    def split(self, text: str) -> Sequence[str]:
        text = unicodedata.normalize("NFC", text)
        return text if self._pieces is None else self._pieces.encode(text, out_type=str)

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in self.split(text)]

    def unknown(self, text: str) -> list[str]:
        return sorted({token for token in self.split(text) if token not in self._ids})

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[number] for number in ids if number >= len(_SPECIAL)]
        text = "".join(tokens) if self._pieces is None else self._pieces.decode_pieces(tokens) or ""
        return " ".join(text.split())


def ctc_frames(label: Sequence[int]) -> int:
    """The fewest that can spell a label: a blank must part two tokens that are the same."""
    return len(label) + sum(one == other for one, other in itertools.pairwise(label))


def _processor(model: bytes) -> sentencepiece.SentencePieceProcessor:
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def _assets(tokens: Iterable[str]) -> dict[str, bytes]:
    return {TOKENS_FILE: json.dumps([*_SPECIAL, *tokens], ensure_ascii=False, indent=0).encode()}


def _piece_assets(model: bytes) -> dict[str, bytes]:
    pieces = _processor(model)
    usable = (n for n in range(pieces.get_piece_size()) if not (pieces.is_control(n) or pieces.is_unknown(n)))
    return {**_assets(map(pieces.id_to_piece, usable)), PIECES_FILE: model}


def _sentences(texts: Iterable[str]) -> tuple[list[str], list[str]]:
    """And their characters."""
    sentences = [unicodedata.normalize("NFC", text) for text in texts if text]
    if not sentences:
        raise UserError("Every training transcript is empty, so there is nothing to build a vocabulary from.")
    return sentences, sorted(set().union(*sentences))


def train_pieces(texts: Iterable[str], kind: str, size: int, more_special: int = 0, **settings: Any) -> bytes:
    """A SentencePiece model. `size` is an upper limit: a small corpus gets as many as its text supports."""
    sentences, characters = _sentences(texts)
    # SentencePiece counts its own <unk>, and always needs the mark that starts a word.
    least = len({*characters, " "}) + len(_SPECIAL) + more_special
    if size < least:
        raise UserError(f"model.vocabulary_size is {size}, but the text's characters alone need {least}.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type=kind,
        vocab_size=size - len(_SPECIAL) + 1,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 22,
        num_threads=1,
        minloglevel=2,
        **{"bos_id": -1, "eos_id": -1, **settings},
    )
    return model.getvalue()


def build_vocabulary(texts: Iterable[str], kind: str, size: int) -> dict[str, bytes]:
    return _assets(_sentences(texts)[1]) if kind == "char" else _piece_assets(train_pieces(texts, kind, size))


def read_vocabulary(path: Path) -> dict[str, bytes]:
    """A SentencePiece `.model`, a checkpoint's `vocabulary.json`, or a text file with one character a line."""
    try:
        if path.suffix.lower() == ".model":
            return _piece_assets(path.read_bytes())
        text = path.read_text(encoding="utf-8-sig")
        entries = json.loads(text) if path.suffix.lower() == ".json" else [line.strip() for line in text.split("\n")]
    except OSError as error:
        raise UserError(f"{path}: cannot read model.vocabulary_file: {error.strerror}.") from None
    except (RuntimeError, ValueError):
        raise UserError(f"{path}: this is no SentencePiece model, JSON list or UTF-8 list of characters.") from None
    if not isinstance(entries, list):
        raise UserError(f"{path}: this should hold a JSON list of characters.")
    characters = {" "}
    for number, entry in enumerate(entries, 1):
        if entry not in ("", "<space>", *_SPECIAL):
            if not isinstance(entry, str) or len(entry := unicodedata.normalize("NFC", entry)) != 1:
                raise UserError(f'{path}:{number}: "{entry}" is not one character. For subwords, give a .model file.')
            characters.add(entry)
    return _assets(sorted(characters))

"""Character and SentencePiece vocabularies: building them from text, reading them from files, and using them.

A vocabulary is passed around as *assets*, a dict from a file's name to its bytes, which every checkpoint stores.
`vocabulary.json` lists the tokens by id. A subword vocabulary also has `sentencepiece.model`, which only splits and
joins text: SentencePiece's own ids are not used.
"""

import functools
import io
import itertools
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from accel_asr.errors import UserError
from accel_asr.models.biasing.spelling import TokenTexts, read_token_texts

TOKENS_FILE = "vocabulary.json"
PIECES_FILE = "sentencepiece.model"

BLANK = 0  # CTC's blank
UNKNOWN = 1
BOUNDARY = 2  # starts and ends a sentence for the attention decoder
_SPECIAL_TOKENS = ["<blank>", "<unk>", "<sos/eos>"]  # in the order of those ids
_FIRST_TEXT_ID = len(_SPECIAL_TOKENS)

_MAX_SENTENCE_BYTES = 1 << 22  # SentencePiece skips longer sentences, and its default is only about 4 kB
_LOG_ERRORS_ONLY = 2


class Vocabulary:
    """Converts between text and token ids. Text that spells a special token, such as `<blank>`, never gets its id."""

    def __init__(self, assets: Mapping[str, bytes]) -> None:
        self.tokens: list[str] = json.loads(assets[TOKENS_FILE])
        self._ids = {token: token_id for token_id, token in enumerate(self.tokens) if token_id >= _FIRST_TEXT_ID}
        self._sentencepiece = load_sentencepiece(assets[PIECES_FILE]) if PIECES_FILE in assets else None

    def __len__(self) -> int:
        return len(self.tokens)

    def to_bytes(self) -> bytes:
        """Returns the content of `vocabulary.json`."""
        return _format_tokens(self.tokens[_FIRST_TEXT_ID:])

    def split(self, text: str) -> Sequence[str]:
        """Returns the characters or subwords of the text, including those that the vocabulary lacks."""
        text = unicodedata.normalize("NFC", text)
        if self._sentencepiece is None:
            return text
        return self._sentencepiece.encode(text, out_type=str)

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in self.split(text)]

    def find_unknown(self, text: str) -> list[str]:
        """Returns the distinct tokens of the text that the vocabulary lacks."""
        return sorted({token for token in self.split(text) if token not in self._ids})

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of the ids, without special tokens and with single spaces."""
        tokens = [self.tokens[token_id] for token_id in ids if token_id >= _FIRST_TEXT_ID]
        if not tokens:
            return ""
        text = "".join(tokens) if self._sentencepiece is None else self._sentencepiece.decode_pieces(tokens)
        return " ".join(text.split())

    @functools.cached_property
    def token_texts(self) -> TokenTexts:
        return read_token_texts(self.decode, len(self))


def min_ctc_frames(label: Sequence[object]) -> int:
    """Returns the fewest frames in which CTC can emit the label. Two equal tokens in a row need a blank between."""
    repeats = sum(token == next_token for token, next_token in itertools.pairwise(label))
    return len(label) + repeats


def load_sentencepiece(model: bytes) -> sentencepiece.SentencePieceProcessor:
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def train_sentencepiece(
    texts: Iterable[str], model_type: str, max_size: int, extra_special_tokens: int = 0, **settings: Any
) -> bytes:
    """Trains a `unigram` or `bpe` SentencePiece model, and returns the content of its `.model` file.

    `max_size` includes our special tokens. A small corpus gets only as many pieces as its text supports. `settings` go
    to SentencePiece's trainer. If they add tokens, such as a start token, `extra_special_tokens` must say how many.
    """
    sentences = _normalize_sentences(texts)
    # The space counts even if no sentence has one, because SentencePiece always has its word-start mark.
    min_size = len(set(" ").union(*sentences)) + len(_SPECIAL_TOKENS) + extra_special_tokens
    if max_size < min_size:
        raise UserError(f"model.vocabulary_size is {max_size}, but the text's characters alone need {min_size}.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type=model_type,
        vocab_size=max_size - len(_SPECIAL_TOKENS) + 1,  # SentencePiece counts its own <unk>, which ours replaces
        hard_vocab_limit=False,
        character_coverage=1.0,  # by default, the rarest characters would become <unk>
        normalization_rule_name="identity",  # by default, NFKC would rewrite characters such as "½"
        max_sentence_length=_MAX_SENTENCE_BYTES,
        num_threads=1,
        minloglevel=_LOG_ERRORS_ONLY,
        **{"bos_id": -1, "eos_id": -1, **settings},  # no start or end token of its own, unless `settings` has them
    )
    return model.getvalue()


def build_vocabulary(texts: Iterable[str], token_type: str, max_size: int) -> dict[str, bytes]:
    """Returns the assets of a `char`, `unigram` or `bpe` vocabulary for the texts. `max_size` limits only subwords."""
    if token_type == "char":
        return _make_character_assets(set().union(*_normalize_sentences(texts)))
    return _make_subword_assets(train_sentencepiece(texts, token_type, max_size))


def read_vocabulary(path: Path) -> dict[str, bytes]:
    """Returns the assets of the vocabulary in a user's file.

    The file is a SentencePiece `.model`, a checkpoint's `vocabulary.json`, or text with one character on each line.
    """
    try:
        if path.suffix.lower() == ".model":
            return _make_subword_assets(path.read_bytes())
        text = path.read_text(encoding="utf-8-sig")
        entries = json.loads(text) if path.suffix.lower() == ".json" else [line.strip() for line in text.split("\n")]
    except OSError as error:
        raise UserError(f"{path}: cannot read model.vocabulary_file: {error.strerror}.") from None
    except (RuntimeError, ValueError):
        raise UserError(f"{path}: this is not a SentencePiece model, JSON list or UTF-8 list of characters.") from None
    if not isinstance(entries, list):
        raise UserError(f"{path}: this should hold a JSON list of characters.")

    characters = {" "}  # the space is always a token, whether or not the file lists it
    for line_number, entry in enumerate(entries, 1):
        if entry in ("", "<space>", *_SPECIAL_TOKENS):  # an empty line, or a token that every vocabulary has anyway
            continue
        if isinstance(entry, str):
            entry = unicodedata.normalize("NFC", entry)
        if not isinstance(entry, str) or len(entry) != 1:
            raise UserError(f'{path}:{line_number}: "{entry}" is not one character. For subwords, give a .model file.')
        characters.add(entry)
    return _make_character_assets(characters)


def _normalize_sentences(texts: Iterable[str]) -> list[str]:
    """Returns the texts that are not empty, in Unicode's composed form."""
    sentences = [unicodedata.normalize("NFC", text) for text in texts if text]
    if not sentences:
        raise UserError("Every training transcript is empty, so there is nothing to build a vocabulary from.")
    return sentences


def _format_tokens(text_tokens: Iterable[str]) -> bytes:
    return json.dumps([*_SPECIAL_TOKENS, *text_tokens], ensure_ascii=False, indent=0).encode()


def _make_character_assets(characters: Iterable[str]) -> dict[str, bytes]:
    return {TOKENS_FILE: _format_tokens(sorted(characters))}


def _make_subword_assets(model: bytes) -> dict[str, bytes]:
    """Returns the assets for a SentencePiece model. Our special tokens take the place of the model's own."""
    processor = load_sentencepiece(model)
    pieces = [
        processor.id_to_piece(piece_id)
        for piece_id in range(processor.get_piece_size())
        if not (processor.is_control(piece_id) or processor.is_unknown(piece_id))
    ]
    return {TOKENS_FILE: _format_tokens(pieces), PIECES_FILE: model}

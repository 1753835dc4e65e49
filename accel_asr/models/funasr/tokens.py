"""Tokens for a config that names none, built from the training text as FunASR's recipes would by script."""

from collections.abc import Iterable, Sequence

import sentencepiece

from accel_asr import scoring
from accel_asr.models.components import vocabulary
from accel_asr.models.funasr import files

_GOES_ON = "@@"  # ends a piece that is not its word's last


def for_characters(texts: Iterable[str], size: int, unknown: str) -> dict[str, bytes]:
    """CharTokenizer drops spaces, so a script that has them needs a dictionary of words and their pieces."""
    words = sorted({word for text in texts for word in text.split()})
    spaced = sorted({word.lower() for word in words if not any(map(scoring.is_unspaced, word))})
    entries = {one: [one] for word in words for one in (word.lower() if spaced else word)}
    if spaced:
        model = vocabulary.train_pieces(spaced, "bpe", size, add_dummy_prefix=False)
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model).encode(spaced, out_type=str)
        for word, (*first, last) in zip(spaced, pieces, strict=True):
            entries[word] = [*(piece + _GOES_ON for piece in first), last]
    found = sorted({piece for pieces in entries.values() for piece in pieces} - {unknown})
    assets = {files.TOKENS: files.token_file(["<blank>", "<s>", "</s>", *found, unknown])}
    if spaced:
        assets[files.WORDS] = "".join(f"{word} {' '.join(entries[word])}\n" for word in sorted(entries)).encode()
    return assets


def for_pieces(texts: Iterable[str], size: int, tags: Sequence[str]) -> dict[str, bytes]:
    """Token 0 is CTC's blank, and 1 and 2 start and end a sentence. A tag is one token, with no mark before it."""
    settings = {"bos_id": 1, "eos_id": 2, "user_defined_symbols": list(tags), "add_dummy_prefix": not tags}
    return {files.PIECES: vocabulary.train_pieces(texts, "bpe", size, 2 + len(tags), **settings)}

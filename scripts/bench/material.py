"""Generates what the benchmark trains on: a corpus of noise that is shaped like AISHELL-1, and a random Whisper."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

SAMPLE_RATE = 16_000
FRAMES_PER_SECOND = 100  # FunASR counts lengths in frames of 10 ms
CHARACTERS = [chr(ord("一") + number) for number in range(4230)]  # as many Chinese characters as AISHELL-1 has

_CHARACTERS_PER_SECOND = 3
# Every clip is cut from one long noise, and starts early enough to fit in it.
_NOISE_SECONDS = 600
_MAX_START_SECONDS = 500
_NOISE_AMPLITUDE = 3000  # in 16-bit samples

# The layout of Whisper's multilingual vocabulary.
_TEXT_TOKENS = 50_257
_END_OF_TEXT_ID = _TEXT_TOKENS
_START_OF_TRANSCRIPT_ID = _TEXT_TOKENS + 1
_LANGUAGE_TOKENS = 99
_TIMESTAMP_TOKENS = 1501
_TIMESTAMP_SECONDS = 0.02


class _WhisperSize(NamedTuple):
    width: int
    heads: int
    layers: int  # in the encoder, and again in the decoder


_WHISPER_SIZES = {
    "micro": _WhisperSize(width=32, heads=2, layers=1),  # for tests
    "tiny": _WhisperSize(width=384, heads=6, layers=4),
    "small": _WhisperSize(width=768, heads=12, layers=12),
}


def clip_seconds(clips: int) -> list[float]:
    """Returns the lengths of that many clips: from 1 to 15 s, with a mean of 4.5 s and a long tail, as in AISHELL-1."""
    beyond_one_second = np.random.default_rng(0).gamma(shape=3, scale=3.5 / 3, size=clips).clip(max=14)
    return np.round(beyond_one_second + 1, 2).tolist()


def write_corpus(folder: Path, clips: int) -> None:
    """Writes clips of noise with random Chinese transcripts, their manifest train.jsonl, and characters.txt."""
    (folder / "audio").mkdir(parents=True)
    random = np.random.default_rng(1)
    noise = random.integers(-_NOISE_AMPLITUDE, _NOISE_AMPLITUDE, _NOISE_SECONDS * SAMPLE_RATE, np.int16)
    with (folder / "train.jsonl").open("w", encoding="utf-8") as manifest:
        for number, seconds in enumerate(clip_seconds(clips)):
            path = folder / "audio" / f"{number}.wav"
            start = int(random.integers(_MAX_START_SECONDS * SAMPLE_RATE))
            soundfile.write(path, noise[start : start + round(seconds * SAMPLE_RATE)], SAMPLE_RATE)
            indices = random.integers(len(CHARACTERS), size=round(_CHARACTERS_PER_SECOND * seconds))
            text = "".join(CHARACTERS[index] for index in indices)
            row = {"key": str(number), "source": str(path), "target": text, "duration": seconds}
            for_funasr = {"source_len": round(FRAMES_PER_SECOND * seconds), "target_len": len(text)}
            manifest.write(json.dumps(row | for_funasr) + "\n")
    (folder / "characters.txt").write_text("\n".join(CHARACTERS), encoding="utf-8")


def _build_whisper_tokenizer() -> Any:
    """Returns a tokenizer with the size and the special tokens of Whisper's, in which each character is one token."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    # Each character is three bytes in UTF-8, so two merges make it one token.
    byte_level = ByteLevel(add_prefix_space=False)
    merges = []
    for character in CHARACTERS:
        [(byte_symbols, _offsets)] = byte_level.pre_tokenize_str(character)
        merges.append((byte_symbols[0], byte_symbols[1]))
        merges.append((byte_symbols[:2], byte_symbols[2]))
    merges = list(dict.fromkeys(merges))  # many characters share their first two bytes

    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [f"#{number}" for number in range(_TEXT_TOKENS - len(pieces))]  # unused, to reach the real size
    pieces.append("<|endoftext|>")
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=merges)

    special = ["startoftranscript", *list(LANGUAGES)[:_LANGUAGE_TOKENS]]
    special += ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in special]})
    tokenizer.add_tokens([f"<|{number * _TIMESTAMP_SECONDS:.2f}|>" for number in range(_TIMESTAMP_TOKENS)])
    return tokenizer


def write_whisper(folder: Path, size: str) -> None:
    """Writes a Whisper with the real dimensions and vocabulary size but random weights, as transformers saves one."""
    import transformers

    tokenizer = _build_whisper_tokenizer()
    dimensions = _WHISPER_SIZES[size]
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "d_model": dimensions.width,
        "pad_token_id": _END_OF_TEXT_ID,
        "bos_token_id": _END_OF_TEXT_ID,
        "eos_token_id": _END_OF_TEXT_ID,
        "decoder_start_token_id": _START_OF_TRANSCRIPT_ID,
        "begin_suppress_tokens": None,
    }
    for stack in ("encoder", "decoder"):
        settings[f"{stack}_layers"] = dimensions.layers
        settings[f"{stack}_attention_heads"] = dimensions.heads
        settings[f"{stack}_ffn_dim"] = 4 * dimensions.width
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**settings))
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor()):
        part.save_pretrained(folder)

"""The benchmark's corpus and its random Whisper, made on the spot."""

import json
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000
CHARACTERS = [chr(0x4E00 + number) for number in range(4230)]
WHISPERS = {"micro": (32, 2, 1), "tiny": (384, 6, 4), "small": (768, 12, 12)}  # width, heads, layers

_TEXT_TOKENS = 50_257


def clip_seconds(clips: int) -> list[float]:
    """From 1 to 15 s with a mean of 4.5 s, and a long tail, as in AISHELL-1."""
    return np.round(np.random.default_rng(0).gamma(3, 3.5 / 3, clips).clip(max=14) + 1, 2).tolist()


def write_corpus(folder: Path, clips: int) -> None:
    """Noise, with three characters a second. `source_len` and `target_len` are for FunASR."""
    (folder / "audio").mkdir(parents=True)
    random = np.random.default_rng(1)
    noise = random.integers(-3000, 3000, 600 * RATE, np.int16)
    with (folder / "train.jsonl").open("w", encoding="utf-8") as manifest:
        for number, seconds in enumerate(clip_seconds(clips)):
            path, start = folder / "audio" / f"{number}.wav", int(random.integers(500 * RATE))
            soundfile.write(path, noise[start : start + round(seconds * RATE)], RATE)
            text = "".join(CHARACTERS[one] for one in random.integers(len(CHARACTERS), size=round(3 * seconds)))
            row = {"key": str(number), "source": str(path), "target": text, "duration": seconds}
            manifest.write(json.dumps(row | {"source_len": round(100 * seconds), "target_len": len(text)}) + "\n")
    (folder / "characters.txt").write_text("\n".join(CHARACTERS), encoding="utf-8")


def write_whisper(folder: Path, size: str) -> None:
    """The real dimensions and vocabulary size, with random weights. Each character is one token."""
    import transformers as hf
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    spell = ByteLevel(add_prefix_space=False).pre_tokenize_str
    spelled = [spell(character)[0][0] for character in CHARACTERS]
    merges = list(dict.fromkeys(pair for one in spelled for pair in ((one[0], one[1]), (one[:2], one[2]))))
    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [*(f"#{number}" for number in range(_TEXT_TOKENS - len(pieces))), "<|endoftext|>"]
    tokenizer = hf.WhisperTokenizer(vocab={piece: number for number, piece in enumerate(pieces)}, merges=merges)
    special = ["startoftranscript", *list(LANGUAGES)[:99], "translate", "transcribe", "startoflm", "startofprev"]
    special += ["nospeech", "notimestamps"]
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in special]})
    tokenizer.add_tokens([f"<|{number * 0.02:.2f}|>" for number in range(1501)])

    width, heads, layers = WHISPERS[size]
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    settings: dict = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    settings |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], _TEXT_TOKENS)
    settings |= {"decoder_start_token_id": _TEXT_TOKENS + 1, "begin_suppress_tokens": None}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=len(tokenizer), d_model=width, **settings))
    for part in (model, tokenizer, hf.WhisperFeatureExtractor()):
        part.save_pretrained(folder)

"""Transcribes with transformers and peft alone, and prints the texts as JSON. It imports nothing of accel-asr.

python scripts/real_models/reference.py MODEL FILE...

MODEL is a hub id, which is run as its own model card says, or an export, whose card's code is run.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers

_SAMPLE_RATE = 16_000
_MAX_NEW_TOKENS = 128

Transcriber = Callable[[Any], str]


def _load_published(name: str) -> Transcriber:
    model_type = transformers.AutoConfig.from_pretrained(name).model_type
    auto_class: Any = transformers.AutoModelForCTC if "ctc" in model_type else transformers.AutoModelForSpeechSeq2Seq
    if model_type == "parakeet_tdt":
        auto_class = transformers.AutoModelForTDT
    model = auto_class.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)

    def transcribe(wave: Any) -> str:
        options: dict[str, Any] = {"max_new_tokens": _MAX_NEW_TOKENS} if model_type in ("canary", "whisper") else {}
        if model_type == "canary":
            inputs = processor.apply_transcription_request(audio=wave, source_language="en")
        else:
            inputs = processor(wave, sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        if model_type == "whisper":
            options["language"] = "en"
        output = model.generate(**inputs, **options)
        tokens = output.sequences if model_type == "parakeet_tdt" else output
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    return transcribe


def _load_export(folder: Path) -> Transcriber:
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)

    def transcribe(wave: Any) -> str:
        names = {"folder": str(folder), "wave": wave}
        exec(code, names)
        return names["text"]

    return transcribe


def main(model: str, *files: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transcribe = _load_export(Path(model)) if Path(model).is_dir() else _load_published(model)
    texts = [transcribe(soundfile.read(file, dtype="float32")[0]) for file in files]
    print(json.dumps([" ".join(text.split()) for text in texts]))


if __name__ == "__main__":
    main(*sys.argv[1:])

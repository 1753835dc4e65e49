"""What the exports in transformers' own format share."""

from pathlib import Path
from typing import Any

from accel_asr.models.pretrained.source import transformers_silenced

_PIPELINE_USAGE = """\
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", model=folder)
text = recognise({arguments})["text"]
"""


def save_pretrained(folder: Path, *components: Any) -> None:
    """Saves each model, feature extractor or tokenizer into the folder."""
    with transformers_silenced():
        for component in components:
            component.save_pretrained(folder)


def format_pipeline_usage(*keyword_arguments: str) -> str:
    """Returns the model card's code that transcribes with a pipeline. Each argument is source text, as `name=value`."""
    return _PIPELINE_USAGE.format(arguments=", ".join(["wave", *keyword_arguments]))

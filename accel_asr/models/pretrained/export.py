"""Writes a transformers model as `save_pretrained` does, but one tensor at a time, and with LoRA merged."""

from pathlib import Path
from typing import Any

from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.pretrained.transformers_private import with_published_names
from accel_asr.models.weights.files import SAFETENSORS
from accel_asr.models.weights.lazy import UnreadWeights
from accel_asr.models.weights.streaming import write_tensors
from accel_asr.models.weights.tensors import stored_tensors

# The length limit in exported generation settings. It is a rule of thumb, enough for about 40 s of ordinary speech.
# transformers' own default would cut a transcript much earlier.
MAX_NEW_TOKENS = 400

_LOADING = """\
import transformers

model = transformers.{auto_class}.from_pretrained(folder)
"""
_PIPELINE_FROM_FOLDER = """\
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", model=folder)
"""
_PIPELINE_FROM_MODEL = """\

recognise = transformers.pipeline(
    "automatic-speech-recognition",
    model=model,
    tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
    feature_extractor=transformers.AutoFeatureExtractor.from_pretrained(folder),
)
"""


def save_pretrained(folder: Path, *components: Any) -> None:
    """Saves each config, feature extractor or tokenizer into the folder."""
    with transformers_silenced():
        for component in components:
            component.save_pretrained(folder)


def save_model(folder: Path, hf_model: Any, weights: UnreadWeights) -> None:
    """Saves the model's config, its generation settings and its weights. It must have no LoRA layers left."""
    hf_model.config.architectures = [type(hf_model).__name__]
    hf_model.config.dtype = hf_model.dtype
    save_pretrained(folder, hf_model.config)
    if hf_model.can_generate():
        save_pretrained(folder, hf_model.generation_config)
    tensors = with_published_names(hf_model, stored_tensors(hf_model))
    write_tensors(folder / SAFETENSORS, {name: weights[tensor] for name, tensor in tensors.items()})


def format_loading(auto_class: Any) -> str:
    """Returns the model card's code that loads the export, as `model`."""
    return _LOADING.format(auto_class=auto_class.__name__)


def format_pipeline_usage(*keyword_arguments: str, is_loaded: bool = False) -> str:
    """Returns the model card's code that transcribes with a pipeline. Each argument is source text, as `name=value`.

    `is_loaded` says that earlier lines have loaded `model`, as they do for an adapter.
    """
    pipeline = _PIPELINE_FROM_MODEL if is_loaded else _PIPELINE_FROM_FOLDER
    arguments = ", ".join(["wave", *keyword_arguments])
    return f'{pipeline}text = recognise({arguments})["text"]\n'

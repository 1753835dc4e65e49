"""Exports Whisper for transformers, for peft, and for CTranslate2, which faster-whisper runs on."""

import copy
import functools
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel_asr.errors import import_extra
from accel_asr.models.deployment.exporter import Deployment, RuntimeExporter
from accel_asr.models.pretrained import adapter_export
from accel_asr.models.pretrained.export import format_pipeline_usage, save_model, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.weights.lazy import UnreadWeights
from accel_asr.models.whisper.network import AUTO_CLASS, Network

if TYPE_CHECKING:
    from accel_asr.models.whisper.family import WhisperFamily

# Without tokenizer.json, faster-whisper downloads another model's tokenizer. Without preprocessor_config.json, it
# assumes 80 mel bins.
_FASTER_WHISPER_FILES = ["tokenizer.json", "preprocessor_config.json"]

_FASTER_WHISPER_LOADING = """\
from faster_whisper import WhisperModel

model = WhisperModel(folder)
"""
_FASTER_WHISPER_USAGE = """\
segments, _ = model.transcribe(wave, {arguments})
text = "".join(segment.text for segment in segments)
"""
_FASTER_WHISPER_USAGE_WITH_SUPPRESSED_TOKENS = """\
# With suppress_tokens left out, faster-whisper would keep the model from writing brackets, quotes and the like.
segments, _ = model.transcribe(
    wave, {arguments}, suppress_tokens={suppressed!r}
)
text = "".join(segment.text for segment in segments)
"""


def write_hf(family: "WhisperFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the weights with LoRA merged, the feature extractor, the tokenizer and the generation settings.

    Returns the model card's code.
    """
    model.hf_model.generation_config = _generation_config(family)
    # Older models keep a copy of these generation settings in config.json, which would be out of date.
    for name in ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"):
        vars(model.hf_model.config).pop(name, None)
    save_model(folder, model.hf_model, merge_adapters(model, weights))
    save_pretrained(folder, family.description.extractor, family.description.tokenizer)
    return format_pipeline_usage(*_pipeline_arguments(family))


def write_peft(family: "WhisperFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the adapter and the small files of `write_hf`. Returns the model card's code."""
    adapter_export.require_lora(family)
    changed = adapter_export.find_changed_tensors(family, model, weights)
    adapter_export.write_adapter(family, "pretrained", model.hf_model, weights, changed, folder)
    save_pretrained(folder, family.description.extractor, family.description.tokenizer, _generation_config(family))
    return (
        adapter_export.format_loading(AUTO_CLASS)
        + adapter_export.GENERATION_LOADING
        + format_pipeline_usage(*_pipeline_arguments(family), is_loaded=True)
    )


def _generation_config(family: "WhisperFamily") -> Any:
    """Returns the pretrained generation settings, with the run's language and suppressed tokens."""
    generation = copy.deepcopy(family.description.generation)
    generation.suppress_tokens = family.text_settings.suppressed.anywhere
    generation.begin_suppress_tokens = family.text_settings.suppressed.at_start
    if family.vocabulary.is_multilingual:
        generation.task = "transcribe"
        generation.language = family.language
    return generation


def _pipeline_arguments(family: "WhisperFamily") -> list[str]:
    arguments = ["return_timestamps=True"] if family.text_settings.trains_timestamps else []
    # The pipeline would use a beam of 5. The card's code decodes greedily, as this package does by default.
    return [*arguments, 'generate_kwargs={"num_beams": 1}']


def _require_ctranslate2(family: "WhisperFamily") -> None:
    import_extra("ctranslate2.converters", "ctranslate2")


def _require_faster_whisper() -> None:
    import_extra("faster_whisper", "ctranslate2")


def _write_ctranslate2(family: "WhisperFamily", model: Network, weights: UnreadWeights, folder: Path) -> Deployment:
    merged = merge_adapters(model, weights)
    convert = functools.partial(_convert_for_ctranslate2, family, model, merged, folder)
    convert(quantization=None)
    to_int8 = functools.partial(convert, quantization="int8")
    return Deployment(_FASTER_WHISPER_LOADING, _format_faster_whisper_usage(family), to_int8)


def _convert_for_ctranslate2(
    family: "WhisperFamily", model: Network, weights: UnreadWeights, folder: Path, quantization: str | None
) -> None:
    """Writes the transformers export and converts it. The result replaces any earlier one in the folder."""
    from ctranslate2 import converters

    hf_folder = folder / "hf"
    converted_folder = folder / "converted"
    write_hf(family, model, weights, hf_folder)
    with transformers_silenced():
        converters.TransformersConverter(str(hf_folder)).convert(str(converted_folder), quantization=quantization)
    # The files are moved by hand. The converter's `copy_files` would copy their modes too, which some mounts refuse.
    for path in [*converted_folder.iterdir(), *(hf_folder / name for name in _FASTER_WHISPER_FILES)]:
        path.replace(folder / path.name)
    converted_folder.rmdir()
    shutil.rmtree(hf_folder)


def _format_faster_whisper_usage(family: "WhisperFamily") -> str:
    """Returns code that makes faster-whisper decode the way that the model was trained."""
    suppressed = family.text_settings.suppressed
    arguments = f"language={family.language!r}"
    if not family.text_settings.trains_timestamps:
        arguments += ", without_timestamps=True"
        if family.vocabulary.end not in suppressed.at_start:  # training had examples with an empty transcript
            arguments += ", suppress_blank=False"  # lets the model end at once on audio without speech

    # Fine-tuning stops suppressing the tokens that occur in its transcripts. Only then must the code pass its own list.
    suppressed_by_pretrained = family.description.generation.suppress_tokens or ()
    if set(suppressed.anywhere) == set(suppressed_by_pretrained):
        return _FASTER_WHISPER_USAGE.format(arguments=arguments)
    return _FASTER_WHISPER_USAGE_WITH_SUPPRESSED_TOKENS.format(arguments=arguments, suppressed=suppressed.anywhere)


CTRANSLATE2_EXPORTER = RuntimeExporter(_write_ctranslate2, _require_ctranslate2, _require_faster_whisper)

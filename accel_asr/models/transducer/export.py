"""Exports a transducer as a folder that transformers loads, or its LoRA adapter for peft."""

from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from accel_asr.models.pretrained import adapter_export
from accel_asr.models.pretrained.export import format_loading, save_model, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.transducer import resizing
from accel_asr.models.transducer.network import Network, durations_of
from accel_asr.models.weights.lazy import UnreadWeights

if TYPE_CHECKING:
    from accel_asr.models.transducer.family import TransducerFamily

_USAGE = """\
processor = transformers.AutoProcessor.from_pretrained(folder)

tokens = model.generate(**processor(wave, sampling_rate={sample_rate})).sequences
text = processor.batch_decode(tokens, skip_special_tokens=True)[0]
"""


def write_hf(family: "TransducerFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the weights with LoRA merged, and the processor. Returns the model card's code."""
    model.hf_model.generation_config = _generation_config(family)
    save_model(folder, model.hf_model, merge_adapters(model, weights))
    save_pretrained(folder, _processor(family))
    return format_loading(family.auto_class) + _USAGE.format(sample_rate=family.sample_rate)


def write_peft(family: "TransducerFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the adapter, the layers that were trained whole, and the processor. Returns the model card's code."""
    adapter_export.require_lora(family)
    changed = adapter_export.find_changed_tensors(family, model, weights)
    arguments = []
    layout = family.vocabulary.layout
    if layout.origin != "kept":
        changed |= {tensor for name in resizing.VOCABULARY_LAYERS for tensor in model.get_submodule(name).parameters()}
        arguments = [f"{name}={value}" for name, value in resizing.config_changes(layout).items()]
        arguments.append("ignore_mismatched_sizes=True")  # the adapter brings the layers of the new size
    adapter_export.write_adapter(family, "pretrained", model.hf_model, weights, changed, folder)
    save_pretrained(folder, _processor(family), _generation_config(family))
    loading = adapter_export.format_loading(family.auto_class, arguments) + adapter_export.GENERATION_LOADING
    return loading + _USAGE.format(sample_rate=family.sample_rate)


def _processor(family: "TransducerFamily") -> transformers.ParakeetProcessor:
    tokenizer = family.vocabulary.tokenizer
    return transformers.ParakeetProcessor(
        family.extractor,
        tokenizer,
        blank_token=tokenizer.convert_ids_to_tokens(family.vocabulary.layout.blank),
        decoder_type="tdt" if durations_of(family.config) else "rnnt",
    )


def _generation_config(family: "TransducerFamily") -> transformers.GenerationConfig:
    """Returns the settings with which transformers decodes greedily, for the run's vocabulary."""
    layout = family.vocabulary.layout
    duration_rows = list(range(layout.rows, layout.rows + len(durations_of(family.config))))
    return transformers.GenerationConfig(
        decoder_start_token_id=layout.blank,
        pad_token_id=layout.padding,
        # Without an end token, transformers goes on writing for the shorter rows of a batch. No token has this id.
        eos_token_id=layout.rows,
        suppress_tokens=duration_rows or None,  # or transformers would take a duration for a token
    )

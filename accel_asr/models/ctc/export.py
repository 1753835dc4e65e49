"""Exports a CTC model as a folder that transformers loads, or its LoRA adapter for peft."""

from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from accel_asr.models.ctc import head, language_adapters
from accel_asr.models.ctc.network import Network
from accel_asr.models.family import UnreadWeights
from accel_asr.models.pretrained import adapter_export
from accel_asr.models.pretrained.ctc_models import AUTO_CLASS
from accel_asr.models.pretrained.export import LOADED_MODEL, format_pipeline_usage, save_model, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters

if TYPE_CHECKING:
    from accel_asr.models.ctc.family import CtcFamily


def write_hf(family: "CtcFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the weights with LoRA merged, the feature extractor and the tokenizer. Returns the model card's code."""
    save_model(folder, model.hf_model, merge_adapters(model, weights))
    save_pretrained(folder, family.extractor, family.vocabulary.tokenizer)
    return format_pipeline_usage()


def write_peft(family: "CtcFamily", model: Network, weights: UnreadWeights, folder: Path) -> str:
    """Writes the adapter with the head, the feature extractor and the tokenizer. Returns the model card's code."""
    adapter_export.require_lora(family)
    layout = family.vocabulary.head
    resized: list[nn.Module] = []
    if not layout.is_pretrained:
        resized = [layer for name, layer in model.named_modules() if name in (*head.HEAD_NAMES, head.FEEDBACK_LAYER)]
    changed = adapter_export.find_changed_tensors(family, model, weights)
    changed |= {parameter for layer in resized for parameter in layer.parameters()}
    adapter_export.write_adapter(family, "pretrained", model.hf_model, weights, changed, folder)
    save_pretrained(folder, family.extractor, family.vocabulary.tokenizer)

    description = family.descriptions["pretrained"]
    arguments = []
    if layout.blank != description.config.pad_token_id:
        arguments.append(f"pad_token_id={layout.blank}")
    if language_adapters.ADAPTER_FILE in description.metadata:
        arguments.append(f"target_lang={description.metadata[language_adapters.LANGUAGE]!r}")
    if not any("ForCTC" in name for name in description.config.architectures or ()):  # its config may have no size
        arguments.append(f"vocab_size={layout.rows}")
    resized_by_name = {name: layer for name, layer in model.hf_model.named_modules() if layer in resized}
    loading = adapter_export.format_loading(AUTO_CLASS, *arguments, resized=resized_by_name)
    return loading + format_pipeline_usage(model=LOADED_MODEL)

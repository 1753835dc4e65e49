"""Exports a CTC model as a folder that transformers loads, or its LoRA adapter for peft."""

from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from accel_asr.models.ctc import head, language_adapters
from accel_asr.models.ctc.network import Network
from accel_asr.models.pretrained import adapter_export
from accel_asr.models.pretrained.ctc_models import AUTO_CLASS, has_head
from accel_asr.models.pretrained.export import format_pipeline_usage, save_model, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters
from accel_asr.models.weights.lazy import UnreadWeights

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
    resized = _find_resized_parameters(family, model)
    changed = adapter_export.find_changed_tensors(family, model, weights) | set(resized.values())
    adapter_export.write_adapter(family, "pretrained", model.hf_model, weights, changed, folder)
    save_pretrained(folder, family.extractor, family.vocabulary.tokenizer)

    preparation = []
    for name, parameter in resized.items():
        preparation.append(f'base.get_parameter("{name}").data = torch.empty({list(parameter.shape)})')
    if head.is_self_conditioned(family.config):
        preparation.append("base.config.tie_word_embeddings = False  # or peft looks for word embeddings, and fails")
    loading = adapter_export.format_loading(AUTO_CLASS, _base_arguments(family), preparation)
    return loading + format_pipeline_usage(is_loaded=True)


def _find_resized_parameters(family: "CtcFamily", model: Network) -> dict[str, Tensor]:
    """Returns the parameters of the layers that a changed vocabulary has resized, by their names in transformers."""
    if family.vocabulary.head.is_pretrained:
        return {}
    layers = [model.get_submodule(name) for name in head.vocabulary_layers(family.config)]
    resized = {parameter for layer in layers for parameter in layer.parameters()}
    return {name: parameter for name, parameter in model.hf_model.named_parameters() if parameter in resized}


def _base_arguments(family: "CtcFamily") -> list[str]:
    """Returns the arguments with which transformers loads the model that the run started from."""
    description = family.descriptions["pretrained"]
    layout = family.vocabulary.head
    arguments = []
    if layout.blank != description.config.pad_token_id:
        arguments.append(f"pad_token_id={layout.blank}")
    if language_adapters.ADAPTER_FILE in description.metadata:
        arguments.append(f"target_lang={description.metadata[language_adapters.LANGUAGE]!r}")
    if not has_head(description.config):  # its config may then have no size for one
        arguments.append(f"vocab_size={layout.rows}")
    return arguments

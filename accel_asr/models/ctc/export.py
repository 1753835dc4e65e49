"""Exports a CTC model as a folder that transformers loads."""

from pathlib import Path
from typing import TYPE_CHECKING

from accel_asr.models.ctc.network import Network
from accel_asr.models.pretrained.export import format_pipeline_usage, save_pretrained
from accel_asr.models.pretrained.lora import merge_adapters

if TYPE_CHECKING:
    from accel_asr.models.ctc.family import CtcFamily


def write_hf(family: "CtcFamily", model: Network, folder: Path) -> str:
    """Writes the weights with LoRA merged, the feature extractor and the tokenizer. Returns the model card's code."""
    merge_adapters(model)
    save_pretrained(folder, model.hf_model, family.extractor, family.vocabulary.tokenizer)
    return format_pipeline_usage()

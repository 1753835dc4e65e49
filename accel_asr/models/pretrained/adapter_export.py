"""Writes a LoRA run's adapter as peft saves one, so that peft loads it onto the pretrained model, which is its base.

A part is a top-level module of the family's network. One that was trained whole, such as a CTC head, is saved too.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError, import_extra
from accel_asr.models.pretrained import lora
from accel_asr.models.pretrained.options import LoraSection
from accel_asr.models.weights.lazy import LazyTensor, UnreadWeights
from accel_asr.models.weights.streaming import write_tensors
from accel_asr.models.weights.tensors import is_adapter, name_without_lora, stored_tensors
from accel_asr.utils.text import format_list

if TYPE_CHECKING:
    from accel_asr.models.pretrained.family import PretrainedFamily

_WEIGHTS_FILE = "adapter_model.safetensors"
_NAME_PREFIX = "base_model.model."  # peft's wrappers put this before the name of each tensor

_USAGE = """\
import peft, torch, transformers

adapter = peft.PeftConfig.from_pretrained(folder)
base = transformers.{auto_class}.from_pretrained(
    {arguments}
)
{preparation}model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
"""
GENERATION_LOADING = "model.generation_config = transformers.GenerationConfig.from_pretrained(folder)\n"


def require_lora(family: "PretrainedFamily") -> LoraSection:
    """Returns the job's `model.lora`, or raises `UserError` if it has none."""
    if family.options.lora is None:
        raise UserError("This model was not trained with model.lora, so it has no adapter. Use --format hf.")
    return family.options.lora


def find_changed_tensors(family: "PretrainedFamily", network: nn.Module, weights: UnreadWeights) -> set[Tensor]:
    """Returns the network's tensors that differ from the pretrained model's, apart from the adapters.

    Frozen tensors are compared too, since `model.init_from` may have replaced them.
    """
    pretrained = family.pretrained_weights()
    changed = set()
    for name, tensor in stored_tensors(network).items():
        base_name = name_without_lora(name)
        if is_adapter(name):
            continue
        if base_name not in pretrained or not torch.equal(pretrained[base_name], weights[tensor].read()):
            changed.add(tensor)
    return changed


def write_adapter(
    family: "PretrainedFamily",
    key: str,
    hf_model: Any,
    weights: UnreadWeights,
    changed: Collection[Tensor],
    folder: Path,
) -> None:
    """Writes the adapter for `hf_model`, which is the model that `model.KEY` names, with its `changed` tensors."""
    peft = import_extra("peft", "pretrained")
    settings = require_lora(family)
    layers = lora.find_adapted_layers(hf_model)
    whole_modules = dict(_find_changed_modules(hf_model, set(changed)))
    _refuse_changed_base(whole_modules, family.blocks(hf_model))

    tensors: dict[str, LazyTensor] = {}
    for name, layer in layers.items():
        down, up = lora.matrices(layer)
        tensors[f"{name}.lora_A.weight"] = weights[down]
        tensors[f"{name}.lora_B.weight"] = weights[up]
    for name, module in whole_modules.items():
        tensors |= {
            own: weights[tensor] for own, tensor in module.state_dict(prefix=f"{name}.", keep_vars=True).items()
        }
    base_name, revision = locate_base(family, key)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.resolved_alpha,
        lora_dropout=settings.dropout,
        fan_in_fan_out=any(layer.fan_in_fan_out for layer in layers.values()),
        modules_to_save=list(whole_modules) or None,
        base_model_name_or_path=base_name,
        revision=revision,
        inference_mode=True,
    )
    config.target_modules = list(layers)  # the constructor would make it a set, which is saved in any order
    config.save_pretrained(folder)
    write_tensors(folder / _WEIGHTS_FILE, {_NAME_PREFIX + name: tensor for name, tensor in tensors.items()})


def locate_base(family: "PretrainedFamily", key: str) -> tuple[str, str | None]:
    """Returns the hub id and the revision of the model that `model.KEY` names, or its folder and None."""
    metadata = family.descriptions[key].metadata
    if "revision" in metadata:
        return metadata["name"], metadata["revision"]
    return str(family.source(key).name), None


def _find_changed_modules(module: nn.Module, changed: set[Tensor], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the outermost modules that hold a changed tensor of their own, each with its full name."""
    for name, child in module.named_children():
        if changed.isdisjoint([*child.parameters(recurse=False), *child.buffers(recurse=False)]):
            yield from _find_changed_modules(child, changed, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", child


def _refuse_changed_base(changed_modules: Mapping[str, nn.Module], blocks: Collection[nn.Module]) -> None:
    """Raises `UserError` if blocks with adapters have changed too. peft cannot save a layer both whole and adapted."""
    adapted = {module for block in blocks if lora.find_adapted_layers(block) for module in block.modules()}
    if names := [name for name, module in changed_modules.items() if module in adapted]:
        raise UserError(
            f"The weights under the adapters are not the pretrained model's, in {format_list(names)}. "
            "They came with model.init_from, or that model has changed since. The adapter alone would compute "
            "something else, so use --format hf."
        )


def format_loading(auto_class: Any, arguments: Sequence[str] = (), preparation: Sequence[str] = ()) -> str:
    """Returns the model card's code that loads the adapter onto its base, as `model`.

    Each of the `arguments` for loading the base is source text, as `name=value`. `preparation` holds lines of code
    that change `base` before it gets the adapter.
    """
    all_arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision", "dtype=torch.float32", *arguments]
    lines = "".join(f"{line}\n" for line in preparation)
    return _USAGE.format(auto_class=auto_class.__name__, arguments=", ".join(all_arguments), preparation=lines)

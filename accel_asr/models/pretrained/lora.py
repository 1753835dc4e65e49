"""Adds LoRA adapters to a network with peft, and merges them into its weights for an export.

A part is a top-level module of the network, such as `encoder`. A block is one of its repeated layers.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from accel_asr.errors import UserError, import_extra
from accel_asr.models.pretrained.options import LoraSection
from accel_asr.models.weights.lazy import LazyTensor, UnreadWeights
from accel_asr.models.weights.tensors import fill, is_adapter
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_MAX_LISTED_LAYERS = 20
_ADAPTER_NAME = "default"  # peft's name for a layer's only adapter


def check_parts(settings: LoraSection | None, adaptable: Sequence[str]) -> None:
    """Raises `UserError` if `model.lora.parts` names a part that is not among the adaptable ones."""
    if settings is None:
        return
    for part in settings.parts:
        if part not in adaptable:
            raise UserError(f'model.lora.parts has "{part}", but adapters go into {format_list(adaptable)}.')


def add_adapters(network: nn.Module, blocks: Sequence[nn.Module], parts: Sequence[str], settings: LoraSection) -> None:
    """Adds trainable adapters to the linear layers of the blocks that lie in `parts`.

    Every other parameter stays as trainable or as frozen as it was.
    """
    peft = import_extra("peft", "pretrained")
    layer_names = _choose_layers(network, blocks, parts, settings)
    logger.debug("Adding LoRA adapters of rank %d to %d layers.", settings.rank, len(layer_names))
    # `fan_in_fan_out` tells peft that the weights are stored transposed, as those of GPT-2's `Conv1D` are.
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.resolved_alpha,
        lora_dropout=settings.dropout,
        target_modules=layer_names,
        fan_in_fan_out=isinstance(network.get_submodule(layer_names[0]), Conv1D),
    )
    trainable = {parameter for parameter in network.parameters() if parameter.requires_grad}
    peft.inject_adapter_in_model(config, network)  # this freezes everything but the adapters
    for name in layer_names:
        # peft would cast a half-precision input up to fp32, only for autocast to cast it down again.
        network.get_submodule(name).cast_input_dtype_enabled = False  # type: ignore[assignment]
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(is_adapter(name) or parameter in trainable)


def find_adapted_layers(module: nn.Module) -> dict[str, Any]:
    """Returns the layers that have an adapter, by their names within the module."""
    return {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}


def matrices(layer: Any) -> tuple[Tensor, Tensor]:
    """Returns an adapter's two matrices: A, which projects down to the rank, and B, which projects up again."""
    return layer.lora_A[_ADAPTER_NAME].weight, layer.lora_B[_ADAPTER_NAME].weight


def merge_adapters(network: nn.Module, weights: UnreadWeights) -> UnreadWeights:
    """Puts the plain layers back into the network, and returns its weights with each adapter added to its layer."""
    merged = dict(weights)
    for name, layer in find_adapted_layers(network).items():
        weight = layer.base_layer.weight
        merged[weight] = replace(weights[weight], read=functools.partial(_read_merged, layer, weights))
        network.set_submodule(name, layer.base_layer)
    return merged


def _read_merged(layer: Any, weights: UnreadWeights) -> Tensor:
    down, up = (weights[matrix].read() for matrix in matrices(layer))
    update = up @ down * layer.scaling[_ADAPTER_NAME]
    return weights[layer.base_layer.weight].read() + (update.T if layer.fan_in_fan_out else update)


def load_merged(network: nn.Module, weights: UnreadWeights) -> None:
    """Loads the weights into the network, which then has plain layers with the adapters added to them."""
    fill(merge_adapters(network, weights))


def merge_loaded_adapters(network: nn.Module) -> None:
    """Does what `merge_adapters` does, in place, for a network whose weights are loaded."""
    loaded: UnreadWeights = {parameter: LazyTensor.of(parameter) for parameter in network.parameters()}
    load_merged(network, loaded)


def _choose_layers(
    network: nn.Module, blocks: Sequence[nn.Module], parts: Sequence[str], settings: LoraSection
) -> list[str]:
    """Returns the full names of the layers that get adapters."""
    block_set = set(blocks)
    layer_names: list[str] = []
    for name, module in network.named_modules():
        if module in block_set and name.split(".")[0] in parts:
            layer_names += _find_linear_layers(module, name)
    if not layer_names:
        raise UserError(f"model.lora: there is no linear layer to adapt in {format_list(parts)}.")
    if not settings.layers:
        return layer_names

    # `model.lora.layers` selects layers by the last component of their names, such as "q_proj".
    last_names = list(dict.fromkeys(map(_last_name, layer_names)))
    for requested in settings.layers:
        if requested not in last_names:
            listed = format_list(last_names, _MAX_LISTED_LAYERS)
            raise UserError(f'model.lora.layers: no layer is named "{requested}". There are {listed}.')
    return [name for name in layer_names if _last_name(name) in settings.layers]


def _find_linear_layers(module: nn.Module, name: str) -> Iterator[str]:
    """Yields the full names of the linear layers in a module, whose own full name is `name`."""
    if isinstance(module, nn.Linear | Conv1D):  # Conv1D is GPT-2's linear layer, with a transposed weight
        yield name
        return
    # This module reads the weights of its linear layers instead of calling them, so their adapters would never run.
    if type(module).__name__ == "WavLMAttention":
        return
    for child_name, child in module.named_children():
        yield from _find_linear_layers(child, f"{name}.{child_name}")


def _last_name(name: str) -> str:
    return name.rpartition(".")[2]

"""LoRA: adding adapters to a network, and merging them away."""

from collections.abc import Iterator, Sequence

from torch import nn
from transformers.pytorch_utils import Conv1D

from accel_asr.errors import UserError, import_extra
from accel_asr.models.pretrained.options import LoraSection
from accel_asr.models.weights.tensors import is_adapter
from accel_asr.utils.text import format_list


def _linear_layers(module: nn.Module, name: str) -> Iterator[str]:
    if isinstance(module, nn.Linear | Conv1D):
        yield name
    elif type(module).__name__ != "WavLMAttention":  # it reads its layers' weights, so it would never call an adapter
        for child_name, child in module.named_children():
            yield from _linear_layers(child, f"{name}.{child_name}")


def check_parts(settings: LoraSection | None, adaptable: Sequence[str]) -> None:
    if settings and (wrong := [part for part in settings.parts if part not in adaptable]):
        raise UserError(f'model.lora.parts has "{wrong[0]}", but adapters go into {format_list(adaptable)}.')


def add_adapters(network: nn.Module, blocks: Sequence[nn.Module], parts: Sequence[str], settings: LoraSection) -> None:
    """In the blocks of `parts`. What else is trainable does not change."""
    peft, inside = import_extra("peft", "pretrained"), set(blocks)
    layers = [
        layer
        for name, module in network.named_modules()
        if module in inside and name.split(".")[0] in parts
        for layer in _linear_layers(module, name)
    ]
    endings = dict.fromkeys(layer.rpartition(".")[2] for layer in layers)
    if not layers:
        raise UserError(f"model.lora: there is no linear layer to adapt in {format_list(parts)}.")
    if unknown := [name for name in settings.layers if name not in endings]:
        raise UserError(f'model.lora.layers: no layer is named "{unknown[0]}". There are {format_list(endings, 20)}.')
    layers = [layer for layer in layers if layer.rpartition(".")[2] in (settings.layers or endings)]
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=layers,
        fan_in_fan_out=isinstance(network.get_submodule(layers[0]), Conv1D),
    )
    trainable = {parameter for parameter in network.parameters() if parameter.requires_grad}
    peft.inject_adapter_in_model(config, network)
    for layer in layers:  # peft would cast a half-precision input up to fp32, and autocast would cast it down again
        network.get_submodule(layer).cast_input_dtype_enabled = False  # type: ignore[assignment]
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(is_adapter(name) or parameter in trainable)


def merge_adapters(network: nn.Module) -> None:
    for name, module in list(network.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            network.set_submodule(name, module.base_layer)

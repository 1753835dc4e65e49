"""Putting saved tensors into a model. Nothing may be missing, left over or misshapen."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError
from accel_asr.models.weights.tensors import aliases, name_without_lora, stored_tensors
from accel_asr.utils.text import format_list


def load_pretrained(model: nn.Module, pretrained: Mapping[str, Tensor]) -> None:
    """The tensors that are not among them, such as a new head or adapters, keep their values."""
    here = {name: name_without_lora(name) for name in stored_tensors(model)}
    found = {name: pretrained[plain] for name, plain in here.items() if plain in pretrained}
    load_weights(model, found, "The pretrained model", here.keys() - found.keys())


def load_weights(
    model: nn.Module, saved: Mapping[str, Tensor], source: object, fresh: Collection[str] = (), hint: str = ""
) -> None:
    """Tensors named in `fresh` keep their values. A tied weight may come under any of its names."""
    stored_as, tensors = aliases(model), stored_tensors(model)
    taken = [name for name in saved if name in stored_as and stored_as[name] not in fresh]
    first = {stored_as[name]: name for name in reversed(taken)}
    faults = {
        "it lacks": [name for name in tensors if name not in first and name not in fresh],
        "the model has no place for": [name for name in saved if name not in stored_as],
        "the shape differs for": [
            f"{name} ({list(saved[name].shape)} there, {list(tensors[stored_as[name]].shape)} here)"
            for name in taken
            if saved[name].shape != tensors[stored_as[name]].shape
        ],
        "it has different values for the tied": [
            f"{first[stored_as[name]]} and {name}"
            for name in taken
            if first[stored_as[name]] != name and not torch.equal(saved[name], saved[first[stored_as[name]]])
        ],
    }
    if found := [f"{fault} {format_list(names, 4)}" for fault, names in faults.items() if names]:
        raise UserError(f"{source} does not fit the model: {'; '.join(found)}. {hint}".strip())
    with torch.no_grad():
        for stored, name in first.items():
            tensors[stored].copy_(saved[name])

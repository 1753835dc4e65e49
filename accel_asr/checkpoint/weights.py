"""Copies saved tensors into a model, strictly: none may be missing, left over or of the wrong shape.

A tied weight has several names in the model. Its "stored name" is the first of them, which checkpoints use.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError
from accel_asr.models.weights.tensors import map_stored_names, name_without_lora, stored_tensors
from accel_asr.utils.text import format_list

_MAX_LISTED_TENSORS = 4


def load_pretrained(model: nn.Module, pretrained: Mapping[str, Tensor]) -> None:
    """Loads a pretrained model's tensors. Those that it lacks, such as a new head or adapters, keep their values."""
    loaded = {}
    fresh = set()
    for name in stored_tensors(model):
        pretrained_name = name_without_lora(name)  # LoRA renames the layers that it wraps
        if pretrained_name in pretrained:
            loaded[name] = pretrained[pretrained_name]
        else:
            fresh.add(name)
    load_weights(model, loaded, "The pretrained model", fresh)


def load_weights(
    model: nn.Module, saved: Mapping[str, Tensor], source: object, fresh: Collection[str] = (), hint: str = ""
) -> None:
    """Copies the saved tensors into the model, or raises without changing it if they do not fit.

    Tensors whose stored names are in `fresh` keep their values. A tied weight may be saved under any of its names.
    The error begins with `source`, which says where the tensors come from, and ends with `hint`.
    """
    stored_name_of = map_stored_names(model)
    targets = stored_tensors(model)
    saved_name_of: dict[str, str] = {}  # the tensors to load: from the stored name to the name in `saved`
    unexpected = []
    wrong_shapes = []
    conflicting_ties = []
    for name in saved:
        if name not in stored_name_of:
            unexpected.append(name)
            continue
        stored_name = stored_name_of[name]
        if stored_name in fresh:
            continue
        saved_shape = saved[name].shape
        model_shape = targets[stored_name].shape
        if saved_shape != model_shape:
            wrong_shapes.append(f"{name} ({list(saved_shape)} there, {list(model_shape)} here)")
        # If `saved` has a tied weight under several names, the first is loaded, and the others must equal it.
        first_name = saved_name_of.setdefault(stored_name, name)
        if first_name != name and not torch.equal(saved[name], saved[first_name]):
            conflicting_ties.append(f"{first_name} and {name}")

    mismatches = {
        "it lacks": [name for name in targets if name not in saved_name_of and name not in fresh],
        "the model has no place for": unexpected,
        "the shape differs for": wrong_shapes,
        "it has different values for the tied": conflicting_ties,
    }
    problems = [f"{text} {format_list(names, _MAX_LISTED_TENSORS)}" for text, names in mismatches.items() if names]
    if problems:
        raise UserError(f"{source} does not fit the model: {'; '.join(problems)}. {hint}".strip())
    with torch.no_grad():
        for stored_name, saved_name in saved_name_of.items():
            targets[stored_name].copy_(saved[saved_name])

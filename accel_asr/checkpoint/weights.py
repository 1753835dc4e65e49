"""Copies saved tensors into a model, one at a time and strictly: none may be missing, left over or of the wrong shape.

A tied weight has several names in the model. Its "stored name" is the first of them, which checkpoints use.
The `match` functions check the tensors without loading them, and return them by their stored names.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.models.weights.tensors import fill, map_stored_names, name_without_lora, stored_tensors
from accel_asr.utils.text import format_list

_MAX_LISTED_TENSORS = 4


def load_weights(model: nn.Module, matched: LazyTensors) -> None:
    """Copies the result of `match_weights` or `match_pretrained` into the model."""
    targets = stored_tensors(model)
    fill({targets[name]: values for name, values in matched.entries.items()})


def match_pretrained(model: nn.Module, pretrained: Mapping[str, Tensor]) -> LazyTensors:
    """Returns the model's tensors that a pretrained model has. It may lack some, such as a new head or adapters."""
    names = stored_tensors(model).keys()
    # LoRA renames the layers that it wraps.
    pretrained_names = {name: name_without_lora(name) for name in names if name_without_lora(name) in pretrained}
    renamed = LazyTensors.of(pretrained).rename(pretrained_names)
    return match_weights(model, renamed, "The pretrained model", fresh=names - pretrained_names.keys())


def match_weights(
    model: nn.Module, saved: LazyTensors, source: object, fresh: Collection[str] = (), hint: str = ""
) -> LazyTensors:
    """Returns the saved tensors in the model's types, or raises if they do not fit the model.

    Tensors whose stored names are in `fresh` are left out. A tied weight may be saved under any of its names.
    The error begins with `source`, which says where the tensors come from, and ends with `hint`.
    """
    stored_name_of = map_stored_names(model)
    targets = stored_tensors(model)
    saved_name_of: dict[str, str] = {}  # the tensors to load: from the stored name to the name in `saved`
    unexpected = []
    wrong_shapes = []
    conflicting_ties = []
    for name, tensor in saved.entries.items():
        if name not in stored_name_of:
            unexpected.append(name)
            continue
        stored_name = stored_name_of[name]
        if stored_name in fresh:
            continue
        model_shape = targets[stored_name].shape
        if tensor.shape != model_shape:
            wrong_shapes.append(f"{name} ({list(tensor.shape)} there, {list(model_shape)} here)")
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
    matched = saved.rename(saved_name_of).entries
    return LazyTensors((name, tensor.to(targets[name].dtype)) for name, tensor in matched.items())

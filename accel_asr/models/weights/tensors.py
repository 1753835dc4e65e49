"""Names, selects, freezes and casts a model's tensors: its parameters and its persistent buffers.

Tied weights have several names. Checkpoints hold such a tensor once, under its first name in `state_dict`, which is
called its *stored name*.
A *part* is a top-level module, such as `encoder`. A *pattern* is a user's way to select tensors by the start of their
names, as in `model.freeze` (see `utils/patterns.py`).
A *placeholder tensor* has a shape but no memory yet. A pretrained model is built of them, and then filled.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.utils import patterns, torch_private

FROZEN_PARTS = "auto"  # the value of `checkpoint.exclude` that leaves every frozen part out of checkpoints


def map_stored_names(model: nn.Module) -> dict[str, str]:
    """Returns a dict from every name of a tensor to its stored name."""
    first_name_by_id: dict[int, str] = {}
    stored_names = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        stored_names[name] = first_name_by_id.setdefault(id(tensor), name)
    return stored_names


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns each of the model's tensors once, by its stored name. They are the model's own, not copies."""
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name in map_stored_names(model).values()}


def make_placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a single zero that is viewed in the given shape.

    A tensor on the meta device would not do. It cannot be filled in place, and peft would move adapters there too.
    """
    return torch.zeros((), dtype=dtype).expand(shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() < tensor.nbytes


def allocate(tensor: Tensor) -> None:
    """Gives a placeholder uninitialised memory of its own. Any other tensor stays as it is."""
    if is_placeholder(tensor):
        tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype)


@torch.no_grad()
def fill(unread: Mapping[Tensor, LazyTensor]) -> None:
    """Reads the values of a model's tensors into them, one at a time. The tensors may be placeholders."""
    # All the memory is allocated before anything is read. Otherwise the buffers of the reads would lie between the
    # weights on the heap, and leave holes there that can add up to the size of the file.
    for tensor in unread:
        allocate(tensor)
    for tensor, values in unread.items():
        tensor.copy_(values.read())


def is_adapter(name: str) -> bool:
    """Returns whether the name is that of a LoRA matrix."""
    return ".lora_A." in name or ".lora_B." in name


def is_adapter_output(name: str) -> bool:
    """Returns whether the name is that of the second matrix of a LoRA adapter."""
    return ".lora_B." in name


def name_without_lora(name: str) -> str:
    """Returns the name that the tensor has in the same model without LoRA, which renames what it adapts.

    For example, `encoder.query.base_layer.weight` becomes `encoder.query.weight`.
    """
    return name.replace(".base_layer.", ".")


def select(name_patterns: Sequence[str], model: nn.Module, setting: str) -> set[str]:
    """Returns the stored names of the tensors that the patterns match, by their names with or without LoRA.

    `setting` is the job key that the error names if a pattern matches nothing.
    """
    stored_names = map_stored_names(model)
    stored_names |= {name_without_lora(name): stored_name for name, stored_name in stored_names.items()}
    return patterns.select(name_patterns, stored_names, setting)


def select_without_adapters(name_patterns: Sequence[str], model: nn.Module, setting: str) -> set[str]:
    """Is `select` without the LoRA matrices, which are never frozen or excluded with the part that they lie in."""
    return {name for name in select(name_patterns, model, setting) if not is_adapter(name)}


def frozen_parts(model: nn.Module, frozen_names: Collection[str]) -> list[str]:
    """Returns the parts in which every tensor is frozen, apart from LoRA matrices."""
    stored_names = {name: stored_name for name, stored_name in map_stored_names(model).items() if not is_adapter(name)}
    trained_names = [name for name, stored_name in stored_names.items() if stored_name not in frozen_names]
    trained_parts = patterns.parts(trained_names)
    return [part for part in patterns.parts(stored_names) if part not in trained_parts]


def freeze(model: nn.Module, name_patterns: Sequence[str]) -> set[str]:
    """Freezes the parameters and running statistics that the patterns match.

    Returns the stored names of all tensors that training will not change, including those that were frozen before.
    """
    tensors = stored_tensors(model)
    frozen_names = select_without_adapters(name_patterns, model, "model.freeze")
    for name in frozen_names:
        tensors[name].requires_grad_(False)
    buffer_names = [name for name in frozen_names if not isinstance(tensors[name], nn.Parameter)]
    for module in {_find_owner(model, name) for name in buffer_names}:
        freeze_statistics(module)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("model.freeze leaves nothing to train.")

    # Add what was frozen apart from the patterns, such as the weights under LoRA adapters.
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            continue
        # A buffer never has a gradient. It counts as frozen only if its module no longer updates it.
        if isinstance(tensor, nn.Parameter) or has_fixed_statistics(_find_owner(model, name)):
            frozen_names.add(name)
    return frozen_names


def _find_owner(model: nn.Module, tensor_name: str) -> nn.Module:
    """Returns the module that has the tensor as an attribute."""
    return model.get_submodule(tensor_name.rpartition(".")[0])


def freeze_statistics(module: nn.Module) -> None:
    """Keeps the module in evaluation mode for good, so that its running statistics never change.

    It uses a forward hook, because `model.train()` after each validation would undo a plain `eval()`.
    """
    module.register_forward_pre_hook(_leave_training_mode)


def has_fixed_statistics(module: nn.Module) -> bool:
    """Returns whether `freeze_statistics` was called on the module."""
    return torch_private.has_forward_pre_hook(module, _leave_training_mode)


def _leave_training_mode(module: nn.Module, args: object) -> None:
    module.training = False


def castable_to_half(model: nn.Module, names: Collection[str]) -> list[str]:
    """Returns those of the named frozen tensors that can be held in half precision without changing any result.

    These are the weights of linear layers, which autocast casts on each use anyway. A tied weight is left out, since
    another layer, such as an embedding, may read it in full precision.
    """
    tied_names = {stored_name for name, stored_name in map_stored_names(model).items() if name != stored_name}
    castable = []
    for module_name, module in model.named_modules():
        # A layer with one output saves next to nothing, and Paraformer's predictor runs such a layer outside autocast.
        if isinstance(module, nn.Linear) and module.out_features > 1:
            name = f"{module_name}.weight"
            if name in names and name not in tied_names:
                castable.append(name)
    return castable


def cast_to_half(model: nn.Module, names: Collection[str], dtype: torch.dtype) -> None:
    """Casts the tensors that `castable_to_half` returns to `dtype`, in place, to save memory.

    A placeholder stays one, so its weight never takes up the memory of fp32.
    """
    for name in castable_to_half(model, names):
        weight = model.get_parameter(name)
        weight.data = make_placeholder(weight.shape, dtype) if is_placeholder(weight) else weight.data.to(dtype)

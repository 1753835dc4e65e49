"""A model's tensors by name, and freezing them."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from accel_asr.errors import UserError
from accel_asr.utils import patterns

FROZEN_PARTS = "auto"  # in `checkpoint.exclude`


def aliases(model: nn.Module) -> dict[str, str]:
    """Each name of a parameter or persistent buffer, and the name it is stored under. Tied weights share the first."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name in aliases(model).values()}


def is_adapter(name: str) -> bool:
    """LoRA's tensors lie inside the part that they adapt, but are never frozen or excluded with it."""
    return ".lora_A." in name or ".lora_B." in name


def name_without_lora(name: str) -> str:
    """A tensor's name in the same model without LoRA."""
    return name.replace(".base_layer.", ".")


def select_base(chosen: Sequence[str], model: nn.Module, setting: str) -> set[str]:
    """The tensors that the patterns cover, by their names with or without LoRA, but no adapters."""
    names = aliases(model)
    names |= {name_without_lora(name): stored for name, stored in names.items()}
    return {name for name in patterns.select(chosen, names, setting) if not is_adapter(name)}


def frozen_parts(model: nn.Module, frozen: Collection[str]) -> list[str]:
    """The top-level parts of which nothing changes but their adapters."""
    names = {name: stored for name, stored in aliases(model).items() if not is_adapter(name)}
    changing = patterns.parts(name for name, stored in names.items() if stored not in frozen)
    return [part for part in patterns.parts(names) if part not in changing]


def fix_statistics(module: nn.Module) -> None:
    module.register_forward_pre_hook(_leave_training_mode)


def has_fixed_statistics(module: nn.Module) -> bool:
    return _leave_training_mode in module._forward_pre_hooks.values()


def castable_to_half(model: nn.Module, names: Collection[str]) -> list[str]:
    """Of those tensors, the matrices that autocast would cast on each use, so that no result changes."""
    tied = {stored for name, stored in aliases(model).items() if name != stored}
    # A single output saves nothing, and Paraformer's runs outside autocast.
    linear = (name for name, one in model.named_modules() if isinstance(one, nn.Linear) and one.out_features > 1)
    matrices = (f"{name}.weight" for name in linear)
    return [name for name in matrices if name in names and name not in tied]


def cast_to_half(model: nn.Module, names: Collection[str], dtype: torch.dtype) -> None:
    for matrix in map(model.get_parameter, castable_to_half(model, names)):
        matrix.data = matrix.data.to(dtype)


def freeze(model: nn.Module, chosen: Sequence[str]) -> set[str]:
    """Fix the chosen parameters and running statistics. Returns the names of all tensors that will not change."""
    tensors = stored_tensors(model)
    frozen = select_base(chosen, model, "model.freeze")
    for name in frozen:
        tensors[name].requires_grad_(False)
    for owner in {name.rpartition(".")[0] for name in frozen if not isinstance(tensors[name], nn.Parameter)}:
        fix_statistics(model.get_submodule(owner))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("model.freeze leaves nothing to train.")
    for name, tensor in tensors.items():
        hooks = model.get_submodule(name.rpartition(".")[0])._forward_pre_hooks.values()
        if not tensor.requires_grad and (isinstance(tensor, nn.Parameter) or _leave_training_mode in hooks):
            frozen.add(name)
    return frozen


def _leave_training_mode(module: nn.Module, args: object) -> None:
    """A hook, since `model.train()` after each validation would undo a plain `eval()`."""
    module.training = False

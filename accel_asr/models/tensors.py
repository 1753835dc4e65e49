"""A model's tensors by name, and freezing them."""

from collections.abc import Sequence

from torch import Tensor, nn

from accel_asr import patterns
from accel_asr.errors import UserError


def aliases(model: nn.Module) -> dict[str, str]:
    """Each name of a parameter or persistent buffer, and the name it is stored under. Tied weights share the first."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name in aliases(model).values()}


def freeze(model: nn.Module, chosen: Sequence[str]) -> set[str]:
    """Fix the chosen parameters and running statistics. Returns the names of all tensors that will not change."""
    tensors = stored_tensors(model)
    frozen = patterns.select(chosen, aliases(model), "model.freeze")
    for name in frozen:
        tensors[name].requires_grad_(False)
    for owner in {name.rpartition(".")[0] for name in frozen if not isinstance(tensors[name], nn.Parameter)}:
        model.get_submodule(owner).register_forward_pre_hook(_leave_training_mode)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("model.freeze leaves nothing to train.")
    return frozen | {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def _leave_training_mode(module: nn.Module, args: object) -> None:
    """A hook, since `model.train()` after each validation would undo a plain `eval()`."""
    module.training = False

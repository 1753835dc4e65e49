"""Every use of torch's private names, each behind a small function.

torch may rename or drop these in any release. tests/utils/test_torch_private.py then fails, and this is the only file
to repair. The compiler's modules take seconds to load, so the functions that need them import them.
"""

from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

Nested = TypeVar("Nested")  # dicts, lists and tuples of any depth


def map_tensors(function: Callable[[Tensor], Any], nested: Nested) -> Nested:
    """Returns a copy of the nested dicts, lists and tuples in which `function` has replaced each tensor."""
    return tree_map_only(Tensor, function, nested)


def find_tensors(nested: object) -> list[Tensor]:
    """Returns the tensors in the nested dicts, lists and tuples, in order."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target and casts it. On a GPU, all the copies share one kernel launch."""
    torch._foreach_copy_(targets, sources)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` of CPU tensors as oneDNN computes it. It has no gradient."""
    if not weight.T.is_contiguous():  # oneDNN is slow on any layout but the plain and the transposed one
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def is_batch_norm(module: nn.Module) -> TypeGuard[_BatchNorm]:
    """Returns whether the module is a batch normalisation of any kind. These have no public base class."""
    return isinstance(module, _BatchNorm)


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., object]) -> bool:
    """Returns whether `hook` was given to this module's `register_forward_pre_hook`."""
    return hook in module._forward_pre_hooks.values()


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the dict in which the module keeps its own buffers, without those of its children.

    Unlike `named_buffers`, it includes buffers that are None, and writing to it replaces the module's buffers.
    """
    return module._buffers


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """Returns whether this buffer of the module is part of its `state_dict`, without running that method's hooks."""
    return name not in module._non_persistent_buffers_set


def read_grad_scaler(scaler: torch.amp.GradScaler) -> tuple[float, int]:
    """Returns the loss scale, and the number of steps since it last changed."""
    state = scaler.state_dict()
    return state["scale"], state["_growth_tracker"]


def restore_grad_scaler(scaler: torch.amp.GradScaler, scale: float, growth_steps: int) -> None:
    """Sets the loss scale, and the number of steps since it last changed."""
    scaler.load_state_dict({**scaler.state_dict(), "scale": scale, "_growth_tracker": growth_steps})


def cpp_compiler_names() -> list[str]:
    """Returns the C++ compilers that `torch.compile` looks for, in the order in which it tries them."""
    from torch._inductor import config

    return [name for name in config.cpp.cxx if name]  # a None among them stands for "install one with conda"


def configure_compiler(max_variants: int) -> None:
    """Sets the global options of `torch.compile` that have no public form.

    One function is compiled at most `max_variants` times. Further variants of it run eagerly.
    """
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shape_config

    dynamo_config.recompile_limit = max_variants
    dynamo_config.specialize_float = True  # a Python float, such as a dropout rate, is compiled in as a constant
    # By default a graph is split at DDP's gradient buckets, so that communication overlaps with the backward pass. Here
    # each block of a model is compiled by itself, which already lets DDP communicate between blocks.
    dynamo_config.optimize_ddp = False
    shape_config.use_duck_shape = False  # otherwise two sizes that happen to be equal are assumed to stay equal


def compile_error_type() -> type[Exception]:
    """Returns the base class of the errors that `torch.compile` raises when it cannot compile a function."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException

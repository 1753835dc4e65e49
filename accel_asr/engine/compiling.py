"""Compiles a model's repeated blocks, such as its encoder layers, with `torch.compile`.

A resumed run must give the same bits as an unbroken one. So the compiled code must not depend on the step at which a
process happened to start.
"""

import functools
import logging
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from accel_asr.errors import RunError
from accel_asr.utils import torch_private

logger = logging.getLogger(__name__)

_MAX_VARIANTS = 16  # how often one class of block may be compiled for new kinds of input; further kinds run eagerly


def find_missing_compiler() -> str | None:
    """Returns the name of the C++ compiler to install, or None if there is one. Compiling needs it on every device."""
    compilers = torch_private.cpp_compiler_names()
    if any(shutil.which(name) for name in compilers):
        return None
    return compilers[-1]  # the one that $CXX names, or else the platform's usual one, such as g++


def _merge_into_stacks(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the blocks, with those that form a stack replaced by that stack.

    A stack is a `ModuleList` of blocks that has a `forward` of its own. One CUDA graph is recorded for each compiled
    module and each input shape, so a stack needs far fewer graphs than its blocks would.
    """
    units = list(blocks)
    for module in model.modules():
        is_stack = isinstance(module, nn.ModuleList) and type(module).forward is not nn.ModuleList.forward
        if not is_stack:
            continue
        members = set(module.children())
        if members <= set(units):
            units = [unit for unit in units if unit not in members]
            units.append(module)
    return units


def _keep_convolutions_eager(unit: nn.Module) -> None:
    """Leaves convolutions uncompiled, since torch would compile their backward pass anew for each input length."""
    for module in unit.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d):
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]


class Compiler:
    """Replaces the `forward` of each block with a compiled one. Passes without gradients, as in decoding, stay eager.

    Each class of block is compiled once, for all shapes. Yet the generated code is tuned to the sizes that it sees
    first, and so is the order of its sums. Every process must therefore call `warm_up` with the same micro-batch before
    it trains. On a CPU, an input that the warmed-up code does not cover, such as a single row, then runs eagerly.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, cuda_graphs: bool) -> None:
        self._device = device
        self._stance = "default"  # for `torch.compiler.set_stance`: what to do with an input that needs new code
        torch.compiler.reset()  # forgets any code that this process has compiled for an earlier model
        torch_private.configure_compiler(_MAX_VARIANTS)
        options: dict[str, Any] = {"fallback_random": True}  # dropout draws the numbers that it would draw eagerly
        units = blocks
        if cuda_graphs:
            options["triton.cudagraphs"] = True
            # torch warns if it records graphs for many input shapes, which is normal for speech.
            options["triton.cudagraph_dynamic_shape_warn_limit"] = None
            # Each forward pass tells torch that the graphs may now overwrite their outputs of the previous pass.
            model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
            units = _merge_into_stacks(model, blocks)
        logger.debug("Compiling %d modules with the options %s.", len(units), options)
        for unit in units:
            _keep_convolutions_eager(unit)
            compiled = torch.compile(unit.forward, dynamic=True, options=options)
            unit.forward = functools.partial(self._forward, unit.forward, compiled)

    def _forward(self, eager: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs one block: its compiled `forward` in training, and its original one when gradients are off."""
        if not torch.is_grad_enabled():
            return eager(*args, **kwargs)
        with torch.compiler.set_stance(self._stance):
            return compiled(*args, **kwargs)

    def warm_up(self, run_pass: Callable[[], object], cache_tag: str) -> None:
        """Compiles the blocks by calling `run_pass`, which must do one forward and one backward pass.

        `cache_tag` should describe the input sizes of that pass. It keeps torch's cache on disk from returning code
        that another job compiled for other sizes.
        """
        try:
            with torch.compiler.config.patch(cache_key_tag=cache_tag):  # type: ignore[attr-defined]
                run_pass()
        except torch_private.compile_error_type() as error:
            logger.debug("torch.compile failed.", exc_info=True)
            cause = str(error).strip().partition("\n")[0]
            raise RunError(f"The model could not be compiled ({cause}). Set train.compile = false.") from None
        # Code that is compiled later is tuned to the first batch that needs it, and after a resume that is another
        # batch. So a CPU compiles no more. A GPU may go on, since equal bits are promised on a CPU only.
        if self._device.type == "cpu":
            self._stance = "eager_on_recompile"

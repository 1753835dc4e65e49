"""Every use of Accelerate's private or undocumented names, each behind a small function.

Accelerate may rename or drop these in any release. tests/engine/test_accelerate_private.py then fails, and this is the
only file to repair.
"""

from collections.abc import Iterable
from pathlib import Path

from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn


def reset_process_state() -> None:
    """Makes Accelerate forget this process's rank and device, which it keeps in a singleton."""
    PartialState._reset_state()


def reset_accelerator_state() -> None:
    """Makes Accelerate forget the last `Accelerator`'s precision, plugins and accumulation, also kept in singletons."""
    AcceleratorState._reset_state()
    GradientState._reset_state()


def set_fsdp_block_classes(model: nn.Module, class_names: Iterable[str]) -> None:
    """Names the module classes that FSDP shards as units, unless the launch configuration names others."""
    model._no_split_modules = sorted(class_names)  # type: ignore[assignment]


def read_configured_process_count(config_file: str | None) -> int | None:
    """Returns `num_processes` from a launch configuration, or None if the file does not exist.

    Without `config_file`, this reads the default file, which `accelerate config` writes.
    """
    # This loads all of Accelerate's command line, which most runs never need.
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file

    path = config_file or default_config_file
    if not Path(path).is_file():
        return None
    return load_config_from_file(path).num_processes

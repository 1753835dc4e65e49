"""A trainer for speech recognition. `docs/architecture.md` maps the package, and `api.py` is its Python interface."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from accel_asr.errors import RunError, Stopped, UserError

if TYPE_CHECKING:
    from accel_asr.api import (
        Model,
        Transcript,
        align,
        audit,
        average_best,
        evaluate,
        export,
        label,
        load_job,
        load_model,
        train,
        transcribe,
    )

# Any use of the package runs this file first, so this check precedes the modules that need POSIX signals or file locks.
if sys.platform == "win32":
    sys.exit("accel-asr does not run on Windows itself. Use it in WSL: https://learn.microsoft.com/windows/wsl/install")

# Otherwise ONNX Runtime, which the export and the demo use, sends telemetry from a background thread.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Ops that an Apple GPU lacks, such as the CTC loss, then run on the CPU. torch reads this once, when it is imported.
if sys.platform == "darwin":
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

__version__ = "0.2.0.dev0"
__all__ = [
    "Model",
    "RunError",
    "Stopped",
    "Transcript",
    "UserError",
    "align",
    "audit",
    "average_best",
    "evaluate",
    "export",
    "label",
    "load_job",
    "load_model",
    "train",
    "transcribe",
]


def __getattr__(name: str) -> Any:
    """Imports the Python interface on first use. It loads torch, which `--help` and `status` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("accel_asr.api"), name)

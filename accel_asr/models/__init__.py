"""The model families, and the names that a user needs to write one.

A family is the code for one kind of model, such as Whisper. `family.py` defines the protocol, and `registry.py` lists
the built-in families.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel_asr.data.sampling.problems import Problem
    from accel_asr.models.family import Family, Output
    from accel_asr.models.suggestions import InitContext
    from accel_asr.models.transcript import Transcript, Word

__all__ = ["Family", "InitContext", "Output", "Problem", "Transcript", "Word"]

_DEFINING_MODULES = {
    "Family": "accel_asr.models.family",
    "InitContext": "accel_asr.models.suggestions",
    "Output": "accel_asr.models.family",
    "Problem": "accel_asr.data.sampling.problems",
    "Transcript": "accel_asr.models.transcript",
    "Word": "accel_asr.models.transcript",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `status` and `report` can use this package without torch."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)

"""The protocol of the formats that `export` can run and quantise. Only the built-in families have such formats."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accel_asr.models.weights.lazy import UnreadWeights


class Deployment(NamedTuple):
    """A model that has been written in fp32, with the code for its card.

    `export` runs that code, so every value in it that comes from a model's files must be written with `repr`.
    """

    load_code: str  # reads the variable `folder`
    transcribe_code: str  # then computes `text` from `wave`
    convert_to_int8: Callable[[], None]  # replaces the files, which keep their names
    remarks: Sequence[str] = ()  # what the card should say about the runtime


class RuntimeExporter(NamedTuple):
    """Writes one format. `export` runs the result on validation data, to check it or to score its int8 weights."""

    # Takes the family, its model without the weights, the weights and an empty folder, like a `StreamingExporter`.
    write: Callable[[Any, Any, UnreadWeights, Path], Deployment]
    # Takes the family, before any work is done. It raises `UserError` for a missing package or an unfit model.
    require: Callable[[Any], None]
    # If running the export needs a package that writing it does not, this raises `UserError` where that is missing.
    require_runtime: Callable[[], object] | None = None
    # Whether the export is kept only if its transcripts in the runtime are as good as ours.
    is_checked: bool = False
    max_seconds: float = math.inf  # the longest audio that the runtime takes

"""What the user has asked `export` for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of the command."""

    model: str  # a run, a checkpoint or a pretrained model
    format_name: str | None
    target: Path
    overrides: Sequence[str]  # the values of `--set`
    base: Path | None  # where the frozen tensors that a checkpoint leaves out have moved to
    int8: bool = False
    valid: Path | None = None  # the data to run the export on, in place of the run's validation set

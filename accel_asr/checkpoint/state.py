"""Defines `state.json`: everything apart from the tensors that a checkpoint needs to resume a run exactly.

The field names are part of the checkpoint format, which docs/format.md describes.

Checkpoints are ranked by their validation scores, which decides which ones are kept and averaged. A resume *restarts
the ranking* when later scores cannot be compared with earlier ones, as with new validation data.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from accel_asr.errors import UserError

FORMAT_VERSION = 1
STATE_FILE = "state.json"

# Scores by metric, such as "loss" or "wer". A score is None if it is not finite, or had nothing to count.
Scores = dict[str, float | None]
# A name with no path in it, so that a state from someone else cannot point outside its checkpoint.
# "model.safetensors" matches, and "../secret" and ".hidden" do not.
FileName = Annotated[str, StringConstraints(pattern=r"^[\w-][\w.-]*$")]


class DamagedError(UserError):
    """A file of a checkpoint is missing, or has changed since it was written."""


class Validation(BaseModel):
    """The scores of one step on the first validation set, which is the one that ranks checkpoints."""

    step: int
    scores: Scores


class Excluded(BaseModel):
    """Describes the frozen tensors that `checkpoint.exclude` leaves out of a checkpoint, and where they are."""

    keys: list[str]  # the names of the tensors
    digest: str  # a hash of their names, types, shapes and values
    origin: str  # where they first came from, for messages
    base: str  # the folder that held them when the checkpoint was written
    pinned: list[str] = []  # the names that are not in that folder, since a model hub has them at a fixed revision

    @property
    def stored(self) -> list[str]:
        """The names of the tensors that are in the `base` folder."""
        return sorted(set(self.keys) - set(self.pinned))


class Blend(BaseModel):
    """Describes how an average was blended with the base, which is the model before the first step."""

    weight: float  # the base's share
    requested: float | Literal["auto"]
    # The steps of the plain average. If the best of them validated better alone, only that one was blended.
    considered: list[int]
    # The blends that were validated. Each has a "base_weight", a "set" and its scores.
    trials: list[dict[str, Any]] = []


class State(BaseModel):
    """The content of `state.json`. Training updates one instance, and each checkpoint stores a copy of it."""

    format_version: int = FORMAT_VERSION

    # The position in the training data.
    step: int = 0  # optimizer steps done, including skipped ones
    epoch: int = 1
    position: int = 0  # micro-batches done in this epoch, over all ranks
    epoch_batches: int = 0  # micro-batches in this epoch
    # The micro-batches in one optimizer step, over all ranks, as the job asked. If a resume has a number of ranks that
    # does not divide this, its steps may have a rounded size. The field still keeps the size that was asked for.
    batches_per_step: int = 1
    # `batches_per_step` as it was at the run's first step. The learning-rate schedule counts in steps of this size.
    schedule_batches_per_step: int = 1

    # Validation. The ranking of the checkpoints and the early-stopping patience both follow from `history`.
    scores: Scores = {}  # the validation scores at this step, or empty if it was not validated
    first_scores: Scores = {}  # the validation scores before the first step, if `train.valid_at_start` is set
    history: list[Validation] = []  # every validation since the ranking last restarted
    ranked_after: int = 0  # the step of that restart; checkpoints up to it are neither ranked nor pruned
    # Releases can differ in how they compute error rates. This is the `scoring.VERSION` that computed these scores.
    scoring: int = 1  # a state without the field has version 1
    # The error rates of the run's checkpoints with a lower `scoring` than this are ignored. A resume under a newer
    # release raises it if the changes in scoring can affect this run.
    oldest_comparable_scoring: int = 1
    validation_due: bool = False  # a stop interrupted this step's validation, or an average has not been validated

    # Counters and choices that a resume carries on.
    unlogged: dict[str, float] = {}  # sums of the training metrics since the last `train` line in the metrics file
    epoch_totals: dict[str, float] = {}  # the same sums since the epoch began
    skipped_in_a_row: int = 0  # consecutive steps that were skipped for a non-finite loss or gradient
    unreadable: int = 0  # utterances whose audio could not be read in this epoch
    loss_scale: tuple[float, int] | None = None  # in fp16: the scale, and the steps since it changed
    compile_pays: bool = False  # whether `train.compile = "auto"` found `torch.compile` worth its cost on a CPU
    cpu_bf16: bool = False  # whether the run began on cores where `train.precision = "auto"` means bf16
    metrics_lines: int = 0  # the number of lines in `metrics.jsonl` at this step; a resume truncates the file to that

    # What a resume compares to notice changed data. Each dict has a hash for each set, such as "train" or "valid/dev".
    data: dict[str, str] = {}  # hashes of the utterances' IDs, transcripts and durations
    audio: dict[str, str] = {}  # hashes of small excerpts of the audio
    # A later release may decode the same files to other samples, which no hash above can show. So this records the
    # version of the code that read the data (`READING_VERSION`).
    reading: int = 1  # a state without the field has version 1

    excluded: Excluded | None = None
    base_digest: str | None = None  # a hash of the weights that the trained tensors began with, for blending

    # Only an average of checkpoints has these.
    averaged: list[int] = []  # the steps that were averaged
    validations: list[dict[str, Any]] = []  # for each validation set, its name under "set" and its scores
    # If an older `scoring` version ranked the checkpoints, their error rates cannot be compared with the average's.
    # The best checkpoint is then validated again, and this holds its new scores.
    best_checkpoint: Validation | None = None
    blend: Blend | None = None

    # The other files in the checkpoint's folder.
    assets: list[FileName] = []  # the model's own small files, such as a vocabulary
    checksums: dict[FileName, str] = {}  # the SHA-256 of each file

    @property
    def weight_steps(self) -> list[int]:
        """The steps that the weights come from: several for an average, and otherwise the checkpoint's own."""
        return self.averaged or [self.step]

    @property
    def base_weight(self) -> float:
        """The share of the model before the first step in these weights."""
        return self.blend.weight if self.blend else 0.0

    @property
    def base_scores(self) -> Scores:
        """The base's scores on the first validation set: from before the first step, or else from making a blend."""
        trials = self.blend.trials if self.blend else []
        return self.first_scores or next((trial for trial in trials if trial["base_weight"] == 1), {})

    @property
    def considered_steps(self) -> list[int]:
        """The steps that were chosen for an average, before any blend."""
        return self.blend.considered if self.blend else self.averaged

    def add_totals(self, totals: Mapping[str, float]) -> None:
        """Adds the metric sums of the latest steps to both `unlogged` and `epoch_totals`."""
        for sums in (self.unlogged, self.epoch_totals):
            for name, value in totals.items():
                sums[name] = sums.get(name, 0.0) + value

    def to_bytes(self) -> bytes:
        """Returns the content of `state.json`, which ends with a checksum of all its other fields."""
        fields = self.model_dump()
        return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode() + b"\n"


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_state(folder: Path) -> State:
    """Returns the state of the checkpoint in `folder`. Raises `DamagedError` if it is missing or has changed."""
    path = folder / STATE_FILE
    try:
        fields = json.loads(path.read_bytes())
        # The version is checked first, since a later format may compute its checksum in another way.
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path}: this checkpoint has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade accel-asr."
            )
        stored_checksum = fields.pop("checksum")
        if stored_checksum != _checksum(fields):
            raise DamagedError(f"{path} is damaged: it does not match its checksum.")
        return State.model_validate(fields)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except (ValueError, KeyError, TypeError, RecursionError, ValidationError):
        raise DamagedError(f"{path} is damaged: it is not a checkpoint's state.") from None

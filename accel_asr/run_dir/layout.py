"""Names every file and folder of a training run, and tells a run's folder from any other."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

JOB_FILE = "job.toml"  # each checkpoint holds a copy of its job under the same name

_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")  # as in "step-00001200"
_MAX_SET_NAME_LENGTH = 200  # keeps a file name under the usual limit of 255 bytes


@dataclass(frozen=True)
class RunDir:
    """The paths inside a run's folder. Neither the folder nor any of them needs to exist."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def job_file(self) -> Path:
        """The run's settings, with all defaults filled in, and with the `--set` overrides of every resume so far."""
        return self.path / JOB_FILE

    @property
    def record_file(self) -> Path:
        """The run's status and the job that it began with. See `status.RunRecord`."""
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def stop_file(self) -> Path:
        """The file that a user creates to make a live run save and stop."""
        return self.path / "STOP"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def indexes_file(self) -> Path:
        """The names of the cached manifest indexes that the run reads its data through."""
        return self.path / "indexes.json"

    @property
    def checkpoints(self) -> Path:
        """The folder that holds one folder for each checkpoint."""
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def checkpoint_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint folder, in ascending order. The folders are not verified."""
        matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    @property
    def average(self) -> Path:
        """The folder of the model that averages the best checkpoints."""
        return self.path / "average"

    def outdated_average(self, step: int) -> Path:
        """Returns where an outdated average is moved, such as that of a finished run that then trains on."""
        return self.path / f"average-step-{step:08}"

    @property
    def base(self) -> Path:
        """The folder of the frozen tensors that are stored once, and left out of every checkpoint."""
        return self.path / "base"

    @property
    def first_weights(self) -> Path:
        """The folder of the values that the trained tensors began with, for blending, unless a hub has them."""
        return self.path / "first-weights"

    @property
    def damaged(self) -> Path:
        """The folder that damaged checkpoints are moved to."""
        return self.path / "damaged"

    @property
    def hypotheses(self) -> Path:
        """The folder of the model's latest transcripts for each validation and test set."""
        return self.path / "hypotheses"

    def hypotheses_file(self, event: str, set_name: str) -> Path:
        """Returns the file of one set's transcripts. `event` is "valid" or "test"."""
        safe_name = quote(set_name, safe="", errors="replace")[:_MAX_SET_NAME_LENGTH]
        return self.hypotheses / f"{event}-{safe_name}.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def wandb_id_file(self) -> Path:
        """The ID of the Weights & Biases run that every resume continues."""
        return self.path / "wandb-id.txt"

    @property
    def wandb_row_file(self) -> Path:
        """The file that holds the number of the last row that was logged to Weights & Biases."""
        return self.path / "wandb" / "last-row.txt"

    @property
    def reserved_paths(self) -> list[Path]:
        """Everything that a run may overwrite or remove in its folder, apart from its lock."""
        return [
            self.record_file,
            self.job_file,
            self.metrics_file,
            self.log_file,
            self.indexes_file,
            self.stop_file,
            self.checkpoints,
            self.average,
            self.base,
            self.first_weights,
            self.damaged,
            self.hypotheses,
            self.tensorboard,
            self.wandb_id_file,
        ]

    def taken_names(self) -> list[str]:
        """Returns the names of the reserved paths that exist. A new run needs all of them to be free."""
        return [path.name for path in self.reserved_paths if os.path.lexists(path)]

    def uses_name(self, name: str) -> bool:
        """Returns whether a run writes a file or folder of this name directly in its folder."""
        return self.path / name in self.reserved_paths or name.startswith("average-step-")

    def is_run(self) -> bool:
        """Returns whether the folder belongs to a run, so that training may write to it and nothing else may.

        A run that has lost its record (run.json) is still a run. A user's project that keeps a copied checkpoint in a
        `checkpoints` folder is not a run, or training could overwrite the project's own files.
        """
        # Other tools write a run.json too. Ours has the field `began_with`. Searching the bytes for it, without
        # parsing them, also recognises a record that was cut short.
        if self.record_file.is_file() and b'"began_with"' in self.record_file.read_bytes():
            return True
        # Without a record, the checkpoints decide. Each holds a copy of its run's job.
        checkpoint_jobs = list(self.checkpoints.glob(f"step-*/{JOB_FILE}"))
        if self.job_file.is_file():
            # A run's job file equals one of those copies byte for byte. A job file that a user wrote does not.
            return any(path.read_bytes() == self.job_file.read_bytes() for path in checkpoint_jobs)
        # There is no job file either. A run.json, metrics or a log here may then be the user's, as nothing shows that
        # a run wrote them. So the folder counts as a run only if it has checkpoints and none of those three files.
        has_unknown_files = any(path.exists() for path in (self.record_file, self.metrics_file, self.log_file))
        return bool(checkpoint_jobs) and not has_unknown_files


def is_checkpoint_name(name: str) -> bool:
    """Returns whether a folder's name has the form that a run gives its checkpoints, such as step-00001200."""
    return _CHECKPOINT_NAME.fullmatch(name) is not None


def run_of_checkpoint(path: Path) -> RunDir | None:
    """Returns the run whose `checkpoints` folder directly contains `path`, or None if there is no such run."""
    run = RunDir(path.parent.parent)
    return run if path.parent == run.checkpoints and run.is_run() else None

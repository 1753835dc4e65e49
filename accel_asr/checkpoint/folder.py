"""Writes and opens the folder of one checkpoint. An average of checkpoints has the same format.

The folder holds the weights, the optimizer's state, the job (the run's settings), the assets, and `state.json` with
a checksum of every other file. Assets are the small files that a model needs beside its weights, such as a vocabulary.
The model's family, which is the class that adapts one type of model to the trainer, makes them in its `fit`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accel_asr.checkpoint.shards import MODEL, OPTIMIZER, write_shards
from accel_asr.checkpoint.state import STATE_FILE, DamagedError, State, read_state
from accel_asr.errors import UserError
from accel_asr.run_dir.layout import JOB_FILE, RunDir, is_checkpoint_name, run_of_checkpoint
from accel_asr.utils import disk

if TYPE_CHECKING:  # `status` reads checkpoints without importing torch
    from accel_asr.checkpoint.shards import NamedTensors
    from accel_asr.models.weights.lazy import LazyTensors


@dataclass(frozen=True)
class CheckpointContents:
    """Everything that goes into a checkpoint. The tensors may be lazy, and are iterated once."""

    state: State
    job_text: str
    assets: Mapping[str, bytes]
    weights: NamedTensors
    optimizer_state: NamedTensors | None  # None for an average


def write_checkpoint(path: Path, contents: CheckpointContents, max_shard_bytes: int, replace: bool = False) -> None:
    """Writes the folder atomically: it appears at `path` only once it is complete."""
    with disk.new_folder(path, replace) as folder:
        write_shards(folder, MODEL, contents.weights, max_shard_bytes)
        if contents.optimizer_state is not None:
            write_shards(folder, OPTIMIZER, contents.optimizer_state, max_shard_bytes)
        for name, content in {**contents.assets, JOB_FILE: contents.job_text.encode()}.items():
            (folder / name).write_bytes(content)
        checksums = {file.name: disk.sha256(file) for file in sorted(folder.iterdir())}
        state = contents.state.model_copy(update={"assets": list(contents.assets), "checksums": checksums})
        (folder / STATE_FILE).write_bytes(state.to_bytes())


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint or an average on disk, with its parsed `state.json`. Its other files are read on demand."""

    path: Path
    state: State

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Reads the state only. Call `verify` before trusting the other files."""
        return cls(path, read_state(path))

    @property
    def run(self) -> RunDir | None:
        """The run whose folder contains the checkpoint now, or None if it has been copied elsewhere."""
        if run := run_of_checkpoint(self.path):
            return run
        parent = RunDir(self.path.parent)  # an average lies directly in the run's folder, not under `checkpoints`
        return parent if self.state.averaged and parent.is_run() else None

    def verify(self, optimizer: bool = False) -> Checkpoint:
        """Compares the files with their checksums, and returns the checkpoint or raises `DamagedError`.

        A model can be used without the optimizer's files, so those are checked only on request.
        """
        for name, checksum in self.state.checksums.items():
            if not optimizer and _is_shard_or_index(name, OPTIMIZER):
                continue
            try:
                actual_checksum = disk.sha256(self.path / name)
            except FileNotFoundError:
                raise DamagedError(f"{self.path / name} is missing.") from None
            if actual_checksum != checksum:
                raise DamagedError(f"{self.path / name} is damaged: it does not match its checksum.")
        return self

    def rewrite_state(self, state: State) -> None:
        """Replaces `state.json` on disk, and leaves the other files and their checksums as they are."""
        file_fields = {"assets": self.state.assets, "checksums": self.state.checksums}
        disk.write_file(self.path / STATE_FILE, state.model_copy(update=file_fields).to_bytes())

    @property
    def job_file(self) -> Path:
        """The job as it was when the checkpoint was saved. A later resume may have changed the run's own."""
        return checkpoint_job_file(self.path)

    @property
    def job_text(self) -> str:
        return self.job_file.read_text(encoding="utf-8")

    @property
    def assets(self) -> dict[str, bytes]:
        """The content of each asset, by file name."""
        return {name: (self.path / name).read_bytes() for name in self.state.assets}

    def weights(self) -> LazyTensors:
        """Returns the saved weights. `base.weights_with_base` adds those that `checkpoint.exclude` left out."""
        return self._open_shards(MODEL)

    def optimizer_state(self) -> LazyTensors:
        return self._open_shards(OPTIMIZER)

    def _open_shards(self, stem: str) -> LazyTensors:
        from accel_asr.models.weights.streaming import open_tensors  # this imports torch

        names = [name for name in self.state.checksums if _is_shard_or_index(name, stem)]
        return open_tensors(self.path / name for name in names if name.endswith(".safetensors"))


def checkpoint_job_file(path: Path) -> Path:
    """Returns the job file of the checkpoint at `path`, without opening the checkpoint."""
    return path / JOB_FILE


def is_checkpoint(path: Path) -> bool:
    """Returns whether the folder is a checkpoint or an average. A checkpoint that has lost its state still counts."""
    return (path / STATE_FILE).exists() or (path.is_dir() and is_checkpoint_name(path.name))


def _is_shard_or_index(name: str, stem: str) -> bool:
    """Returns whether this is one of the tensor files of `stem`, which is "model" or "optimizer".

    Examples are model.safetensors, model-00001-of-00003.safetensors and model.safetensors.index.json.
    """
    return name.startswith((f"{stem}.safetensors", f"{stem}-")) and ".safetensors" in name


def check_asset_names(assets: Mapping[str, bytes]) -> None:
    """Raises unless each asset has a plain file name that a checkpoint does not use for something else."""
    for name in assets:
        is_tensor_file = _is_shard_or_index(name, MODEL) or _is_shard_or_index(name, OPTIMIZER)
        # A plain name has only letters, digits, "_", "-" and ".", and starts with neither a dot nor a digit.
        is_plain = not name.startswith(".") and name.replace(".", "_").replace("-", "_").isidentifier()
        if name in (JOB_FILE, STATE_FILE) or is_tensor_file or not is_plain:
            raise UserError(f'The family\'s `fit` returned an asset named "{name}". Give it another, plain file name.')

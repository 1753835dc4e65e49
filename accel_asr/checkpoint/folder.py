"""One checkpoint or average on disk."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accel_asr.checkpoint.shards import MODEL, OPTIMIZER, Shards, write_shards
from accel_asr.checkpoint.state import STATE_FILE, DamagedError, State, read_state
from accel_asr.errors import UserError
from accel_asr.utils import disk

if TYPE_CHECKING:  # `status` reads checkpoints without torch
    from torch import Tensor

JOB_FILE, RECORD_FILE = "job.toml", "run.json"
CHECKPOINTS, BASE = "checkpoints", "base"


def is_run(folder: Path) -> bool:
    """A project may keep a checkpoint in a `checkpoints` of its own, and its files must not be taken for a run's."""
    if (folder / RECORD_FILE).is_file() and b'"began_with"' in (folder / RECORD_FILE).read_bytes():
        return True
    jobs = list((folder / CHECKPOINTS).glob(f"step-*/{JOB_FILE}"))
    if (folder / JOB_FILE).is_file():
        return any(job.read_bytes() == (folder / JOB_FILE).read_bytes() for job in jobs)
    return bool(jobs) and not any((folder / name).exists() for name in (RECORD_FILE, "metrics.jsonl", "train.log"))


def run_of_checkpoint(path: Path) -> Path | None:
    """The run among whose checkpoints a folder lies."""
    return path.parent.parent if path.parent.name == CHECKPOINTS and is_run(path.parent.parent) else None


@dataclass(frozen=True)
class Contents:
    state: State
    job_text: str
    assets: Mapping[str, bytes]
    weights: Iterable[tuple[str, Tensor]]
    optimizer_state: Iterable[tuple[str, Tensor]] | None


def write_checkpoint(path: Path, contents: Contents, max_shard_bytes: int, replace: bool = False) -> None:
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
    path: Path
    state: State

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Reads the state only. Call `verify` before trusting the other files."""
        return cls(path, read_state(path))

    @property
    def run(self) -> Path | None:
        """The run in whose folder it lies now."""
        if run := run_of_checkpoint(self.path):
            return run
        return self.path.parent if self.state.averaged and is_run(self.path.parent) else None

    def verify(self, optimizer: bool = False) -> Checkpoint:
        """A model can be used without its optimizer's files, so those are checked only on request."""
        for name, checksum in self.state.checksums.items():
            if optimizer or not _is_shard(name, OPTIMIZER):
                try:
                    if disk.sha256(self.path / name) != checksum:
                        raise DamagedError(f"{self.path / name} is damaged: it does not match its checksum.")
                except FileNotFoundError:
                    raise DamagedError(f"{self.path / name} is missing.") from None
        return self

    def amend(self, state: State) -> None:
        """Replace the state of a step whose tensors are saved already."""
        kept = {"assets": self.state.assets, "checksums": self.state.checksums}
        disk.write_file(self.path / STATE_FILE, state.model_copy(update=kept).to_bytes())

    @property
    def job_text(self) -> str:
        return (self.path / JOB_FILE).read_text(encoding="utf-8")

    @property
    def assets(self) -> dict[str, bytes]:
        return {name: (self.path / name).read_bytes() for name in self.state.assets}

    def weights(self) -> Shards:
        """Without the excluded tensors."""
        return self._shards(MODEL)

    def optimizer_state(self) -> Shards:
        return self._shards(OPTIMIZER)

    def _shards(self, stem: str) -> Shards:
        names = [name for name in self.state.checksums if _is_shard(name, stem) and name.endswith(".safetensors")]
        return Shards([self.path / name for name in names])


def _is_shard(name: str, stem: str) -> bool:
    return name.startswith((f"{stem}.safetensors", f"{stem}-")) and ".safetensors" in name


def check_asset_names(assets: Mapping[str, bytes]) -> None:
    for name in assets:
        reserved = name in (JOB_FILE, STATE_FILE) or _is_shard(name, MODEL) or _is_shard(name, OPTIMIZER)
        if reserved or name.startswith(".") or not name.replace(".", "_").replace("-", "_").isidentifier():
            raise UserError(f'The family\'s `fit` returned an asset named "{name}". Give it another, plain file name.')

"""Times every trainer of the benchmark in the same way. The first epoch warms up, and the whole second one is timed.

`scripts.benchmark` starts each trainer as `python -m scripts.bench.NAME SETUP RESULT_FILE`, where SETUP is a `Setup`
as JSON. The trainer reports each step to a `Meter`, which writes its figures to RESULT_FILE.
"""

import json
import resource
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

_MAX_PEER_WORKERS = 12
_BYTES_PER_KIBIBYTE = 1024


@dataclass(frozen=True)
class Setup:
    """What a trainer is to train. Our trainer and its peer get the same setup."""

    corpus_folder: str
    model: str  # a Conformer's size, or a Whisper's folder
    batch: int  # padded seconds for the Conformer, and clips for Whisper
    precision: str
    whisper_window: str = ""  # our job's `model.window`; empty for the Conformer
    settings: list[str] = field(default_factory=list)  # further `KEY=VALUE` overrides for our job

    @classmethod
    def from_command_line(cls) -> "Setup":
        return cls(**json.loads(sys.argv[1]))

    @property
    def manifest(self) -> Path:
        return Path(self.corpus_folder, "train.jsonl")

    def read_rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.manifest.read_text().splitlines()]


def count_peer_workers() -> int:
    """Returns the number of loader workers for a peer. On a CPU, more than one would only compete with the model."""
    if not torch.cuda.is_available():
        return 1
    return min(psutil.cpu_count() or 1, _MAX_PEER_WORKERS)


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _read_peak_bytes() -> int:
    """Returns the most memory that this process has held: on the GPU if there is one, and otherwise on the host."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_KIBIBYTE


class Meter:
    """Counts the clips that a trainer has trained on, and so finds the start and the end of its second epoch."""

    def __init__(self, setup: Setup) -> None:
        rows = setup.read_rows()
        self._epoch_clips = len(rows)
        self._epoch_audio_seconds = sum(row["duration"] for row in rows)
        self._clips_done = 0
        self._second_epoch_start = 0.0
        self._figures: dict[str, Any] = {}
        self.epoch_seconds = 0.0  # how long the second epoch took, once it is over

    def record_step(self, clips: int) -> bool:
        """Records an optimizer step over that many clips, and returns whether it was the second epoch's last."""
        self._figures.setdefault("startup_seconds", time.time() - psutil.Process().create_time())
        self._clips_done += clips
        if self._clips_done > 2 * self._epoch_clips:
            raise SystemExit("An epoch did not hold each clip once.")
        is_end_of_epoch = self._clips_done % self._epoch_clips == 0
        if not is_end_of_epoch:
            return False
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if self._clips_done == self._epoch_clips:
            self._second_epoch_start = time.perf_counter()
            return False
        self.epoch_seconds = time.perf_counter() - self._second_epoch_start
        self._figures["speed"] = self._epoch_audio_seconds / self.epoch_seconds
        self._figures["peak_bytes"] = _read_peak_bytes()
        return True

    def save_and_exit(self, trainer_figures: dict[str, Any]) -> NoReturn:
        """Writes the meter's figures and those that the trainer adds to the result file, and ends the process."""
        Path(sys.argv[2]).write_text(json.dumps(self._figures | trainer_figures))
        raise SystemExit(0)

"""One clock for every trainer. The first epoch warms up, and the whole second one is timed."""

import json
import resource
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch


@dataclass(frozen=True)
class Setup:
    """What both sides of a case are given."""

    folder: str
    model: str  # a Conformer's size, or a Whisper's folder
    batch: int  # padded seconds for the Conformer, and clips for Whisper
    precision: str
    window: str = ""
    settings: list[str] = field(default_factory=list)  # more keys for our job

    @classmethod
    def given(cls) -> "Setup":
        return cls(**json.loads(sys.argv[1]))

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list(map(json.loads, Path(self.folder, "train.jsonl").read_text().splitlines()))


def peers_workers() -> int:
    """On a CPU, more would only take turns on the cores that the model fills."""
    return min(psutil.cpu_count() or 1, 12) if torch.cuda.is_available() else 1


class Meter:
    def __init__(self, setup: Setup) -> None:
        self.figures: dict[str, Any] = {}
        self._clips, self._audio_seconds = len(setup.rows), sum(row["duration"] for row in setup.rows)
        self._done, self._started = 0, 0.0

    def step(self, clips: int) -> bool:
        """Call after each optimizer step. True once both epochs are done."""
        self.figures.setdefault("startup_seconds", time.time() - psutil.Process().create_time())
        self._done += clips
        if self._done > 2 * self._clips:
            raise SystemExit("An epoch did not hold each clip once.")
        if self._done % self._clips:
            return False
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if self._done == self._clips:
            self._started = time.perf_counter()
            return False
        self.seconds = time.perf_counter() - self._started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else peak
        self.figures |= {"speed": self._audio_seconds / self.seconds, "peak_bytes": peak}
        return True

    def leave(self) -> NoReturn:
        Path(sys.argv[2]).write_text(json.dumps(self.figures))
        raise SystemExit(0)

"""Times every trainer of the benchmark in the same way. The first epoch warms up, and then it trains in short turns.

`scripts.benchmark` starts each trainer as `python -m scripts.bench.NAME SETUP SOCKET`, where SETUP is a `Setup` as
JSON, and SOCKET is the file descriptor of a connection to the benchmark. The trainer reports each step to a `Meter`,
which makes it wait between its turns.
"""

import json
import resource
import sys
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

ENDLESS_EPOCHS = 10_000  # the benchmark ends a trainer long before this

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
    """Times a trainer's turns.

    After the warm-up and after each turn, it sends the benchmark a message and waits for the answer. The answer is the
    next turn's least length in seconds, or None if there is no further turn.
    """

    def __init__(self, setup: Setup, connection: Any = None) -> None:
        self._connection = connection or Connection(int(sys.argv[2]))
        self._warm_up_clips_left = len(setup.read_rows())
        self._figures: dict[str, Any] = {}
        self._turn_start = 0.0
        self._turn_length = 0.0
        self._turn_audio_seconds = 0.0
        self.timed_seconds = 0.0  # the length of all finished turns

    @property
    def is_timing(self) -> bool:
        """Whether the warm-up is over."""
        return self._warm_up_clips_left == 0

    def record_step(self, clips: int, audio_seconds: float) -> bool:
        """Records an optimizer step over that much unpadded audio, and returns whether it was the last."""
        self._figures.setdefault("startup_seconds", time.time() - psutil.Process().create_time())
        if self.is_timing:
            self._turn_audio_seconds += audio_seconds
            if time.perf_counter() - self._turn_start < self._turn_length:
                return False
        else:
            self._warm_up_clips_left -= clips
            if self._warm_up_clips_left < 0:
                raise SystemExit("An epoch did not hold each clip once.")
            if self._warm_up_clips_left > 0:
                return False
        return not self._wait_for_next_turn()

    def _wait_for_next_turn(self) -> bool:
        """Sends the turn that has ended, or None after the warm-up. Returns whether another turn has begun."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        turn = None
        if self._turn_audio_seconds:
            turn = (self._turn_audio_seconds, time.perf_counter() - self._turn_start)
            self.timed_seconds += turn[1]
        self._connection.send(turn)
        length = self._connection.recv()
        if length is None:
            self._figures["peak_bytes"] = _read_peak_bytes()
            return False
        self._turn_length = length
        self._turn_audio_seconds = 0.0
        self._turn_start = time.perf_counter()
        return True

    def report_and_exit(self, trainer_figures: dict[str, Any]) -> NoReturn:
        """Sends the meter's figures and those that the trainer adds, and ends the process."""
        self._connection.send(self._figures | trainer_figures)
        raise SystemExit(0)

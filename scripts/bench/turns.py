"""Runs two trainers in turns, so that both meet the same drift in the machine's speed."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.meter import Setup

Figures = dict[str, Any]  # measurements, by their names in the JSON output

_ROOT = Path(__file__).parent.parent.parent
_MAX_ERROR_CHARACTERS = 5000  # of a failed trainer's output


class Turn(NamedTuple):
    audio_seconds: float  # without padding
    seconds: float

    @property
    def speed(self) -> float:
        return self.audio_seconds / self.seconds


class Measured(NamedTuple):
    """What one trainer did."""

    turns: list[Turn]
    figures: Figures

    @property
    def speed(self) -> float:
        """The audio seconds a second over all turns."""
        return sum(turn.audio_seconds for turn in self.turns) / sum(turn.seconds for turn in self.turns)


@dataclass(frozen=True)
class Trainer:
    """A trainer in another process. It waits, and uses no core, until it is given a turn."""

    module: str
    connection: Any
    log_file: Path

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except EOFError:
            output = self.log_file.read_text(errors="replace")[-_MAX_ERROR_CHARACTERS:]
            raise SystemExit(f"{output}\n{self.module} ended before its last turn.") from None

    def take_turn(self, seconds: float) -> Turn:
        """Lets it train until a step ends after that many seconds."""
        self.connection.send(seconds)
        return Turn(*self.receive())

    def finish(self) -> Figures:
        self.connection.send(None)
        return self.receive()


@contextmanager
def warmed_up(module: str, setup: Setup) -> Iterator[Trainer]:
    """Starts one of the trainers in scripts/bench, and yields it after its first epoch."""
    connection, child_connection = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(dir=setup.corpus_folder) as folder:
        log_file = Path(folder, "output.txt")
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
            "HF_HUB_OFFLINE": "1",
            # The cache is empty, so that the time to compile is that of a first run.
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/compiled",
        }
        descriptor = child_connection.fileno()
        with log_file.open("wb") as log, child_connection:
            process = subprocess.Popen(
                [sys.executable, "-m", f"scripts.bench.{module}", json.dumps(asdict(setup)), str(descriptor)],
                cwd=folder,
                env=os.environ | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[descriptor],
            )
        with process, connection:  # a trainer that waits for a turn ends when its connection is closed
            trainer = Trainer(module, connection, log_file)
            trainer.receive()
            yield trainer


def measure_in_turns(modules: list[str], setup: Setup, turn_count: int, turn_seconds: float) -> list[Measured]:
    """Gives the trainers one turn each, again and again, and returns what each did."""
    with ExitStack() as stack:
        trainers = [stack.enter_context(warmed_up(module, setup)) for module in modules]
        rounds = [[trainer.take_turn(turn_seconds) for trainer in trainers] for _ in range(turn_count)]
        return [Measured([turns[side] for turns in rounds], trainer.finish()) for side, trainer in enumerate(trainers)]

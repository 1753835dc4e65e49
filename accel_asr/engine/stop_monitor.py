"""Everything outside the loop that can end a run: signals, the stop file, the clock, the launcher, a stalled rank."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from accel_asr.engine import launcher
from accel_asr.errors import EXIT_STOPPED
from accel_asr.job import TrainSection

if TYPE_CHECKING:  # a watch starts before torch is imported, which takes seconds
    from accel_asr.engine.ranks import Ranks

_SAVING = "Finishing the step and saving. Press Ctrl-C again to stop at once."
_POLL_SECONDS = 0.2
_ORPHAN_SECONDS = 120  # for finishing the step and saving, once the launcher is gone


class StopReason(IntEnum):
    """Why a run stops early. Ranks agree on the highest."""

    NO = 0
    MAX_HOURS = 1
    LAUNCHER_GONE = 2
    STOP_FILE = 3
    SIGHUP = 4
    SIGTERM = 5
    SIGUSR1 = 6
    SIGINT = 7

    def __str__(self) -> str:
        words = {"LAUNCHER_GONE": "the launcher's exit", "MAX_HOURS": "train.max_hours", "STOP_FILE": "the stop file"}
        return words.get(self.name, self.name)


def _exit(message: str, code: int) -> NoReturn:
    """Safe from a signal handler or a thread, and while the main thread is stuck in a collective."""
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode())
    os._exit(code)


class StopMonitor:
    """Until `arm`, no step was taken and nothing can be lost, so a stop ends the process at once."""

    def __init__(self, exits: bool = True) -> None:
        """Without `exits`, as in a notebook, a Ctrl-C that would end the process raises `KeyboardInterrupt`."""
        self.stop, self._exits = StopReason.NO, exits
        self.announce: Callable[[str], bool] = lambda _: False  # true if a live display shows the text
        self._started = time.monotonic()
        self._armed = False
        self._interrupted_at: float | None = None
        self._launcher = os.getppid() if launcher.launched() else None
        self._stop_file: Path | None = None
        self._max_hours: float | None = None
        self._stall_minutes: float | None = None
        self._beat: float | None = None
        self._closed = threading.Event()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                    self._handlers[number] = signal.signal(number, self._on_signal)
        threading.Thread(target=self._poll, daemon=True).start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._closed.set()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def arm(self, ranks: "Ranks", stop_file: Path, settings: TrainSection) -> None:
        self._ranks, self._stop_file, self._max_hours = ranks, stop_file, settings.max_hours
        self._stall_minutes = settings.stall_minutes if ranks.world_size > 1 else None
        self._armed = True

    def announce_with(self, show: Callable[[str], bool]) -> None:
        """Offers the notice of a first Ctrl-C to `show`. If that returns False, the notice is written to stderr."""
        self.announce = show

    def agree(self, flags: Sequence[bool] = ()) -> tuple[StopReason, list[bool]]:
        """Meet the other ranks. All get the same reason to stop, and learn which flags any of them raised."""
        stop, *raised = self._ranks.all_reduce_max([self.stop, *flags])
        self.heartbeat()
        return StopReason(stop), [bool(flag) for flag in raised]

    def agreed_stop(self) -> StopReason:
        return self.agree()[0]

    def heartbeat(self) -> None:
        """All ranks have just met, so none is stalled."""
        self._beat = time.monotonic()

    @contextlib.contextmanager
    def stall_detection_paused(self) -> Iterator[None]:
        """Around work that one rank does while the others wait, however long it takes."""
        self._beat = None
        yield
        self.heartbeat()

    def _request(self, reason: StopReason) -> None:
        if not self._armed:
            _exit(f"Stopped by {reason} before the first step. The same command starts again.", EXIT_STOPPED)
        self.stop = max(self.stop, reason)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and not self._exits and (not self._armed or self._interrupted_at is not None):
            raise KeyboardInterrupt
        # A launcher follows up the terminal's SIGINT with a SIGTERM, so only another SIGINT is a second Ctrl-C.
        if number == signal.SIGINT and self._armed:
            if self._interrupted_at is not None:
                _exit("Stopped at once. The run continues from its last checkpoint.", EXIT_STOPPED)
            self._interrupted_at = time.monotonic()
            if launcher.global_rank() == 0 and not self.announce(_SAVING):
                with contextlib.suppress(OSError):
                    os.write(2, f"\n{_SAVING}\n".encode())
        self._request(StopReason[signal.Signals(number).name])

    def _poll(self) -> None:
        orphaned_at = None
        while not self._closed.wait(_POLL_SECONDS):
            now, beat = time.monotonic(), self._beat
            if self._launcher is not None and os.getppid() != self._launcher:
                orphaned_at = orphaned_at or now
                # A second Ctrl-C ends the launcher, and never reaches ranks that run in sessions of their own.
                if self._interrupted_at is not None or now - orphaned_at > _ORPHAN_SECONDS:
                    _exit("The launcher is gone. The run continues from its last checkpoint.", EXIT_STOPPED)
                self._request(StopReason.LAUNCHER_GONE)
            if self._stop_file is not None and os.path.exists(self._stop_file):  # noqa: PTH110 - it never raises
                self._request(StopReason.STOP_FILE)
            if self._max_hours is not None and now - self._started > self._max_hours * 3600:
                self._request(StopReason.MAX_HOURS)
            if self._stall_minutes is not None and beat is not None and now - beat > self._stall_minutes * 60:
                _exit(
                    f"Error: rank {launcher.global_rank()} has not heard from all ranks for train.stall_minutes = "
                    f"{self._stall_minutes:g}, so one has stalled. The run continues from its last checkpoint.",
                    1,
                )

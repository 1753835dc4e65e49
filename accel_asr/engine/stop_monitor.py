"""Watches for everything outside the training loop that can end a run.

That is a signal, the stop file (which a user creates in the run's folder), the limit `train.max_hours`, the exit of
the launcher (`accelerate launch` or `torchrun`), and a stalled rank. Most of these only request a stop: the ranks agree
on it between steps, save a checkpoint, and exit.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from accel_asr.engine import launcher
from accel_asr.errors import EXIT_STOPPED, RunError
from accel_asr.job import TrainSection
from accel_asr.utils.parallel import STOP_SIGNALS

if TYPE_CHECKING:  # the monitor starts before torch is imported, which takes seconds
    from accel_asr.engine.ranks import Ranks

_POLL_SECONDS = 0.2
_MAX_SECONDS_WITHOUT_LAUNCHER = 120  # the time that a rank has to finish its step and save, once the launcher exits
_MAX_SECONDS_FOR_SHUTDOWN_SIGNAL = 2  # a launcher that is told to shut down passes SIGTERM on within milliseconds
_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600
_STDERR = 2  # the file descriptor


class StopReason(IntEnum):
    """Why a run stops early. `NO` is false, and if the ranks have different reasons, the highest one wins.

    `MAX_HOURS` must be the lowest real reason, since some work ignores the time limit by testing `> MAX_HOURS`. The
    order of the others decides only which one is reported. A signal's member is looked up by the signal's name.
    """

    NO = 0
    MAX_HOURS = 1
    LAUNCHER_GONE = 2
    STOP_FILE = 3
    SIGHUP = 4
    SIGTERM = 5
    SIGUSR1 = 6
    SIGINT = 7

    def __str__(self) -> str:
        """Returns the words that complete "Stopped by ..."."""
        phrases = {
            "LAUNCHER_GONE": "the launcher's exit",
            "MAX_HOURS": "train.max_hours",
            "STOP_FILE": "the stop file",
        }
        return phrases.get(self.name, self.name)


def _write_to_stderr(message: str) -> None:
    """Writes a line without Python's buffers and their locks, which is safe in a signal handler."""
    with contextlib.suppress(OSError):
        os.write(_STDERR, f"{message}\n".encode())


def _exit_at_once(message: str, code: int) -> NoReturn:
    """Ends the process. This works from a signal handler or a thread, even if the main thread is stuck."""
    _write_to_stderr(message)
    os._exit(code)


class StopMonitor:
    """A context manager that handles the stop signals, and polls for the other reasons to stop in a thread.

    It is entered as a command starts, long before the job and the ranks are known. Until `arm` is called, no step has
    been taken and nothing can be lost, so a request to stop ends the process at once. After that, a request is only
    recorded, and the training loop learns of it from `agree`.
    """

    def __init__(self, exits: bool = True) -> None:
        """With `exits=False`, as in a notebook, a Ctrl-C that would end the process raises `KeyboardInterrupt`."""
        self._exits = exits
        self._reason = StopReason.NO  # of the reasons that this rank has seen, the one with the highest value
        self._is_armed = False
        self._has_seen_ctrl_c = False
        self._sigterm_count = 0
        self._announce: Callable[[str], bool] = lambda notice: False
        self._launcher_pid = os.getppid() if launcher.is_launched() else None
        self._previous_handlers: dict[int, Any] = {}
        self._closed = threading.Event()
        # These are times of `time.monotonic`.
        self._started_at = time.monotonic()
        self._launcher_gone_at: float | None = None
        self._ranks_met_at: float | None = None  # the last collective call of all ranks; None turns stall detection off
        # `arm` sets these.
        self._stop_file: Path | None = None
        self._max_hours: float | None = None
        self._stall_minutes: float | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set signal handlers
            for number in STOP_SIGNALS:
                is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:  # whoever uses `nohup` wants the run to outlive the terminal
                    self._previous_handlers[number] = signal.signal(number, self._on_signal)
        threading.Thread(target=self._poll, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def arm(self, ranks: "Ranks", stop_file: Path, settings: TrainSection) -> None:
        """Marks the start of training. From here on a stop waits for a checkpoint, and the job's time limits apply."""
        self._ranks = ranks
        self._stop_file = stop_file
        self._max_hours = settings.max_hours
        # A stall is a rank that keeps the others waiting, so a single process has none.
        self._stall_minutes = settings.stall_minutes if ranks.world_size > 1 else None
        self._is_armed = True

    def announce_with(self, show: Callable[[str], bool]) -> None:
        """Makes `show` print the notice about a first Ctrl-C, since a plain write would garble a live progress display.

        If `show` returns False, the notice is written to stderr after all.
        """
        self._announce = show

    def agree(self, flags: Sequence[bool] = ()) -> tuple[StopReason, list[bool]]:
        """Waits for all ranks, and returns their common reason to stop, and for each flag whether any rank has set it.

        All ranks must call this together. The flags let the caller share other decisions, such as "a save is due",
        without a second collective call.
        """
        reason, *flags_of_any_rank = self._ranks.all_reduce_max([self._reason, *flags])
        self.heartbeat()
        return StopReason(reason), [bool(flag) for flag in flags_of_any_rank]

    def agreed_stop(self) -> StopReason:
        """Waits for all ranks, and returns their common reason to stop."""
        reason, _ = self.agree()
        return reason

    @contextlib.contextmanager
    def stall_detection_paused(self) -> Iterator[None]:
        """Encloses work that one rank does while the others wait, so that it never counts as a stall."""
        self._ranks_met_at = None
        yield
        self.heartbeat()

    def heartbeat(self) -> None:
        """Restarts the clock for stalls. Call this when all ranks have just met, which shows that none is stalled."""
        self._ranks_met_at = time.monotonic()

    @contextlib.contextmanager
    def ending_launcher_quietly(self) -> Iterator[None]:
        """Encloses the last lines of a stopped run, and keeps the launcher from printing anything after them.

        A launcher prints a traceback if a rank exits with any code but 0, and 0 would tell scripts that the run is
        finished. So it is sent SIGTERM, on which it waits some seconds for its ranks, and exits with 143.
        All ranks must enter this together, once the run is saved.
        """
        launcher_pid = self._launcher_pid
        self._launcher_pid = None  # from here on, the launcher's exit must not end this process
        # A user's own program goes on after a stop, and would be killed along with the launcher.
        can_signal = self._exits and os.getppid() == launcher_pid and launcher.can_shut_down_quietly()

        def signal_launcher() -> None:
            if can_signal and os.getppid() == launcher_pid:
                os.kill(os.getppid(), signal.SIGTERM)

        if not launcher.has_rank():
            # This launcher logs nothing. It goes last, since it kills us at once if it was shutting down already.
            yield
            signal_launcher()
            return
        # This launcher logs a line for each rank, and then passes the signal on to that rank.
        sigterm_count = self._sigterm_count
        self._ranks.barrier()
        if launcher.local_rank() == 0:
            signal_launcher()
        deadline = time.monotonic() + _MAX_SECONDS_FOR_SHUTDOWN_SIGNAL
        while can_signal and os.getppid() == launcher_pid and time.monotonic() < deadline:
            if self._sigterm_count > sigterm_count:
                break
            time.sleep(_POLL_SECONDS)
        self._ranks.barrier()
        yield

    def _request_stop(self, reason: StopReason) -> None:
        """Records a reason to stop, or ends the process if training has not begun."""
        if not self._is_armed:
            _exit_at_once(f"Stopped by {reason} before the first step. The same command starts again.", EXIT_STOPPED)
        self._reason = max(self._reason, reason)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A launcher follows up the terminal's SIGINT with a SIGTERM, so only another SIGINT is a second Ctrl-C.
        if number == signal.SIGINT:
            self._on_ctrl_c()
        if number == signal.SIGTERM:
            self._sigterm_count += 1
        self._request_stop(StopReason[signal.Signals(number).name])

    def _on_ctrl_c(self) -> None:
        """Tells the user that the first Ctrl-C in training will save, and makes a second one stop without saving.

        Before training, this raises in a notebook. Otherwise it does nothing, and `_request_stop` ends the process.
        """
        if self._is_armed and not self._has_seen_ctrl_c:
            self._has_seen_ctrl_c = True
            how_often = "twice more" if launcher.has_rank() else "again"  # `_check_launcher` says why
            notice = f"Finishing the step and saving. Press Ctrl-C {how_often} to stop at once."
            if launcher.global_rank() == 0 and not self._announce(notice):
                _write_to_stderr(f"\n{notice}")
        elif not self._exits:
            raise KeyboardInterrupt
        elif self._is_armed:
            _exit_at_once("Stopped at once. The run can resume from its last checkpoint.", EXIT_STOPPED)

    def _poll(self) -> None:
        """Checks every reason to stop that is not a signal, until the monitor is closed. This runs in a thread."""
        while not self._closed.wait(_POLL_SECONDS):
            now = time.monotonic()
            self._check_launcher(now)
            # Unlike `Path.exists`, `os.path.exists` never raises.
            if self._stop_file is not None and os.path.exists(self._stop_file):  # noqa: PTH110
                self._request_stop(StopReason.STOP_FILE)
            if self._max_hours is not None and now - self._started_at > self._max_hours * _SECONDS_PER_HOUR:
                self._request_stop(StopReason.MAX_HOURS)
            self._check_for_stall(now)

    def _check_launcher(self, now: float) -> None:
        """Requests a stop if the launcher has exited, and ends the process if that stop takes too long."""
        # A process gets another parent when its own exits. The parent is read first, since the main thread clears
        # `_launcher_pid` just before it ends the launcher on purpose.
        parent_pid = os.getppid()
        if self._launcher_pid in (None, parent_pid):
            return
        if self._launcher_gone_at is None:
            self._launcher_gone_at = now
        # Ranks run in sessions of their own, so the terminal's Ctrl-C goes only to their launcher. That forwards the
        # first, swallows the second, and exits on the third. So after a Ctrl-C, its exit means "stop at once".
        if self._has_seen_ctrl_c or now - self._launcher_gone_at > _MAX_SECONDS_WITHOUT_LAUNCHER:
            _exit_at_once("The launcher is gone. The run can resume from its last checkpoint.", EXIT_STOPPED)
        self._request_stop(StopReason.LAUNCHER_GONE)

    def _check_for_stall(self, now: float) -> None:
        """Ends the process with an error if the ranks have not met for `train.stall_minutes`."""
        met_at = self._ranks_met_at  # read once, since the main thread may set it to None
        if self._stall_minutes is None or met_at is None:
            return
        if now - met_at > self._stall_minutes * _SECONDS_PER_MINUTE:
            _exit_at_once(
                f"Error: rank {launcher.global_rank()} has not heard from all ranks for train.stall_minutes = "
                f"{self._stall_minutes:g}, so one has stalled. The run can resume from its last checkpoint.",
                RunError.exit_code,
            )

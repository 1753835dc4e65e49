"""Sets up `logging` for the command line. `--verbose` shows the package's debug messages on standard error.

Modules log to `logging.getLogger(__name__)` and configure nothing, so a program that uses the Python API decides for
itself what becomes of their messages. Only the command line calls the functions here.
"""

import contextlib
import logging
import platform
import traceback
from collections.abc import Iterator

from accel_asr import __version__
from accel_asr.engine import launcher
from accel_asr.utils.terminal import show

logger = logging.getLogger(__name__)

_PACKAGE_LOGGER = logging.getLogger("accel_asr")
_SILENT = logging.CRITICAL + 1


class _TerminalHandler(logging.Handler):
    """Prints each record on standard error, with its time, its module, and the rank if there are several.

    It prints through `show`, which spells out control characters, since messages quote paths and transcripts.
    """

    def __init__(self) -> None:
        super().__init__()
        rank = f"[rank {launcher.global_rank()}] " if launcher.world_size() > 1 else ""
        self.setFormatter(logging.Formatter(f"%(asctime)s.%(msecs)03d {rank}%(name)s: %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            show(self.format(record), error=True)
        except Exception:  # a faulty log call must not end a run
            self.handleError(record)


@contextlib.contextmanager
def command_logging() -> Iterator[None]:
    """Silences the package's loggers for one command, unless `enable` is called, and restores them afterwards.

    During the command, records do not propagate to the root logger, since a library or the user's model code may have
    configured it. It could then print records without `--verbose`, print them twice, or print them on standard output.
    """
    level = _PACKAGE_LOGGER.level
    propagate = _PACKAGE_LOGGER.propagate
    handlers = list(_PACKAGE_LOGGER.handlers)
    _PACKAGE_LOGGER.setLevel(_SILENT)
    _PACKAGE_LOGGER.propagate = False
    try:
        yield
    finally:
        _PACKAGE_LOGGER.setLevel(level)
        _PACKAGE_LOGGER.propagate = propagate
        _PACKAGE_LOGGER.handlers = handlers


def enable() -> None:
    """Shows the package's log from now on. A second call does nothing, since `--verbose` may be given twice."""
    if any(isinstance(handler, _TerminalHandler) for handler in _PACKAGE_LOGGER.handlers):
        return
    _PACKAGE_LOGGER.addHandler(_TerminalHandler())
    _PACKAGE_LOGGER.setLevel(logging.DEBUG)
    logger.debug("accel-asr %s, Python %s, %s", __version__, platform.python_version(), platform.platform())


def log_traceback(error: BaseException) -> None:
    """Logs the traceback of the error that ends a command, with every error that led to it.

    Errors that `raise ... from None` hides are shown too, since a library's own error often explains the failure.
    """
    if not logger.isEnabledFor(logging.DEBUG):
        return
    trace = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = trace
    while link is not None:
        link.__suppress_context__ = False
        link = link.__cause__ or link.__context__
    logger.debug("The command failed.\n%s", "".join(trace.format()).rstrip())

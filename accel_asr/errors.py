"""Errors meant for users. The command line prints their message, with no traceback."""

import importlib
import re
from types import ModuleType

EXIT_STOPPED = 75

_NO_MEMORY = re.compile(r"MemoryError|can't allocate memory|out of memory|_ALLOC_FAILED|bad_alloc")
_NO_KERNEL = re.compile("unable to find an engine|CUDNN_STATUS_NOT_SUPPORTED")


class RunError(Exception):
    """The work cannot go on, though the job and the data may be sound."""

    exit_code = 1


class UserError(RunError):
    """The job, the data or the command is wrong. The message names the place, the cause and the way out."""

    exit_code = 2


class TooLargeToDecode(RunError):
    """All ranks raise this together, so they can still save together."""


class Stopped(RunError):
    """A signal, the stop file or the time limit has ended training early. The run can go on."""

    exit_code = EXIT_STOPPED


def reason(error: OSError) -> str:
    return error.strerror or str(error)


def disk_error(error: OSError) -> RunError:
    return RunError(f"{error.filename}: {reason(error)}." if error.filename else f"{reason(error)}.")


def first_line(error: BaseException) -> str:
    """Of a library's message. Some errors, such as time-outs, have none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def download_error(what: object, error: Exception) -> RunError:
    return RunError(
        f"{what} could not be downloaded: {first_line(error).rstrip('.')}. "
        "Run the command again to continue. The files that are complete are kept."
    )


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_NO_MEMORY.search(f"{type(error).__name__} {error}"))


def found_no_kernel(error: BaseException) -> bool:
    """cuDNN says this of a batch that is too large for its kernels or their workspace, and also when it is broken."""
    return bool(_NO_KERNEL.search(str(error)))


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f'{error.name} is not installed. Run: pip install "accel-asr[{extra}]"') from None

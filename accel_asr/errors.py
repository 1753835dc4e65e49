"""Defines the errors that are meant for users, and helps to turn the errors of libraries into them.

The command line prints the message of a `RunError` without a traceback, and exits with the error's `exit_code`.
"""

import importlib
import re
from types import ModuleType

EXIT_STOPPED = 75  # EX_TEMPFAIL of sysexits.h, which tells a scheduler that the command may be run again

# Libraries have no common type of error for a lack of memory or a missing cuDNN kernel, so both are recognised by text.
_OUT_OF_MEMORY_TEXT = re.compile(r"MemoryError|can't allocate memory|out of memory|_ALLOC_FAILED|bad_alloc")
_NO_KERNEL_TEXT = re.compile("unable to find an engine|CUDNN_STATUS_NOT_SUPPORTED")


class RunError(Exception):
    """The work cannot continue, although the job (the TOML file of settings) and the data may be valid.

    A full disk is an example.
    """

    exit_code = 1


class UserError(RunError):
    """The job, the data or the command is wrong. The message names the place, the cause and the way to fix it."""

    exit_code = 2


class TooLargeToDecode(RunError):
    """A device has too little memory for the model to transcribe, as in validation.

    All ranks raise this together. So the trainer can still save a checkpoint, which needs every rank.
    """


class Stopped(RunError):
    """Training or labelling has ended early, and can be resumed.

    The cause is a signal, the time limit, or the file that a user puts into the run's folder to ask for a stop.
    """

    exit_code = EXIT_STOPPED


def reason(error: OSError) -> str:
    """Returns the cause of an `OSError`, such as "Permission denied", without its number and its file name."""
    return error.strerror or str(error)


def disk_error(error: OSError) -> RunError:
    """Returns a `RunError` that gives the cause of an `OSError`, and its file if it names one."""
    if error.filename:
        return RunError(f"{error.filename}: {reason(error)}.")
    return RunError(f"{reason(error)}.")


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message. For an error without one, like a time-out, it returns its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def download_error(subject: object, error: Exception) -> RunError:
    """Returns the `RunError` for a failed download. `subject` names what was being downloaded, and starts the text."""
    return RunError(
        f"{subject} could not be downloaded: {first_line(error).rstrip('.')}. "
        "Run the command again to continue. The files that are complete are kept."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error from any library says that the host or a device has run out of memory."""
    # The name of the type is searched too, since Python's own `MemoryError` has no message.
    return bool(_OUT_OF_MEMORY_TEXT.search(f"{type(error).__name__} {error}"))


def is_missing_kernel(error: BaseException) -> bool:
    """Returns whether an error says that cuDNN has no kernel for an operation.

    cuDNN says so when a batch is too large for its kernels or their workspace, but also when it is badly installed.
    """
    return bool(_NO_KERNEL_TEXT.search(str(error)))


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency. If it is missing, a `UserError` says to install the pip `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f'{error.name} is not installed. Run: pip install "accel-asr[{extra}]"') from None

"""Ends a command: prints one message for an expected error, and gives the exit code that the docs promise."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from accel_asr.cli import diagnostics
from accel_asr.engine import launcher
from accel_asr.errors import RunError, disk_error, is_out_of_memory
from accel_asr.utils.terminal import show

# Usually all ranks meet the same error. Local rank 0 prints it and exits at once, while the other ranks of its machine
# wait this long. The launcher then kills the waiting ranks, so the message appears only once. An error that only
# another rank has met is still printed, after the wait.
_SECONDS_FOR_THE_MAIN_RANK = 5
# What gloo and NCCL say when the rank at the other end of a collective is gone.
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Read error|remote process exited")
_OUT_OF_MEMORY = (
    "Out of memory. Lower data.batch_seconds or data.batch_size and raise train.accumulate, set "
    "train.gradient_checkpointing = true, or shard the model with FSDP or ZeRO."
)


def exit_code(command: Callable[[], object]) -> int:
    """Runs the command, and returns its exit code.

    An expected error is printed as one message: a `RunError` such as bad input, an `OSError`, running out of memory,
    or the loss of another rank. Any other exception is a bug, and propagates with its traceback.
    """
    try:
        command()
    except SystemExit as request:  # Typer ends every command this way
        return _requested_code(request)
    except RunError as error:
        return _report(error, caught=error)
    except OSError as error:
        return _report(disk_error(error), caught=error)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return _report(RunError(_OUT_OF_MEMORY), caught=error)
        if launcher.world_size() > 1 and _LOST_RANK.search(str(error)):
            return _report_lost_rank(error)
        raise
    return 0


def _requested_code(request: SystemExit) -> int:
    """Returns the code that Python would exit with. The argument of `sys.exit` may be a number, None or a message."""
    if isinstance(request.code, int):
        return request.code
    return 0 if request.code is None else 1


def _report(error: RunError, caught: BaseException) -> int:
    """Prints the message of `error`, and returns its exit code. `--verbose` first shows the traceback of `caught`."""
    diagnostics.log_traceback(caught)
    if launcher.local_rank() != 0:
        time.sleep(_SECONDS_FOR_THE_MAIN_RANK)
    rank = launcher.global_rank()
    label = f"Error on rank {rank}" if rank else "Error"
    show(f"{label}: {error}", error=True)
    return error.exit_code


def _report_lost_rank(caught: BaseException) -> int:
    """Says that another rank is gone, and returns the exit code.

    Unlike `_report`, this does not wait for the main rank to print first, since the main rank may be the one that died.
    """
    diagnostics.log_traceback(caught)
    show(
        f"Error: rank {launcher.global_rank()} lost another rank, which died or failed. "
        "The run can resume from its last checkpoint.",
        error=True,
    )
    return RunError.exit_code


def exit_process(code: int) -> NoReturn:
    """Ends the process with that exit code.

    In a distributed run it skips the interpreter's shutdown, during which gloo's threads sometimes abort the process
    although the run has finished.
    """
    if launcher.world_size() == 1:
        sys.exit(code)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)

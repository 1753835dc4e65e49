"""How a command ends: one message for an error, and the documented exit code."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from accel_asr.engine import launcher
from accel_asr.errors import RunError, disk_error, is_out_of_memory
from accel_asr.utils.terminal import show

# Usually all ranks meet the same error. The launcher ends the others once the main one has reported it.
_SECONDS_FOR_THE_MAIN_RANK = 5
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Read error|remote process exited")


def exit_code(command: Callable[[], object]) -> int:
    try:
        command()
    except SystemExit as done:
        return done.code if isinstance(done.code, int) else int(done.code is not None)
    except RunError as error:
        return _report(error)
    except OSError as error:
        return _report(disk_error(error))
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return _report(
                RunError(
                    "Out of memory. Lower data.batch_seconds or data.batch_size and raise train.accumulate, set "
                    "train.gradient_checkpointing = true, or shard the model with FSDP or ZeRO."
                )
            )
        if not (launcher.world_size() > 1 and _LOST_RANK.search(str(error))):
            raise
        rank = launcher.global_rank()
        show(
            f"Error: rank {rank} lost another rank, which died or failed. The run continues from its last checkpoint.",
            error=True,
        )
        return 1
    return 0


def _report(error: RunError) -> int:
    rank = launcher.global_rank()
    if launcher.local_rank():
        time.sleep(_SECONDS_FOR_THE_MAIN_RANK)
    show(f"Error{f' on rank {rank}' if rank else ''}: {error}", error=True)
    return error.exit_code


def leave(code: int) -> NoReturn:
    """Ranks skip the interpreter's shutdown, in which gloo's threads now and then abort a finished run."""
    if launcher.world_size() == 1:
        sys.exit(code)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


@contextlib.contextmanager
def output_kept_clean() -> Iterator[None]:
    """Whatever libraries or a user's family print, in Python or in C, goes to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)

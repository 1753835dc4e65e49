"""Keeps a command's standard output free for its result, which another program may parse."""

import contextlib
import os
import sys
from collections.abc import Iterator

_STDOUT_FD = 1
_STDERR_FD = 2


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error inside the block.

    That covers whatever libraries or the user's own model code print, from Python or from C.
    """
    sys.stdout.flush()
    saved_stdout = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_stdout, _STDOUT_FD)
        os.close(saved_stdout)

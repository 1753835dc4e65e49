"""The `funasr` package: its classes by name, with a message in place of each traceback that a config can cause."""

import contextlib
import difflib
import functools
import importlib.util
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accel_asr.errors import RunError, UserError, import_extra, is_out_of_memory


@functools.cache
def tables() -> Any:
    """Importing it loads every model that it has, with their warnings, and sets up the root logger."""
    handlers, level = list(logging.root.handlers), logging.root.level
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        found = import_extra("funasr.register", "funasr").tables
    logging.root.handlers[:], logging.root.level = handlers, level
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.autocast|.*CUDA is not available.*autocast")
    return found


def registered(kind: str, name: object, place: str) -> Any:
    """`kind` is a table, such as `encoder`."""
    known = getattr(tables(), f"{kind}_classes")
    if isinstance(name, str) and name in known:
        return known[name]
    spellings = {one.lower(): one for one in known}
    close = difflib.get_close_matches(str(name).lower(), spellings, 1, 0.8)
    hint = f'Did you mean "{spellings[close[0]]}"?' if close else "Code of its own needs model.trust_remote_code."
    raise UserError(f'{place}: FunASR has no {kind} named "{name}". {hint}')


@contextlib.contextmanager
def building(what: str, place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) or is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{place}: FunASR cannot build the {what}: {type(error).__name__}: {cause}") from None


def run_code(path: Path, place: str) -> None:
    """A model's own file, which registers its classes."""
    tables()
    spec = importlib.util.spec_from_file_location("funasr_remote_code", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with building("classes of model.py", place):
        spec.loader.exec_module(module)

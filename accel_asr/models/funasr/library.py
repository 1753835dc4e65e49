"""Finds FunASR's classes by the names in a config, and turns the exceptions that a bad config causes into messages.

Throughout this package, `place` is the config's path or the model's name. An error message starts with it.
"""

import contextlib
import difflib
import importlib.util
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accel_asr.errors import RunError, UserError, is_out_of_memory
from accel_asr.models.funasr import funasr_private

logger = logging.getLogger(__name__)

_MIN_NAME_SIMILARITY = 0.8


def find_class(role: str, name: object, place: str) -> Any:
    """Returns the class that FunASR has registered under that name for a role, such as `model` or `encoder`."""
    classes = funasr_private.registered_classes(role)
    if isinstance(name, str) and name in classes:
        return classes[name]
    names_by_lowercase = {class_name.lower(): class_name for class_name in classes}
    similar = difflib.get_close_matches(str(name).lower(), names_by_lowercase, n=1, cutoff=_MIN_NAME_SIMILARITY)
    if similar:
        hint = f'Did you mean "{names_by_lowercase[similar[0]]}"?'
    else:
        hint = "If the model's own model.py defines it, set model.trust_remote_code = true."
    raise UserError(f'{place}: FunASR has no {role} named "{name}". {hint}')


@contextlib.contextmanager
def report_build_errors(component: str, place: str) -> Iterator[None]:
    """Turns an exception from FunASR's constructors into a `UserError`, since its cause is usually the config."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RunError) or is_out_of_memory(error):  # these already have their own messages
            raise
        logger.debug("FunASR failed to build the %s", component, exc_info=True)
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{place}: FunASR cannot build the {component}: {type(error).__name__}: {cause}") from None


def run_remote_code(code: bytes, place: str) -> None:
    """Runs the `model.py` that came with a model, which registers its classes with FunASR.

    The caller must first have checked that the job sets `model.trust_remote_code`.
    """
    funasr_private.import_funasr()
    logger.debug("Running the model.py of %s", place)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.py")
        path.write_bytes(code)
        spec = importlib.util.spec_from_file_location("funasr_remote_code", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module  # FunASR's registry looks there for the source file of each class
        with report_build_errors("classes of model.py", place):
            spec.loader.exec_module(module)

"""Reads the tensors of a `torch.save` file, such as FunASR's `model.pt`, without running any code from it.

Such a file is a pickle, which may name any Python class or function to call. torch's `weights_only` loader refuses
nearly all classes, even those of the harmless settings that trainers save beside the weights. Here, objects of a few
known types are replaced by a placeholder, and a file with any other type is refused.
"""

import logging
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_asr.errors import UserError
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_PICKLE_NAME = re.compile(r".*\.(pt|pth)(\..+)?", re.IGNORECASE)  # FunASR also writes names such as model.pt.ep3
_NAMES_IN_A_FOLDER = ("model.pt", "mp_rank_00_model_states.pt")  # FunASR's and DeepSpeed's
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")  # trainers nest the weights under these
# The types of the settings and scores that trainers save beside the weights, such as "omegaconf.dictconfig.DictConfig".
_METADATA_TYPES = re.compile(
    r"(omegaconf|numpy|pathlib|deepspeed)\..*|argparse\.Namespace|typing\.Any|collections\.defaultdict"
    r"|builtins\.(dict|list|tuple|object|int|float|str|bool)"
)
_MAX_LFS_POINTER_BYTES = 200  # without Git LFS, a clone has a short text file in place of each large file


class _Placeholder:
    """Is unpickled in place of each object of a metadata type, and discards that object's data."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def find_pickle(path: Path) -> Path | None:
    """Returns `path` if it is named like a torch pickle, or the pickle in a FunASR or DeepSpeed folder, or None."""
    if path.is_dir():
        for name in _NAMES_IN_A_FOLDER:
            if (path / name).is_file():
                return path / name
        return None
    # The pattern alone would also match a converted file such as model.pt.safetensors.
    if path.is_file() and _PICKLE_NAME.fullmatch(path.name) and path.suffix != ".safetensors":
        return path
    return None


def read_pickle(path: Path) -> dict[str, Tensor]:
    """Returns the file's weights by name, on the CPU. The prefix `module.`, which DDP adds, is removed."""
    weights = _unwrap(_load_without_code(path))
    if not (isinstance(weights, dict) and weights and all(isinstance(value, Tensor) for value in weights.values())):
        raise UserError(f'{path} holds no table of weights, either bare or under "state_dict".')
    return {str(name).removeprefix("module."): tensor.detach() for name, tensor in weights.items()}


def _unwrap(content: Any) -> Any:
    """Returns the innermost dict under keys such as `state_dict`, or `content` itself if it has no such key."""
    while isinstance(content, dict):
        keys = [key for key in _WRAPPER_KEYS if isinstance(content.get(key), dict)]
        if not keys:
            break
        content = content[keys[0]]
    return content


def _load_without_code(path: Path) -> Any:
    """Returns the file's content, with a `_Placeholder` for each object of a metadata type."""
    # A file from before torch 1.6 is not a zip archive. torch can neither list its types nor memory-map it.
    is_zip = zipfile.is_zipfile(path)
    try:
        type_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        refused = sorted(name for name in type_names if not _METADATA_TYPES.fullmatch(name))
        if refused:
            raise UserError(f"{path} holds code besides its weights ({format_list(refused)}), so it is not read.")
        # Each pair makes torch use `_Placeholder` wherever the pickle names that type.
        with torch.serialization.safe_globals([(_Placeholder, name) for name in type_names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, IndexError, KeyError, TypeError) as error:
        logger.debug("torch cannot load %s: %r", path, error)
        message = f"{path} cannot be read as weights only: it is cut short, holds code, or is not a torch file."
        if path.stat().st_size < _MAX_LFS_POINTER_BYTES:
            message += " If git cloned it, run: git lfs pull"
        raise UserError(message) from None

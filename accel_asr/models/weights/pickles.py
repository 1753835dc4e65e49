"""The tensors of a `torch.save` file, such as FunASR's `model.pt`. Nothing that the file names is ever called."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_asr.errors import UserError
from accel_asr.utils.text import format_list

_NAME = re.compile(r".*\.(pt|pth)(\..+)?", re.IGNORECASE)
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_DEEPSPEEDS_FILE = "mp_rank_00_model_states.pt"
# What trainers save beside the weights: their settings and their scores.
_BYSTANDERS = re.compile(
    r"(omegaconf|numpy|pathlib|deepspeed)\..*|argparse\.Namespace|typing\.Any|collections\.defaultdict"
    r"|builtins\.(dict|list|tuple|object|int|float|str|bool)"
)


class _Inert:
    """Stands in for a bystander, and forgets what it is given."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def find_pickle(path: Path) -> Path | None:
    """The file itself, or the one in a folder of FunASR's or of DeepSpeed's."""
    if path.is_dir():
        return next((one for one in (path / "model.pt", path / _DEEPSPEEDS_FILE) if one.is_file()), None)
    return path if path.is_file() and _NAME.fullmatch(path.name) and path.suffix != ".safetensors" else None


def read_pickle(path: Path) -> dict[str, Tensor]:
    """By their names without DDP's prefix."""
    content = _load(path)
    while isinstance(content, dict) and (inner := [key for key in _WRAPPERS if isinstance(content.get(key), dict)]):
        content = content[inner[0]]
    if not (isinstance(content, dict) and content and all(isinstance(one, Tensor) for one in content.values())):
        raise UserError(f'{path} holds no table of weights, either bare or under "state_dict".')
    return {str(name).removeprefix("module."): tensor.detach() for name, tensor in content.items()}


def _load(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)  # otherwise it is from before torch 1.6
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        if foreign := sorted(name for name in named if not _BYSTANDERS.fullmatch(name)):
            raise UserError(f"{path} holds code besides its weights ({format_list(foreign)}), so it is not read.")
        with torch.serialization.safe_globals([(_Inert, name) for name in named]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, IndexError, KeyError, TypeError):
        hint = " If git cloned it, run: git lfs pull" * (path.stat().st_size < 200)
        raise UserError(
            f"{path} cannot be read as weights only: it is cut short, holds code, or is no torch file.{hint}"
        ) from None

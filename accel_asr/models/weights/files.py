"""Which files of a folder hold a model's weights, in the layout of the Hugging Face Hub.

The weights are one file, such as `model.safetensors`, or the shards that `model.safetensors.index.json` names.
Shards may have any names, and a file that the index does not name is no part of the model.
"""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open

from accel_asr.errors import UserError
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX_SUFFIX = ".index.json"


def shard_names(index: Path) -> list[str]:
    """The files that an index names, relative to its folder."""
    try:
        names = set(json.loads(disk.read_text(index, "index"))["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        names = set()
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f'{index} is damaged: it should be JSON whose "weight_map" gives the file of each tensor.')
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise UserError(f'{index} names "{name}", which is outside its folder. Put the shards beside the index.')
    return sorted(names)


def indexed_files(index: Path) -> list[Path]:
    """The shards of an index, all of which must be there."""
    names = shard_names(index)
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise UserError(
            f"{index} names shards that are missing: {format_list(missing)}. Copy or download the model again."
        )
    files = [index.parent / name for name in names]
    if index.name != PICKLE + INDEX_SUFFIX:
        _refuse_conflicting_shards(files)
    return files


def weight_files(folder: Path, name: str = SAFETENSORS) -> list[Path]:
    """The file of that name, or the shards of its index. Empty if the folder has neither."""
    single, index = folder / name, folder / f"{name}{INDEX_SUFFIX}"
    if not index.is_file():
        return [single] if single.is_file() else []
    if not single.is_file():
        return indexed_files(index)
    # Saving a model over an older one can leave the older index, or the older single file, behind.
    if any(shard != name and (folder / shard).is_file() for shard in shard_names(index)):
        raise UserError(
            f"{folder} holds two sets of weights: {name}, and the shards of {index.name}. "
            "One may be left from an earlier save. Remove whichever of these two files is outdated."
        )
    return [single]


def _refuse_conflicting_shards(files: Sequence[Path]) -> None:
    """Loaders read every tensor of every shard, so of two copies the later would win, whatever the index says."""
    first_seen: dict[str, Path] = {}
    for path in files:
        try:
            shard = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is not a sound safetensors file ({error}).") from None
        for name in shard.keys():  # noqa: SIM118 - it is no dict
            first = first_seen.setdefault(name, path)
            if first != path and not torch.equal(safe_open(first, "pt").get_tensor(name), shard.get_tensor(name)):
                raise UserError(
                    f"{first} and {path.name} hold different values for {name}, so they are of different saves. "
                    "Copy or download the model again."
                )

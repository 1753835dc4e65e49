"""Finds the files that hold a model's weights, in a folder with the layout of the Hugging Face Hub.

The weights are one file, such as `model.safetensors`, or the shards that `model.safetensors.index.json` names.
An *index* is that JSON file, whose `weight_map` gives the shard in which each tensor is stored.
Shards may have any names, and a file that the index does not name is not part of the model.
"""

import json
import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from accel_asr.errors import UserError
from accel_asr.models.weights.streaming import open_tensors
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEX_SUFFIX = ".index.json"


def shard_names(index: Path) -> list[str]:
    """Returns the names of the shards in an index file, relative to its folder. The shards need not exist."""
    try:
        names = set(json.loads(disk.read_text(index, "index"))["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        logger.debug("Cannot parse %s: %r", index, error)
        names = set()
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f'{index} is damaged: it should be JSON whose "weight_map" gives the file of each tensor.')
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise UserError(f'{index} names "{name}", which is outside its folder. Put the shards beside the index.')
    return sorted(names)


def indexed_files(index: Path) -> list[Path]:
    """Returns the paths of the shards in an index file. Raises `UserError` if any is missing or two conflict."""
    names = shard_names(index)
    missing = [name for name in names if not (index.parent / name).is_file()]
    if missing:
        raise UserError(
            f"{index} names shards that are missing: {format_list(missing)}. Copy or download the model again."
        )
    shards = [index.parent / name for name in names]
    if index.name != PICKLE + INDEX_SUFFIX:  # the tensor names of a pickle cannot be read without loading it
        _refuse_conflicting_shards(shards)
    return shards


def weight_files(folder: Path, name: str = SAFETENSORS) -> list[Path]:
    """Returns the folder's file of that name, or else the shards of that file's index, or else an empty list.

    Raises `UserError` if the folder has both the file and shards, since either could be the outdated one.
    """
    single_file = folder / name
    index = folder / f"{name}{INDEX_SUFFIX}"
    if not index.is_file():
        return [single_file] if single_file.is_file() else []
    if not single_file.is_file():
        return indexed_files(index)
    # Saving a model over an older one can leave the older index, or the older single file, behind.
    # An index that names only the single file itself is no conflict.
    if any(shard != name and (folder / shard).is_file() for shard in shard_names(index)):
        raise UserError(
            f"{folder} holds two sets of weights: {name}, and the shards of {index.name}. "
            "One may be left from an earlier save. Remove whichever of these two files is outdated."
        )
    logger.debug("Reading %s, and ignoring %s, which names no other file that exists", single_file, index.name)
    return [single_file]


def _refuse_conflicting_shards(shards: Sequence[Path]) -> None:
    """Raises `UserError` if two safetensors shards hold different values for one tensor.

    Loaders read every tensor of every shard, so the later copy would silently win, whatever the index says.
    """
    tensors_of = {path: open_tensors([path]) for path in shards}
    first_shard_of: dict[str, Path] = {}
    for path, tensors in tensors_of.items():
        for name in tensors:
            first = first_shard_of.setdefault(name, path)
            if first != path and not torch.equal(tensors_of[first][name], tensors[name]):
                raise UserError(
                    f"{first} and {path.name} hold different values for {name}, so they are of different saves. "
                    "Copy or download the model again."
                )

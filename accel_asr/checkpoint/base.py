"""The base: tensors that checkpoints leave out, stored once or pinned on a hub, and known by their digest."""

import hashlib
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.shards import MODEL, Shards, select_tensors, write_shards
from accel_asr.checkpoint.state import Excluded
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource, flatten
from accel_asr.models.registry import family_of, resolve_job
from accel_asr.models.weights.files import weight_files
from accel_asr.models.weights.tensors import name_without_lora
from accel_asr.run_dir import consent
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import disk
from accel_asr.utils.patterns import parts
from accel_asr.utils.text import format_list


def tensor_digest(tensors: Mapping[str, Tensor], names: Iterable[str]) -> str:
    """Of names, types, shapes and values, so it is the same in any file that holds these tensors."""
    total = hashlib.sha256()
    for name in sorted(names):
        tensor = tensors[name].detach().cpu().contiguous()
        total.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        total.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def write_base(run: RunDir, tensors: Mapping[str, Tensor], names: Iterable[str], max_shard_bytes: int) -> None:
    with disk.new_folder(run.base, replace=True) as folder:
        write_shards(folder, MODEL, ((name, tensors[name].detach()) for name in names), max_shard_bytes)


def locate_base(checkpoint: Checkpoint, given: Path | None) -> Path:
    """`--base`, else the base beside the checkpoint, else the one that it was written with."""
    excluded = checkpoint.state.excluded
    assert excluded is not None
    if given is not None:
        places = [RunDir(given).base, given]
    else:
        places = [(checkpoint.run or RunDir(checkpoint.path.parent)).base, Path(excluded.base)]
    for place in places:
        if place.is_file() or weight_files(place):
            return place
    raise UserError(
        f"{checkpoint.path} leaves out {_described(excluded)}, and their base is not at "
        f"{given or ' or '.join(map(str, dict.fromkeys(places)))}. Point at it with --base PATH."
    )


def _described(excluded: Excluded) -> str:
    return f"the tensors of {format_list(parts(excluded.keys))} (from {excluded.origin})"


def _pinned_weights(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    source = JobSource(checkpoint.job_file)
    # No release writes this, and it would run that code unasked.
    if consent.overrides(flatten(source.table), consent.FOR_THE_MODEL):
        raise UserError(f"{checkpoint.path} has a base on a hub, which only a built-in family can have.")
    family = family_of(resolve_job(source))
    family.restore(checkpoint.assets)
    return family.pretrained_weights(pinned_only=True)


def weights_with_base(checkpoint: Checkpoint, base: Path | None = None) -> Mapping[str, Tensor]:
    """The checkpoint's weights together with those that it left out."""
    excluded = checkpoint.state.excluded
    if excluded is None:
        if base is not None:
            raise UserError(f"--base has no effect: {checkpoint.path} leaves out no tensors.")
        return checkpoint.weights()
    tensors: ChainMap[str, Any] = ChainMap()
    place: object = "The hub's model, as the cache holds it,"
    if excluded.stored:
        place = found = locate_base(checkpoint, base)
        tensors.maps.append(Shards([found] if found.is_file() else weight_files(found)))  # type: ignore[arg-type]
    elif base is not None:
        raise UserError(f"--base has no effect: {checkpoint.path} takes {_described(excluded)} from the hub's cache.")
    if excluded.pinned:
        plain = _pinned_weights(checkpoint)
        tensors.maps.append(
            {name: plain[name_without_lora(name)] for name in excluded.pinned if name_without_lora(name) in plain}
        )
    if any(name not in tensors for name in excluded.keys) or tensor_digest(tensors, excluded.keys) != excluded.digest:
        hint = "Point at the right one with --base PATH." if excluded.stored else "Download it again."
        raise UserError(
            f"{place} is not the base that {checkpoint.path} was trained on: {_described(excluded)} differ. {hint}"
        )
    return ChainMap(checkpoint.weights(), select_tensors(tensors, excluded.keys))  # type: ignore[arg-type]

"""Writes named tensors as safetensors files, in the layout of the Hugging Face Hub.

Tensors that fit one file go in `STEM.safetensors`. Otherwise they are split into shards, such as
`STEM-00001-of-00003.safetensors`, and `STEM.safetensors.index.json` says which shard holds each.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.utils import disk

if TYPE_CHECKING:  # `status` reads checkpoints without importing torch
    from torch import Tensor

    NamedTensors = Iterable[tuple[str, Tensor | LazyTensor]]

# The stems of a checkpoint's two groups of tensor files.
MODEL = "model"
OPTIMIZER = "optimizer"


def write_shards(folder: Path, stem: str, tensors: NamedTensors, max_bytes: int) -> None:
    """Writes the tensors in shards of at most `max_bytes`. A tensor that is larger gets a shard of its own.

    Lazy tensors are in memory one at a time, and other tensors one shard at a time.
    """
    from accel_asr.models.weights.streaming import write_tensors  # this imports torch

    # A shard's final name includes the number of shards, so all are written under provisional names first.
    names_by_file: dict[Path, list[str]] = {}
    shard: dict[str, LazyTensor] = {}
    shard_bytes = 0
    total_bytes = 0

    def flush_shard() -> None:
        path = folder / f"{stem}.{len(names_by_file)}"
        write_tensors(path, shard)
        disk.share_like_its_folder(path)
        names_by_file[path] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > max_bytes:
            flush_shard()
            shard_bytes = 0
        shard[name] = tensor if isinstance(tensor, LazyTensor) else LazyTensor.of(tensor.cpu())
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush_shard()

    count = len(names_by_file)
    weight_map = {}
    for number, (path, names) in enumerate(names_by_file.items(), 1):
        suffix = f"-{number:05}-of-{count:05}" if count > 1 else ""
        final_path = path.rename(folder / f"{stem}{suffix}.safetensors")
        weight_map.update(dict.fromkeys(names, final_path.name))
    if count > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))

"""Writes and reads named tensors as safetensors files, in the layout of the Hugging Face Hub.

Tensors that fit one file go in `STEM.safetensors`. Otherwise they are split into shards, such as
`STEM-00001-of-00003.safetensors`, and `STEM.safetensors.index.json` says which shard holds each.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from accel_asr.errors import UserError
from accel_asr.utils import disk

if TYPE_CHECKING:  # `status` reads checkpoints without importing torch
    from torch import Tensor

# The stems of a checkpoint's two groups of tensor files.
MODEL = "model"
OPTIMIZER = "optimizer"


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> None:
    """Writes the tensors in shards of at most `max_bytes`, keeping only one shard in memory at a time.

    A tensor that is larger than `max_bytes` gets a shard of its own.
    """
    # A shard's final name includes the number of shards, so all are written under provisional names first.
    names_by_file: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    total_bytes = 0

    def flush_shard() -> None:
        path = folder / f"{stem}.{len(names_by_file)}"
        _write_file(shard, path)
        names_by_file[path] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > max_bytes:
            flush_shard()
            shard_bytes = 0
        shard[name] = tensor.cpu().contiguous()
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


def _write_file(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors.torch import save_file  # this imports torch

    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # safetensors reports a full disk like this, and callers expect OSError
        raise OSError(str(error)) from None
    disk.share_like_its_folder(path)  # safetensors writes files that only their owner can read


class Shards(Mapping[str, "Tensor"]):
    """The tensors of several safetensors files as one mapping. Each tensor is read when it is looked up.

    The files stay open, so they can still be read after a live run has pruned their checkpoint.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self._file_by_name: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is not a valid safetensors file ({error}).") from None
            self._file_by_name.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        return self._file_by_name[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._file_by_name  # Mapping's own version would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_by_name)

    def __len__(self) -> int:
        return len(self._file_by_name)


class RenamedTensors(Mapping[str, "Tensor"]):
    """A lazy view of some tensors under new names. `source_names` maps each new name to its name in `tensors`."""

    def __init__(self, tensors: Mapping[str, Tensor], source_names: Mapping[str, str]) -> None:
        self._tensors = tensors
        self._source_names = source_names

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._source_names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._source_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._source_names)

    def __len__(self) -> int:
        return len(self._source_names)


def select_tensors(tensors: Mapping[str, Tensor], names: Iterable[str]) -> Mapping[str, Tensor]:
    """Returns a lazy view of only the named tensors."""
    return RenamedTensors(tensors, {name: name for name in names})

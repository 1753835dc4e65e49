"""Named tensors as safetensors files, in the layout of the Hugging Face Hub."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from accel_asr.errors import UserError
from accel_asr.utils import disk

if TYPE_CHECKING:  # `status` reads checkpoints without torch
    from torch import Tensor

MODEL, OPTIMIZER = "model", "optimizer"


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> None:
    """Holds one shard's tensors at a time. The files get their numbers last, when their count is known."""
    parts: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > max_bytes:
            parts.append(_write(shard, folder / f"{stem}.{len(parts)}"))
            shard, size = {}, 0
        shard[name] = tensor.cpu().contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    parts.append(_write(shard, folder / f"{stem}.{len(parts)}"))

    weight_map = {}
    for number, names in enumerate(parts):
        suffix = f"-{number + 1:05}-of-{len(parts):05}" if len(parts) > 1 else ""
        path = (folder / f"{stem}.{number}").rename(folder / f"{stem}{suffix}.safetensors")
        weight_map.update(dict.fromkeys(names, path.name))
    if len(parts) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _write(shard: dict[str, Tensor], path: Path) -> list[str]:
    from safetensors.torch import save_file

    try:
        save_file(shard, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    disk.share_like_its_folder(path)
    return list(shard)


class Shards(Mapping[str, "Tensor"]):
    """Reads each tensor when it is asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is not a sound safetensors file ({error}).") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class Renamed(Mapping[str, "Tensor"]):
    """Some of the tensors, under the names that `names` maps to theirs."""

    def __init__(self, tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> None:
        self._tensors, self._names = tensors, names

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def select_tensors(tensors: Mapping[str, Tensor], names: Iterable[str]) -> Mapping[str, Tensor]:
    return Renamed(tensors, {name: name for name in names})

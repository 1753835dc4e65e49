"""Reads and writes safetensors files one tensor at a time."""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from accel_asr.errors import UserError
from accel_asr.models.weights.lazy import LazyTensor, LazyTensors

# The format's name for each type, in the order in which safetensors lays tensors out. Wider types come first, so that
# every tensor is aligned.
_TYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_WORD_BYTES = 8  # the size of the number that gives the header's length, and the alignment of the header's end


def open_tensors(files: Iterable[Path]) -> LazyTensors:
    """Returns the tensors of all the files, unread.

    The files stay open, so they can still be read after a live run has pruned their checkpoint.
    """
    entries = {}
    for path in files:
        try:
            # A memory map, which is the default, would keep each tensor that has been read in this process's memory.
            file = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is not a valid safetensors file ({error}).") from None
        for name in file.keys():  # noqa: SIM118 - the file cannot be iterated
            header = file.get_slice(name)
            if header.get_dtype() not in _TYPES:
                raise UserError(f"{path} holds {name} as {header.get_dtype()}, which is a type that cannot be trained.")
            read = functools.partial(file.get_tensor, name)
            entries[name] = LazyTensor(tuple(header.get_shape()), _TYPES[header.get_dtype()], read)
    return LazyTensors(entries)


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Writes the file that safetensors' `save_file` would, which needs all the tensors in memory at once."""
    type_order = list(_TYPE_NAMES)
    names = sorted(tensors, key=lambda name: (type_order.index(tensors[name].dtype), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % _WORD_BYTES)

    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_WORD_BYTES, "little") + encoded)
        for name in names:
            values = tensors[name].read()
            assert (values.shape, values.dtype) == (tensors[name].shape, tensors[name].dtype), name
            file.write(tensor_bytes(values))


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """Returns the tensor's values as bytes, in row-major order."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data  # a single value may have any stride

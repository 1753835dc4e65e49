"""Safetensors files are read and written a tensor at a time, and are those of the safetensors library."""

import weakref

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from accel_asr.checkpoint.shards import write_shards
from accel_asr.models.weights.lazy import LazyTensor, LazyTensors
from accel_asr.models.weights.streaming import open_tensors, write_tensors
from accel_asr.models.weights.tensors import fill, is_placeholder, make_placeholder

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.float8_e4m3fn]
TYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
LAYOUTS = st.tuples(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(TYPES))


@given(st.dictionaries(st.text('ab.é"\\', min_size=1, max_size=4), LAYOUTS, min_size=1, max_size=6))
def test_the_file_is_the_one_that_safetensors_writes_and_reads_back(tmp_path, layouts):
    torch.manual_seed(0)
    # Reversing the axes makes most of them non-contiguous.
    tensors = {
        name: (3 * torch.rand(shape)).to(dtype).permute(list(reversed(range(len(shape)))))
        for name, (shape, dtype) in layouts.items()
    }
    write_tensors(tmp_path / "ours", LazyTensors.of(tensors).entries)
    save_file({name: one.contiguous() for name, one in tensors.items()}, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()

    opened = open_tensors([tmp_path / "theirs"])
    (tmp_path / "theirs").unlink()  # as when a live run prunes the checkpoint
    for name, tensor in tensors.items():
        assert (opened.entries[name].shape, opened.entries[name].dtype) == (tensor.shape, tensor.dtype)
        assert opened[name].tolist() == tensor.tolist()


def test_a_shard_of_lazy_tensors_is_never_in_memory_whole(tmp_path):
    alive = weakref.WeakSet()
    counts = []

    def read():
        tensor = torch.ones(4)
        alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        return tensor

    write_shards(tmp_path, "model", ((str(n), LazyTensor((4,), torch.float32, read)) for n in range(9)), 10**9)
    assert len(counts) == 9 and max(counts) <= 2


def test_all_weights_are_allocated_before_any_is_read():
    """A read's buffer between two weights would leave a hole in the heap."""
    weights = [torch.nn.Parameter(make_placeholder((4, 3), torch.float32)) for _ in range(3)]

    def read():
        assert not any(map(is_placeholder, weights))
        return torch.ones(4, 3)

    fill(dict.fromkeys(weights, LazyTensor((4, 3), torch.float32, read)))
    assert all(weight.sum() == 12 for weight in weights)

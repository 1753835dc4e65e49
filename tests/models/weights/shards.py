"""Writes weights as several files with an index, as transformers saves a large model."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.models.support import untrained

INDEX = "model.safetensors.index.json"
SHARDS = ("first[1].safetensors", "more/second.safetensors")


def write_shards(folder, weights, names=SHARDS, index=INDEX, save=save_file):
    """Writes the shards and their index, and a stale shard of an earlier save with the usual name and other values."""
    weight_map = {tensor: names[number % len(names)] for number, tensor in enumerate(weights)}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save({tensor: value for tensor, value in weights.items() if weight_map[tensor] == name}, folder / name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    save_file({tensor: value + 1 for tensor, value in weights.items()}, folder / "model-00001-of-00001.safetensors")


def write_sharded_whisper(folder, tiny):
    """Copies the tiny Whisper to `folder`, with its weights in two shards, and returns the folder."""
    shutil.copytree(tiny["whisper"], folder)
    write_shards(folder, load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    return folder


def assert_starts_as_the_tiny_whisper(tmp_path, tiny, settings):
    _, expected = untrained(tiny.job(tmp_path, "whisper"))
    _, actual = untrained(tiny.job(tmp_path, "whisper", settings))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)

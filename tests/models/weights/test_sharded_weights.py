"""Weights in several files are read by their index, and a damaged set of them is refused."""

import json
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.errors import UserError
from accel_asr.models.weights.files import shard_names
from tests.models.weights.shards import (
    INDEX,
    SHARDS,
    assert_starts_as_the_tiny_whisper,
    write_sharded_whisper,
    write_shards,
)
from tests.support import command, refused, sets, tensors


@pytest.fixture
def sharded(tmp_path, tiny):
    return write_sharded_whisper(tmp_path / "sharded", tiny)


def test_a_pretrained_folder_is_read_by_its_index(tmp_path, tiny, sharded):
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, {"model.pretrained": sharded})


def test_an_index_whose_shards_are_all_gone_yields_to_the_single_file(tmp_path, tiny, sharded):
    for name in SHARDS:
        (sharded / name).unlink()
    shutil.copy(tiny["whisper"] / "model.safetensors", sharded)
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, {"model.pretrained": sharded})


@pytest.mark.parametrize("source", ["weights", f"weights/{INDEX}"])
def test_init_from_is_read_by_its_index(finished, tmp_path, source):
    write_shards(tmp_path / "weights", tensors(finished))
    settings = {"output_dir": "new", "model.init_from": source, "optim.lr": 0.0, "train.steps": 1}
    command("train", "job.toml", *sets({**settings, "train.valid_at_start": False}))
    loaded = tensors(tmp_path / "new")
    assert all(torch.equal(loaded[name], value) for name, value in tensors(finished).items() if value.ndim > 1)


def point_outside(folder, spell):
    outside = (folder / SHARDS[0]).rename(folder.parent / "outside.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARDS[0], spell(outside)))


def mix_two_saves(folder):
    shutil.copy(folder / "model-00001-of-00001.safetensors", folder / SHARDS[1])


DAMAGE = {
    "missing: more/second": lambda folder: (folder / SHARDS[1]).unlink(),
    '"../outside.safetensors", which is outside': lambda folder: point_outside(folder, lambda path: f"../{path.name}"),
    "is outside its folder": lambda folder: point_outside(folder, str),
    "is damaged": lambda folder: (folder / INDEX).write_text('{"weight_map": {'),
    "is not a valid safetensors file": lambda folder: os.truncate(folder / SHARDS[0], 5000),
    "of different saves": mix_two_saves,
    "two sets of weights": lambda folder: shutil.copy(folder / SHARDS[0], folder / "model.safetensors"),
    f"no {INDEX}": lambda folder: (folder / INDEX).unlink(),
}


@pytest.mark.parametrize("key", ["model.pretrained", "model.init_from"])
@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_shards_are_refused_with_the_cause(tmp_path, tiny, sharded, key, message):
    DAMAGE[message](sharded)
    assert message in refused("train", tiny.job(tmp_path, "whisper", {key: sharded}))


_JSON = st.recursive(
    st.none() | st.integers() | st.text("./ab", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["weight_map", "a"]), inner),
)


@given(weight_map=_JSON | st.dictionaries(st.text("ab", max_size=2), st.text("./a", max_size=6)))
def test_any_index_is_refused_or_stays_in_its_folder(tmp_path, weight_map):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    try:
        names = shard_names(tmp_path / INDEX)
    except UserError:
        return
    assert names and all((tmp_path / name).resolve().is_relative_to(tmp_path) for name in names)


@pytest.mark.funasr
def test_the_language_model_of_a_funasr_model_is_read_by_its_index(tmp_path):
    from accel_asr.models.funasr.origin import Origin
    from accel_asr.models.funasr.weights import read_weights

    weights = {"a": torch.ones(2), "b": torch.zeros(2)}
    write_shards(tmp_path / "lm", weights)
    (tmp_path / "config.yaml").write_text("model: FunASRNano\nllm_conf:\n  init_param_path: lm\n")
    torch.testing.assert_close(read_weights(Origin.open(tmp_path)), {"llm.a": weights["a"], "llm.b": weights["b"]})

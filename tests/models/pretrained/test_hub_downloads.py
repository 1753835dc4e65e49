"""Downloads from Hugging Face's hub, which a server on loopback plays."""

import shutil

import pytest
import torch

from tests.hubs import hub_on_loopback
from tests.models.weights.shards import SHARDS, assert_starts_as_the_tiny_whisper, write_sharded_whisper, write_shards
from tests.support import command, refused, tensors


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_on_loopback(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def sharded(tmp_path, tiny):
    return write_sharded_whisper(tmp_path / "sharded", tiny)


@pytest.mark.parametrize(("name", "fault"), [(SHARDS[1], "cut"), (SHARDS[1], "refused"), ("tokenizer.json", "cut")])
def test_a_download_that_breaks_off_gives_a_message_and_continues(tmp_path, tiny, sharded, hub, name, fault):
    hub.publish(sharded)
    hub.faults[name] = fault
    settings = {"model.pretrained": "acme/whisper"}
    job = tiny.job(tmp_path, "whisper", settings)
    assert "acme/whisper" in (said := command("train", job, expect=1).err) and "Run the command again" in said

    hub.is_down = True
    assert "could not be had from the hub" in refused("train", job), "half a snapshot must not pass for a whole one"

    hub.is_down, hub.faults = False, {}
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, settings)
    assert sorted(hub.sent) == sorted(set(hub.files) - {"model-00001-of-00001.safetensors"})

    hub.is_down = True
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, settings)


def test_a_hubs_pickled_shards_are_found_by_their_index_and_only_if_allowed(tmp_path, tiny, hub):
    folder = shutil.copytree(tiny["whisper"], tmp_path / "pickled")
    write_shards(folder, tensors(folder), ("a.bin", "b.bin"), "pytorch_model.bin.index.json", torch.save)
    (folder / "model.safetensors").unlink()
    hub.publish(folder)
    settings = {"model.pretrained": "acme/whisper"}
    assert "allow_pickle" in refused("train", tiny.job(tmp_path, "whisper", settings)) and "a.bin" not in hub.sent
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, {**settings, "model.allow_pickle": True})

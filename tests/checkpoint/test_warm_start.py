import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from scripts import tones
from tests.support import checkpoints, command, refused, tensors, write_job

TOKEN_PARTS = ["ctc", "decoder.embedding", "decoder.output"]


def warm_job(folder, settings):
    """Returns a job with a learning rate of zero, so that its run ends with the weights that it began with."""
    return write_job(
        folder,
        {"output_dir": "warm", "model.init_from": "run", "optim.lr": 0.0, "train.epochs": 1, **settings},
        "warm.toml",
    )


def asset(run, name):
    return (checkpoints(run)[-1] / name).read_bytes()


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        ("run", "checkpoints/step-00000024"),
        ("run/checkpoints/step-00000008", "checkpoints/step-00000008"),
        ("run/average/model.safetensors", "average"),
    ],
)
def test_weights_vocabulary_and_statistics_come_from_the_source(finished, tmp_path, source, folder):
    tones.write_corpus(tmp_path / "new.jsonl", ["ab", "ba", "abz"])
    printed = command("train", warm_job(tmp_path, {"model.init_from": source, "data.train": "new.jsonl"})).out
    torch.testing.assert_close(tensors(tmp_path / "warm"), tensors(finished / folder), rtol=0, atol=0)
    for name in ("vocabulary.json", "features.json"):
        assert asset(tmp_path / "warm", name) == asset(finished, name)
    assert "1 with characters outside the vocabulary" in printed and '"z"' in printed


def test_excluding_the_parts_that_depend_on_the_vocabulary_gives_a_new_one(finished, tmp_path):
    tones.write_corpus(tmp_path / "new.jsonl", ["xy", "yx", "xyz"])
    assert "init_exclude" in refused("train", warm_job(tmp_path, {"model.vocabulary": "bpe"}))
    printed = command("train", warm_job(tmp_path, {"data.train": "new.jsonl", "model.init_exclude": TOKEN_PARTS})).out
    assert b'"z"' in asset(tmp_path / "warm", "vocabulary.json")
    assert asset(tmp_path / "warm", "features.json") == asset(finished, "features.json")
    assert printed.count("not taken, by model.init_exclude: ctc, decoder.embedding, decoder.output (5 tensors)") == 1
    source = tensors(finished)
    changed = {name for name, tensor in tensors(tmp_path / "warm").items() if not torch.equal(tensor, source[name])}
    assert {name.rpartition(".")[0] for name in changed} == set(TOKEN_PARTS)


@pytest.mark.parametrize(
    ("change", "message", "gap"),
    [
        ({"model.layers": 3}, "it lacks encoder.blocks.2", "encoder.blocks.2"),
        ({"model.ctc_weight": 1.0}, "the model has no place for decoder.", "decoder"),
        ({"model.kernel": 5}, "depthwise.weight ([16, 1, 1, 3] there, [16, 1, 1, 5] here)", "*.depthwise"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_an_error_unless_intended(finished, tmp_path, change, message, gap):
    assert message in refused("train", warm_job(tmp_path, change))
    assert (
        f"model.init_exclude: {gap}" in command("train", warm_job(tmp_path, change | {"model.init_exclude": gap})).out
    )


def test_names_can_be_mapped(finished, tmp_path):
    source = tensors(finished)
    save_file(
        {f"net.{name}".replace("net.ctc", "net.head"): tensor for name, tensor in source.items()}, "other.safetensors"
    )
    settings = {"model.init_from": "other.safetensors", "model.init_rename": {"net": "", "nett": "x"}}
    assert '"nett" starts no name' in refused("train", warm_job(tmp_path, settings))
    command("train", warm_job(tmp_path, settings | {"model.init_rename": {"net.": "", "net.head": "ctc"}}))
    torch.testing.assert_close(tensors(tmp_path / "warm"), source, rtol=0, atol=0)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_only_the_weights_of_a_pickle_are_read(finished, tmp_path, is_zip):
    source = tensors(finished)
    wrapped = {"state_dict": {f"module.{name}": tensor for name, tensor in source.items()}, "epoch": 3}
    torch.save(
        wrapped | ({"acc": np.float64(0.5)} if is_zip else {}), "model.pt.ep3", _use_new_zipfile_serialization=is_zip
    )
    command("train", warm_job(tmp_path, {"model.init_from": "model.pt.ep3", "optim.lr": 0.0}))
    torch.testing.assert_close(tensors(tmp_path / "warm"), source, rtol=0, atol=0)

    job = warm_job(tmp_path, {"model.init_from": "model.pt", "output_dir": "other"})
    torch.save({**wrapped, "hook": MakesAFolder()}, "model.pt", _use_new_zipfile_serialization=is_zip)
    assert "holds code" in refused("train", job) and not (tmp_path / "made").exists()
    (tmp_path / "model.pt").write_bytes((tmp_path / "model.pt.ep3").read_bytes()[:3000])
    assert "cut short" in refused("train", job)
    torch.save([1], "model.pt")
    assert "no table of weights" in refused("train", job)
    assert "gone does not exist" in refused("train", job, "--set", "model.init_from=gone")


def test_weights_that_fit_but_mean_something_else_are_warned_of(tmp_path, finished):
    assert "something else" not in command("train", warm_job(tmp_path, {})).text
    job = warm_job(tmp_path, {"output_dir": "other", "model.heads": 4})
    assert "was trained with model.heads = 2" in command("train", job).text
    assert "Set that key" in refused("train", warm_job(tmp_path, {"output_dir": "third", "model.heads": None}))

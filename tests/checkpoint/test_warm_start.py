import pytest
import torch
from safetensors.torch import save_file

from scripts import tones
from tests.support import checkpoints, command, refused, tensors, write_job

TOKEN_PARTS = ["ctc", "decoder.embedding", "decoder.output"]


def warm_job(folder, settings):
    """Its rate is zero, so it ends with the weights that it began with."""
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
        ("run", "average"),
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
    source = tensors(finished / "average")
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


def test_a_pickle_is_never_opened(finished, tmp_path):
    torch.save(tensors(finished), "model.pt")
    assert "Pickles are never read" in refused("train", warm_job(tmp_path, {"model.init_from": "model.pt"}))
    assert "gone does not exist" in refused("train", warm_job(tmp_path, {"model.init_from": "gone"}))

"""A fine-tune's result is a blend of its average and the model that it began with."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from accel_asr.inference.evaluator import Evaluator
from accel_asr.reporting.comparison import ScoredSet, describe_dropped_style
from accel_asr.scoring import style_shares
from accel_asr.training.finish.blend_choice import BlendChooser
from scripts import tones
from scripts.crash_test import comparable_metrics
from tests.checkpoint.test_result import change_state
from tests.support import checkpoints, command, events, refused, sets, snapshot, state, tensors, write_job

pytestmark = pytest.mark.usefixtures("short_hypotheses")

TUNE = {"checkpoint.metric": "loss", "train.valid_every": 2, "optim.lr": 3e-3, "decode.method": "greedy"}


def evaluated(model, manifest="valid.jsonl"):
    return json.loads(command("evaluate", model, manifest, "--json").out)


def blend_of(weight, run="run"):
    command("average-best", run, "--base-weight", weight, "-o", f"blend-{weight}")
    return tensors(Path(f"blend-{weight}"))


def untrained(job):
    """The weights that the job begins with."""
    command("train", job, *sets({"output_dir": "still", "optim.lr": 0.0, "train.valid_at_start": False}), stop_at=1)
    return tensors(Path("still"))


def choosing(weight):
    """Makes `auto` try all its usual blends and one more, and take that one."""
    search = BlendChooser.search
    return mock.patch.object(BlendChooser, "search", lambda self, validate: search(self, validate) and validate(weight))


def test_the_weight_runs_from_the_average_to_the_pretrained_model(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper", {**TUNE, "checkpoint.base_weight": 0})
    command("train", job)
    base = untrained(job)
    saved = [tensors(path) for path in checkpoints(tmp_path / "run")]
    for weight in (0, 0.3):
        expected = {name: (1 - weight) * (saved[0][name] + saved[1][name]) / 2 + weight * base[name] for name in base}
        torch.testing.assert_close(blend_of(weight), expected)
    torch.testing.assert_close(blend_of(1), base, rtol=0, atol=0)
    assert state(Path("blend-0.3"))["scores"]["loss"] == evaluated("blend-0.3")["loss"]

    assert f"result is {tmp_path}/run/average" in command("average-best", "run", "--base-weight", 0.6).out
    assert "blended with 0.6 of the base" in command("status", "run").out
    assert f"result is {tmp_path}/run/checkpoints" in command("average-best", "run", "--base-weight", 1).out


def test_a_blend_displaces_neither_a_better_checkpoint_that_it_lacks_nor_the_result_when_it_fails(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "ctc", {**TUNE, "train.valid_at_start": False, "checkpoint.base_weight": 0.2}))
    before = snapshot(tmp_path / "run")
    Path("valid.jsonl").rename("away.jsonl")
    assert "valid.jsonl" in refused("average-best", "run", "--base-weight", 0.5)
    assert snapshot(tmp_path / "run") == before
    Path("away.jsonl").rename("valid.jsonl")

    the_base = command("average-best", "run", "--base-weight", 1)
    assert "step-00000004" in the_base.out.splitlines()[-1] and "It was the run's result" in the_base.err
    change_state(checkpoints(tmp_path / "run")[0], scores={"loss": 0.0})
    assert "step-00000002" in command("average-best", "run", "--last", "-n", 1, "--base-weight", 0.2).out


def test_adapters_are_scaled_and_the_exports_get_the_blend(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "whisper-lora", {**TUNE, "checkpoint.base_weight": 0.25}))
    plain = blend_of(0)
    expected = {name: tensor * (0.75 if "lora_B" in name else 1) for name, tensor in plain.items()}
    torch.testing.assert_close(tensors(tmp_path / "run/average"), expected)
    command("export", "run", "-o", "model")
    assert "weight in the blend is 0.25" in Path("model/README.md").read_text()
    assert evaluated("model")["loss"] == pytest.approx(evaluated("run/average")["loss"], rel=1e-4)
    assert evaluated("model")["loss"] != pytest.approx(evaluated("blend-0")["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("case", "settings", "head", "new_rows"),
    [
        ("ctc", {}, "ctc.weight", slice(-1, None)),
        ("ctc", {"model.vocabulary": "new"}, "ctc.weight", slice(None)),
        ("tdt", {"model.vocabulary": "new"}, "joint.head.weight", slice(None)),
        ("rnnt", {}, "joint.head.weight", slice(-2, -1)),  # the blank stays last
    ],
)
def test_new_heads_and_tokens_are_left_alone(tmp_path, tiny, case, settings, head, new_rows):
    tones.write_corpus(tmp_path / "train.jsonl", [*tones.texts(20), "é", "aéb"])
    job = tiny.job(tmp_path, case, {**TUNE, **settings, "checkpoint.base_weight": 0, "train.valid_at_start": False})
    command("train", job)
    base = untrained(job)
    tuned = blend_of(0)
    blended = blend_of(1)
    assert not torch.equal(base[head][new_rows], tuned[head][new_rows])
    base[head][new_rows] = tuned[head][new_rows]
    assert torch.equal(blended[head], base[head])
    name = next(name for name in base if name.startswith("encoder") and name.endswith("q_proj.weight"))
    assert torch.equal(blended[name], base[name]) and not torch.equal(tuned[name], base[name])


def test_auto_is_the_default_and_its_blend_is_tested_reported_and_kept_by_a_resume(tmp_path, tiny):
    tones.write_corpus(tmp_path / "other.jsonl", tones.texts(3, 5))
    tones.write_corpus(tmp_path / "test.jsonl", tones.texts(3, 6))
    valid = {"own": "valid.jsonl", "other": "other.jsonl"}
    job = tiny.job(tmp_path, "ctc", {**TUNE, "data.valid": valid, "data.test": "test.jsonl"})
    run = tmp_path / "run"
    with choosing(0.5):
        said = command("train", job).out
    # The loss is still falling, so the last checkpoint beats the average.
    assert (state(run / "average")["averaged"], state(run / "average")["blend"]["considered"]) == ([4], [2, 4])
    (test,) = events(run, "test")
    assert (test["base_weight"], test["loss"]) == (0.5, evaluated(run, "test.jsonl")["loss"])
    first = events(run, "valid")[1]["loss"]
    blended = evaluated(run, "other.jsonl")["loss"]
    assert f"set other went from loss {first:.4f} at the start to loss {blended:.4f}" in said
    assert "The base's weight in the blend is 0.5, chosen on the validation data" in said and "--base-weight 0`" in said
    command("export", run, "-o", "model")
    card = Path("model/README.md").read_text()
    assert "blend is 0.5" in card and card.count("| before training |") == card.count("| these |") == 3

    lines = comparable_metrics(run)
    with mock.patch.object(BlendChooser, "search", side_effect=AssertionError):
        command("resume", "--ckpt", run, "--set", "train.log_every=2")
        assert "blend is 0.5" in command("average-best", run).out
    assert comparable_metrics(run) == lines and not list(run.glob("average-step-*"))

    command("average-best", run, "--base-weight", "AUTO", "-n", 2)
    blend = state(run / "average")["blend"]
    assert state(run / "average")["averaged"] == [2, 4]
    totals = {trial["base_weight"]: 0 for trial in blend["trials"]}
    for trial in blend["trials"]:
        totals[trial["base_weight"]] += trial["loss"]
    assert blend["weight"] == min(totals, key=totals.get) and len(totals) > 4
    command("average-best", run, "--base-weight", 0.1)
    assert "with a base weight of 0.5)" in command("status", run).out


def test_a_run_that_dies_in_the_search_ends_like_an_unbroken_one(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper", {**TUNE, "train.valid_at_start": False})
    with choosing(0.3):
        said = command("train", job, "--set", "output_dir=unbroken").out
        with mock.patch.object(Evaluator, "run_sets", _failing_on_call(5, Evaluator.run_sets)), pytest.raises(KeyError):
            command("train", job)
        command("train", job)
    assert comparable_metrics(tmp_path / "run") == comparable_metrics(tmp_path / "unbroken")
    torch.testing.assert_close(tensors(Path("run/average")), tensors(Path("unbroken/average")), rtol=0, atol=0)
    assert "Validation went from loss" in said  # the search scored the base


def _failing_on_call(number, function):
    calls = iter(range(1, 99))

    def failing(*arguments):
        if next(calls) == number:
            raise KeyError
        return function(*arguments)

    return failing


def warm_job(finished, base_weight):
    shutil.copytree(checkpoints(finished)[-1], "source")
    settings = {"model.init_from": "source", "output_dir": "next", "train.epochs": 1, "data.valid": None}
    return write_job(finished.parent, {**settings, "checkpoint.base_weight": base_weight})


def test_a_warm_start_and_its_branch_are_blended_with_a_source_that_is_gone(finished):
    command("train", warm_job(finished, 1), stop_at=3)
    shutil.rmtree("source")
    command("resume", "--ckpt", checkpoints(Path("next"))[0], "--set", "output_dir=branch")
    assert "blend is 1" in command("resume", "--ckpt", "next").out
    for run in ("next", "branch"):
        torch.testing.assert_close(tensors(Path(run, "average")), tensors(finished), rtol=0, atol=0)
    assert "the run has none" in refused("average-best", "next", "--last", "--base-weight", "auto")
    shutil.rmtree("next/first-weights")
    assert "nothing is blended" in command("average-best", "next", "--last", "-n", 1, "-o", "out").err
    torch.testing.assert_close(tensors(Path("out")), tensors(Path("next")))


def test_a_run_without_a_copy_blends_with_its_source_unless_that_has_changed_or_is_gone(finished):
    command("train", warm_job(finished, 0))
    assert not Path("next/first-weights").exists()
    blend = ("average-best", "next", "--last", "--base-weight", 1, "-o")
    command(*blend, "whole")
    torch.testing.assert_close(tensors(Path("whole")), tensors(finished), rtol=0, atol=0)
    shutil.rmtree("source")
    assert "does not exist" in refused(*blend, "out")
    shutil.copytree(checkpoints(finished)[0], "source")
    assert "has changed since" in refused(*blend, "out") and not Path("out").exists()


def test_a_run_from_scratch_has_nothing_to_blend(finished, tmp_path):
    assert state(finished / "average")["blend"] is None
    assert "nothing to blend with" in refused("average-best", finished, "--base-weight", 0.5)
    for weight in ("1.5", "-0.1", "nan", "half"):
        assert "from 0 to 1" in refused("average-best", finished, "--base-weight", weight)
    job = write_job(tmp_path, {"checkpoint.base_weight": 0.5, "output_dir": "other"})
    assert "checkpoint.base_weight has no effect" in command("train", job, stop_at=1).err


@pytest.mark.parametrize(
    ("tuned", "dropped"),
    [
        (["it's here", "no"], "capitals and punctuation"),
        (["IT'S HERE.", "NO."], "capitals,"),
        (["It's here", "No"], "wrote punctuation"),
        (["It's here.", "no", ""], None),
    ],
)
def test_dropped_capitals_and_punctuation_are_named(tuned, dropped):
    scored = ScoredSet(style_shares(["It's here.", "No!"]), style_shares(tuned))
    sentences = describe_dropped_style([scored])
    assert dropped in sentences[0] if dropped else not sentences

"""Scores from before a change of scoring are not ranked with later ones."""

import hashlib
import json
from pathlib import Path

import pytest

from accel_asr.scoring import differs_from_version_1
from tests.support import checkpoints, command, edit_rows, events, refused, saved_steps, sets, state, write_job

PRUNING = {"checkpoint.keep_best": 1, "checkpoint.keep_last": 1, "checkpoint.average_best": 1}
RESTARTED = "the ranking and the patience start afresh"


def make_older(run, wers):
    """Leaves the states as release 0.1.0 wrote them, with those WERs by step. Step 0 is the base."""

    def rescored(scores, step):
        return scores and scores | {"wer": wers.get(step, scores["wer"])}

    for checkpoint in [*checkpoints(run), *run.glob("average")]:
        fields = state(checkpoint)
        for name in ("checksum", "scoring", "oldest_comparable_scoring", "best_checkpoint"):
            del fields[name]
        fields["scores"] = rescored(fields["scores"], fields["step"])
        fields["first_scores"] = rescored(fields["first_scores"], 0)
        for validation in fields["history"]:
            validation["scores"] = rescored(validation["scores"], validation["step"])
        fields["checksum"] = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
        (checkpoint / "state.json").write_text(json.dumps(fields))


def older_run(folder, reference=None, settings=None, wers=None):
    """Stopped in the last of three epochs. Its first validation has a WER that no later one will match."""
    job = write_job(folder, settings)
    if reference is not None:
        edit_rows(folder / "valid.jsonl", lambda rows: [row | {"target": reference} for row in rows])
    command("train", job, stop_at=17)
    make_older(folder / "run", wers or {8: 1.0, 16: 2.0})
    return folder / "run"


def status(run):
    return json.loads(command("status", run, "--json").out)


@pytest.mark.parametrize(
    ("text", "language", "normalizer", "differs"),
    [
        ("I see, Café! мир 你好。", None, "basic", False),
        ("don’t don't", None, "basic", False),
        ("don’t", None, "english", True),
        ("用iPhone，也行 [noise] 好", None, "basic", False),
        ("iPhone，iPad", None, "basic", True),
        ("你好[noise]世界", None, "none", True),
        ("ո՛չ", None, "basic", True),
        ("ışık iyi", "tr", "basic", False),
        ("IŞIK", "tr", "basic", True),
        ("Işık", None, "basic", True),
        ("İyi", None, "basic", True),
        ("straße", None, "basic", True),
        ("ΟΔΟ", None, "basic", True),
        ("it`s", None, "basic", True),
        ("so\u00adft", None, "english", True),
        ("他说’好", None, "basic", True),
        ("İ so\u00adft\u02bc", "tr", "none", False),
    ],
)
def test_which_text_the_older_normaliser_read_differently(text, language, normalizer, differs):
    assert differs_from_version_1(text, [language], normalizer) == differs


def test_a_run_on_plain_text_keeps_its_ranking(tmp_path):
    run = older_run(tmp_path)
    assert "earlier release" not in command("resume", "--ckpt", run, *sets(PRUNING)).err
    assert [validation["step"] for validation in state(run)["history"]] == [8, 16, 24]
    assert (state(run)["scoring"], saved_steps(run), state(run / "average")["averaged"]) == (2, [8, 24], [8])


def test_a_run_whose_text_is_normalised_differently_is_ranked_afresh_once(tmp_path):
    run = older_run(tmp_path, "IŞIK İYİ", {**PRUNING, "train.patience": 2})
    before = saved_steps(run)
    resumed = command("resume", "--ckpt", run, "--set", "train.epochs=4", stop_at=25)
    assert "the normaliser treats" in resumed.err and RESTARTED in resumed.err
    assert RESTARTED not in command("resume", "--ckpt", run).err
    assert [validation["step"] for validation in state(run)["history"]] == [24, 32]
    assert set(before) < set(saved_steps(run))
    assert min(status(run)["best"]["step"], *state(run / "average")["averaged"]) > 17


def test_a_ranking_by_loss_goes_on_without_the_older_error_rates(tmp_path):
    run = older_run(tmp_path, "it\u02bcs", {"checkpoint.metric": "loss"})
    assert "The ranking by loss goes on" in command("resume", "--ckpt", run).err
    assert state(run / "average")["averaged"] == [8, 16, 24]
    command("average-best", run, "--metric", "wer", "-o", "by-wer")
    assert state(Path("by-wer"))["averaged"] == [24]
    by_wer = command("resume", "--ckpt", run, "--set", "checkpoint.metric=wer", "--set", "train.steps=25")
    assert RESTARTED in by_wer.err


def test_a_false_wer_ranks_nothing_with_or_without_a_resume(tmp_path):
    run = older_run(tmp_path, "...", {"train.patience": 1, "checkpoint.keep_last": 3}, {8: 0.0, 16: 0.0})
    assert (status(run)["best"], status(run)["result"]["path"]) == (None, str(checkpoints(run)[-1]))
    assert "no word" in refused("average-best", run)
    assert "give no error rate" in command("resume", "--ckpt", run).err
    assert saved_steps(run) == [8, 16, 17, 24]
    assert status(run)["result"]["path"] == str(checkpoints(run)[-1])


@pytest.mark.parametrize("older_wer", [1.0, 900.0])
def test_an_average_is_compared_with_new_scores_of_the_best_checkpoint_and_the_base(tmp_path, older_wer):
    job, run = write_job(tmp_path, {"train.valid_at_start": True, "checkpoint.average_best": 0}), tmp_path / "run"
    command("train", job)
    base, *_, last = events(run, "valid")
    make_older(run, {0: 950.0, 8: older_wer + 2, 16: older_wer + 1, 24: older_wer})
    assert "validated again" in command("average-best", run).err
    average = state(run / "average")
    assert (average["scoring"], average["first_scores"]["wer"]) == (2, base["wer"])
    assert average["best_checkpoint"]["scores"]["wer"] == last["wer"]
    is_better = (average["scores"]["wer"], average["scores"]["loss"]) <= (last["wer"], last["loss"])
    assert status(run)["result"]["path"] == str(run / "average" if is_better else checkpoints(run)[-1])


def test_a_finished_run_keeps_its_older_ranking_until_it_is_lengthened(tmp_path):
    job, run = write_job(tmp_path), tmp_path / "run"
    edit_rows(tmp_path / "valid.jsonl", lambda rows: [row | {"target": "Straße"} for row in rows])
    command("train", job)
    make_older(run, {8: 1.0})
    assert RESTARTED not in command("resume", "--ckpt", run, "--set", "data.test=valid.jsonl").err
    assert status(run)["best"]["step"] == state(run / "average")["best_checkpoint"]["step"] == 8
    assert RESTARTED in command("resume", "--ckpt", run, "--set", "train.steps=25").err
    assert status(run)["best"]["step"] == 25


def test_a_whisper_run_is_ranked_afresh_and_its_base_is_scored_again(tmp_path, tiny):
    settings = {"train.epochs": None, "train.steps": 2, "train.valid_every": 1}
    job, run = tiny.job(tmp_path, "whisper", settings), tmp_path / "run"
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[:1])
    command("train", job, stop_at=1)
    make_older(run, {0: 5000.0})
    assert "repetition loops" in command("resume", "--ckpt", run).err
    assert state(run)["first_scores"]["wer"] == events(run, "valid")[0]["wer"] != 5000
    assert state(run)["ranked_after"] == 1

import contextlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch

from accel_asr.checkpoint import branching
from accel_asr.data.audio import audio_io
from accel_asr.inference.evaluator import Evaluator
from accel_asr.training.loop import Loop
from scripts import tones
from tests.support import (
    TOY_CODE,
    assert_identical,
    checkpoints,
    command,
    edit_rows,
    events,
    losses,
    refused,
    saved_steps,
    sets,
    snapshot,
    state,
    status,
    tensors,
    toy_job,
    write_job,
)


@pytest.mark.parametrize("make_job", [write_job, toy_job])
def test_stops_inside_an_epoch_and_at_its_end_change_no_bit(tmp_path, make_job):
    job = make_job(tmp_path, {"train.log_every": 5, "train.epochs": 4})
    command("train", job, "--set", "output_dir=unbroken")
    command("train", job, stop_at=10)
    allowed = TOY_CODE if make_job is toy_job else ()
    command("resume", "--ckpt", "run", *allowed, stop_at=13)
    command("resume", "--ckpt", "run/checkpoints/step-00000013", *allowed, "--set", "data.workers=1", stop_at=16)
    assert status(tmp_path / "run") == "stopped"
    command("train", job)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert [line["utterances"] for line in events(tmp_path / "run", "epoch")] == [22] * 4
    assert [line["step"] for line in events(tmp_path / "run", "start")] == [0, 10, 13, 16]


def test_a_late_resume_opens_none_of_the_skipped_audio(tmp_path):
    tones.write_corpus(tmp_path / "train.jsonl", tones.texts(90))
    command("train", toy_job(tmp_path, {"data.valid": None, "train.epochs": 1}), stop_at=28)
    with mock.patch.object(audio_io, "_OpenRecording", wraps=audio_io._OpenRecording) as opened:
        command("resume", "--ckpt", "run", *TOY_CODE)
    assert opened.call_count == 3 * (2 + 1)  # the loader reads one micro-batch ahead


def test_fp16_resumes_with_its_loss_scale(tmp_path):
    job = toy_job(tmp_path, {"train.precision": "fp16", "data.batch_size": 1, "train.epochs": 1})
    command("train", job, "--set", "output_dir=unbroken")
    command("train", job, stop_at=12)
    scale, _ = state(tmp_path / "run")["loss_scale"]
    assert scale < 65536 and any(line["skipped_steps"] for line in events(tmp_path / "run", "train"))
    command("train", job)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


@contextlib.contextmanager
def killed_in(owner, method):
    """As by SIGKILL: the run's record is left as it was."""
    with (
        mock.patch.object(owner, method, side_effect=KeyError),
        mock.patch("accel_asr.run_dir.status.set_status"),
        pytest.raises(KeyError),
    ):
        yield


def test_a_branch_that_is_killed_while_it_copies_is_made_again(finished, tmp_path):
    arguments = ["resume", "--ckpt", checkpoints(finished)[0], "--set", "output_dir=branch"]
    with killed_in(branching, "_link_folder"):
        command(*arguments)
    command(*arguments)
    assert_identical(tmp_path / "branch", finished)


def test_a_restart_that_is_killed_before_its_first_save_still_happens(finished):
    with killed_in(Loop, "save"):
        command("resume", "--ckpt", "run", "--exclude", "ctc", "--set", "train.epochs=4")
    assert "restarted, by --exclude: ctc" in command("train", "job.toml").out
    assert tensors(finished, "optimizer")["ctc.weight.step"] == 8


def test_a_run_whose_checkpoints_are_gone_does_not_silently_start_again(tmp_path):
    command("train", write_job(tmp_path), stop_at=10)
    shutil.move("run/checkpoints", "away")
    assert "had reached step 10, but its checkpoints are gone" in refused("train", "job.toml")
    shutil.rmtree("away/step-00000010")
    shutil.move("away", "run/checkpoints")
    assert "step 10 is gone. The run goes on from 8" in command("train", "job.toml").err


def test_a_projects_own_checkpoints_folder_is_no_run(finished, tmp_path):
    shutil.copytree(checkpoints(finished)[0], "checkpoints/step-00000008")
    before = snapshot(tmp_path)
    assert "--set output_dir=NEW" in refused("resume", "--ckpt", "checkpoints/step-00000008")
    assert "neither a checkpoint nor a run" in refused("resume", "--ckpt", ".")
    assert snapshot(tmp_path) == before


def test_a_copied_project_reads_its_own_data(tmp_path):
    command("train", write_job(tmp_path / "a"), stop_at=3)
    shutil.copytree("a", "b")
    edit_rows(tmp_path / "b/train.jsonl", lambda rows: rows[:6])
    assert "b/train.jsonl) changed" in refused("train", "b/job.toml")


def test_sets_with_the_same_file_names_keep_their_own_lengths(tmp_path):
    for name, text in (("x", "a"), ("y", "abcde")):
        tones.write_corpus(tmp_path / name / "dev.jsonl", [text])
    job = write_job(tmp_path, {"data.valid": {"x": "x/dev.jsonl", "y": "y/dev.jsonl"}})
    command("train", job, stop_at=3)
    assert command("train", job).err == ""


def test_a_set_that_changes_nothing_keeps_the_ranking(finished, tmp_path):
    command("train", "job.toml", "--set", "output_dir=other", stop_at=20)
    command("resume", "--ckpt", "other", "--set", "decode.normalize=basic")
    assert state(tmp_path / "other/average")["averaged"] == [8, 16, 24]


def test_a_job_edited_to_match_a_resume_continues_the_run(tmp_path):
    command("train", write_job(tmp_path, {"optim.warmup_steps": "auto"}), stop_at=3)
    command("resume", "--ckpt", "run", "--set", "train.epochs=1", stop_at=5)
    command("train", write_job(tmp_path, {"optim.warmup_steps": "auto", "train.epochs": 1}))
    assert saved_steps(tmp_path / "run")[-1] == 8


def test_a_new_way_to_decode_reaches_the_result(finished):
    command("average-best", "run", "-n", 1)
    command("resume", "--ckpt", "run", "--set", "decode.method=greedy")
    scores = json.loads(command("evaluate", "run", "valid.jsonl", "--json").out)
    assert scores["decoder"] == "greedy" and [line["cer"] for line in events(finished, "test")] == [scores["cer"]]
    assert len(state(finished / "average-step-00000024")["averaged"]) == 1


def test_a_run_killed_before_its_first_checkpoint_starts_again(finished, tmp_path):
    with killed_in(Loop, "validate_and_save"):
        command("train", "job.toml", "--set", "output_dir=early")
    with (tmp_path / "early/metrics.jsonl").open("a") as file:
        file.write('{"event": "tra')
    command("resume", "--ckpt", "early")
    assert_identical(tmp_path / "early", finished)


def test_a_run_is_finished_only_after_its_test(finished, tmp_path):
    run = Evaluator.run

    def failing(evaluator, *arguments):
        if evaluator.decode.method == "rescore":
            raise OSError("cut off")
        return run(evaluator, *arguments)

    with mock.patch.object(Evaluator, "run", failing):
        command("train", "job.toml", "--set", "output_dir=late", expect=1)
    assert "Finished at step 24" in command("train", "job.toml", "--set", "output_dir=late").out
    assert_identical(tmp_path / "late", finished)


def test_a_finished_run_says_so_and_stays_as_it_is(finished):
    before = snapshot(finished)
    assert "is finished, at step 24" in command("train", "job.toml").out
    assert "is finished, at step 24" in command("resume", "--ckpt", "run").out
    assert snapshot(finished) == before


def test_a_finished_run_whose_checkpoints_were_deleted_does_not_start_again(finished):
    shutil.rmtree(finished / "checkpoints")
    before = snapshot(finished)
    assert "is finished" in command("train", "job.toml").out
    assert "checkpoints are gone" in refused("resume", "--ckpt", "run", "--set", "train.epochs=9")
    command("transcribe", "run", "valid/0.wav")
    assert snapshot(finished) == before


def test_another_job_is_refused_by_its_keys(finished, tmp_path):
    before = snapshot(finished)
    error = refused("train", write_job(tmp_path, {"optim.lr": 0.5, "model.layers": 1}))
    for change in ("optim.lr (was 0.002, now 0.5)", "model.layers (was 2, now 1)", "data.test (was "):
        assert change in error
    assert snapshot(finished) == before


def test_a_folder_with_other_peoples_files_is_not_overwritten(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/train.log").write_text("another trainer's")
    assert "already holds train.log" in refused("train", write_job(tmp_path))
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["train.log"]
    (tmp_path / "run/train.log").rename("run/notes.txt")
    command("train", "job.toml", stop_at=1)
    (tmp_path / "run/STOP").touch()
    os.utime("run/STOP", (0, 0))  # it was meant for an earlier start
    assert "Finished" in command("train", "job.toml").out


def test_set_lengthens_a_run_and_train_keeps_that(finished):
    first_average = tensors(finished / "average")
    command("resume", "--ckpt", "run", *sets({"train.epochs": 5, "train.log_every": 4}), stop_at=27)
    command("train", "job.toml")
    assert [line["step"] for line in events(finished, "train")][24:] == [28, 32, 36, 40]
    assert [line["step"] for line in events(finished, "test")] == [24, 40]
    assert state(finished / "average")["step"] > 24
    torch.testing.assert_close(tensors(finished / "average-step-00000024"), first_average)


def test_shortening_a_run_to_where_it_is_validates_and_finishes_it(tmp_path):
    command("train", write_job(tmp_path), stop_at=11)
    command("resume", "--ckpt", "run", "--set", "train.steps=11")
    assert state(tmp_path / "run")["scores"]["wer"] == events(tmp_path / "run", "valid")[-1]["wer"]
    assert state(tmp_path / "run/average")["averaged"] == [8, 11]


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "model.width=32",
        "model.freeze=ctc",
        "model.ctc_weight=0.5",
        "optim.name=sgd",
        "checkpoint.exclude=ctc",
    ],
)
def test_a_change_that_makes_the_checkpoint_meaningless_is_refused_by_name(finished, change):
    before = snapshot(finished)
    assert f"cannot change {change.split('=')[0]} (was" in refused("resume", "--ckpt", "run", "--set", change)
    assert snapshot(finished) == before


def test_an_older_checkpoint_needs_a_branch_which_leaves_the_run_alone(finished, tmp_path):
    before, older = snapshot(finished), "run/checkpoints/step-00000016"
    assert "--set output_dir=NEW" in refused("resume", "--ckpt", older)
    command("resume", "--ckpt", older, "--set", "output_dir=branch")
    assert_identical(tmp_path / "branch", finished)
    assert state(tmp_path / "branch/average")["averaged"] == [8, 16, 24]
    assert "already holds" in refused("resume", "--ckpt", older, "--set", "output_dir=branch")
    assert snapshot(finished) == before


def test_a_checkpoint_on_its_own_resumes_into_a_new_run(finished, tmp_path):
    command("train", "job.toml", "--set", "output_dir=short", stop_at=5)
    shutil.move(checkpoints(tmp_path / "short")[0], "alone")
    shutil.rmtree("short")
    assert "--set output_dir=NEW" in refused("resume", "--ckpt", "alone")
    command("resume", "--ckpt", "alone", "--set", "output_dir=new")
    assert losses(tmp_path / "new") == losses(finished)[5:]
    assert "is an average" in refused("resume", "--ckpt", "new/average")
    assert "neither a checkpoint nor a run" in refused("resume", "--ckpt", "train")


def test_a_copied_run_resumes_where_it_lies_now(finished, tmp_path):
    command("train", "job.toml", "--set", "output_dir=first", stop_at=5)
    copy, before = shutil.copytree(tmp_path / "first", tmp_path / "deep/down/copy"), snapshot(tmp_path / "first")
    command("resume", "--ckpt", copy)
    assert_identical(copy, finished)
    assert snapshot(tmp_path / "first") == before


def test_data_that_moved_or_was_saved_again_is_no_change(finished, tmp_path):
    command("train", "job.toml", "--set", "output_dir=other", stop_at=5)
    (tmp_path / "data").mkdir()
    shutil.move("train", "data")
    (tmp_path / "data/new.jsonl").write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / "train.jsonl").read_bytes().replace(b"\n", b"\r\n")
    )
    command("resume", "--ckpt", "other", "--set", "data.train=data/new.jsonl")
    assert_identical(tmp_path / "other", finished)


def test_a_changed_manifest_is_noticed_and_the_offered_way_on_works(tmp_path):
    command("train", write_job(tmp_path), stop_at=11)
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[:15])
    error = refused("train", "job.toml")
    assert "train.jsonl) changed" in error and "--allow-data-change" in error
    assert "epoch 2 starts again" in command("resume", "--ckpt", "run", "--allow-data-change", stop_at=13).err
    command("train", "job.toml")
    assert [line["utterances"] for line in events(tmp_path / "run", "epoch")] == [22, 15, 15]


def test_a_changed_transcript_or_batch_size_is_noticed(tmp_path):
    command("train", write_job(tmp_path), stop_at=3)
    assert "data.batch_size changed" in refused("resume", "--ckpt", "run", "--set", "data.batch_size=2")
    edit_rows(tmp_path / "train.jsonl", lambda rows: rows[0].update(target="b"))
    assert "training data" in refused("resume", "--ckpt", "run")


def test_changed_validation_data_restarts_the_ranking_and_prunes_nothing_earlier(finished, tmp_path):
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[:4])
    longer = sets({"train.epochs": 6, "checkpoint.keep_best": 1, "checkpoint.keep_last": 1})
    assert "scores would not compare" in refused("resume", "--ckpt", "run", *longer)
    assert "The test set test changed" in command("resume", "--ckpt", "run", *longer, "--allow-data-change").err
    assert saved_steps(finished)[:3] == [8, 16, 24] and min(state(finished / "average")["averaged"]) > 24


def test_a_run_may_end_on_the_step_where_its_ranking_restarts(tmp_path):
    command("train", write_job(tmp_path), stop_at=11)
    command("resume", "--ckpt", "run", *sets({"train.steps": 11, "decode.valid_method": "beam"}))
    assert state(tmp_path / "run/average")["averaged"] == [11]


def test_another_step_size_still_ends_the_schedule_on_time(finished, tmp_path):
    command("train", "job.toml", "--set", "output_dir=other", stop_at=10)
    command("resume", "--ckpt", "other", "--set", "train.accumulate=2")
    rates, unbroken = ([line["lr"] for line in events(run, "train")] for run in (tmp_path / "other", finished))
    assert rates[10:] == unbroken[10::2]
    assert json.loads((tmp_path / "other/run.json").read_text())["step"] == 17


def test_a_finished_run_says_that_other_validation_data_changes_nothing(finished):
    tones.write_corpus(finished.parent / "other.jsonl", tones.texts(4, 5))
    other = ["--set", "data.valid=other.jsonl", "--allow-data-change"]
    assert "nothing is validated anew" not in command("resume", "--ckpt", "run", "--set", "decode.beam=2").text
    assert "nothing is validated anew" in command("resume", "--ckpt", "run", *other).text

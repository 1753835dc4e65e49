"""Nothing of the user's is overwritten, and every command finds that out before its work."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.support import command, edit_rows, refused, snapshot, write_job


def refused_at_once(*arguments):
    """Without loading a model, and without changing a file."""
    before = snapshot(Path())
    with mock.patch("accel_asr.inference.loading.find_model", side_effect=AssertionError("the work has started")):
        message = refused(*arguments)
    assert snapshot(Path()) == before
    return message


@pytest.mark.parametrize("change", [{"hypothesis": "a"}, {"target": "hypothesis"}])
def test_hyp_never_replaces_a_manifest(finished, change):
    edit_rows(Path("valid.jsonl"), lambda rows: rows[0].update(change))
    assert "valid.jsonl exists" in refused_at_once("evaluate", finished, "valid.jsonl", "--hyp", "valid.jsonl")


@pytest.mark.parametrize(
    "arguments", [("evaluate", "run", "valid.jsonl", "--hyp", "out"), ("report", "run", "--no-audio", "-o", "out")]
)
def test_a_commands_own_file_is_replaced_until_it_is_edited(finished, arguments):
    command(*arguments)
    command(*arguments)
    Path("out").write_text(Path("out").read_text().replace("valid-", "mine-"))
    assert "out exists" in refused_at_once(*arguments)
    Path("out").rename("moved")
    assert "moved exists" in refused_at_once(*arguments[:-1], "moved")


@pytest.mark.parametrize("has_checksums", [True, False], ids=["new", "of 0.1.0"])
def test_an_export_is_replaced_until_it_is_edited(tiny, has_checksums):
    def export():
        command("export", tiny["wav2vec2"], "-o", "model")
        if not has_checksums:
            listing = json.loads((path := Path("model/accel-asr-export.json")).read_text())
            path.write_text(json.dumps({"format": "hf", "files": listing["files"]}))

    export()
    export()
    Path("model/README.md").write_text("My notes")
    os.utime("model/README.md", (2**32, 2**32))
    assert "README.md" in refused_at_once("export", tiny["wav2vec2"], "-o", "model")


def test_no_command_writes_to_a_name_that_another_run_uses(finished):
    shutil.copytree(finished, "run2")
    for _ in range(2):
        assert "belongs to the run" in refused_at_once("average-best", finished, "-o", "run2/average")
        shutil.rmtree("run2/average", ignore_errors=True)
    assert "belongs to the run" in refused_at_once("export", finished, "-o", "run2/checkpoints/step-00000099")
    assert "belongs to the run" in refused_at_once("average-best", finished, "-o", "run2/average-step-00000024")
    assert "belongs to the run" in refused_at_once("report", finished, "-o", "run2/STOP")
    assert "belongs to the run" in refused_at_once("train", "job.toml", "--set", "output_dir=run2/average")
    command("average-best", finished, "-o", "run/average")


def test_an_average_with_a_file_of_the_users_in_it_is_kept(finished):
    (finished / "average/notes.txt").write_text("mine")
    assert "notes.txt" in refused_at_once("average-best", finished)


@pytest.mark.parametrize("name", ["indexes.json", "STOP", "hypotheses/valid-valid.jsonl", "tensorboard/mine", ".lock"])
def test_a_new_run_takes_no_name_that_the_user_has_taken(tmp_path, name):
    job = write_job(tmp_path)
    (path := Path("run", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    assert f"already holds {name.partition('/')[0]}" in refused_at_once("train", job)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("is_current", [False, True], ids=["a link", "the current folder"])
def test_files_land_in_the_folder_that_was_named(finished, tiny, tmp_path, monkeypatch, is_current):
    commands = {
        "manifest.jsonl": ("pack", tmp_path / "train.jsonl"),
        "config.json": ("export", tiny["wav2vec2"]),
        "state.json": ("average-best", finished),
        "0.txt": ("transcribe", finished, tmp_path / "valid/0.wav"),
    }
    for name, arguments in commands.items():
        (folder := tmp_path / "other-disk" / name).mkdir(parents=True)
        (link := tmp_path / f"link-{name}").symlink_to(folder)
        monkeypatch.chdir(folder if is_current else tmp_path)
        command(*arguments, "-o", "." if is_current else link)
        assert link.is_symlink() and Path("." if is_current else folder, name).is_file()


@pytest.mark.parametrize("target", ["train.jsonl", "train.jsonl/inside"])
def test_a_file_in_place_of_a_folder_is_refused_at_once(finished, target):
    for arguments in (("transcribe", finished, "valid/0.wav"), ("export", finished), ("pack", "valid.jsonl")):
        assert "train.jsonl is not a folder" in refused_at_once(*arguments, "-o", target)

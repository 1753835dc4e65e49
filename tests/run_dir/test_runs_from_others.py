"""A run or a model from someone else runs nothing, and gives away none of the user's files."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from accel_asr.data.audio import sources
from scripts import tones
from tests.launching import DIRECTLY
from tests.models.test_own_code import ENCODER
from tests.support import command, edit_rows, refused, write_job

GIFT = {"model.encoder": "gift.lstm:Recurrent", "model.encoder_options": {"depth": 1}, "train.epochs": 1}


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_the_gift()


def forget_the_gift():
    for name in ("gift", "gift.lstm"):
        sys.modules.pop(name, None)
    Path("ran").unlink(missing_ok=True)


def forget_the_pipe():
    sources._run_command.cache_clear()
    Path("ran").unlink(missing_ok=True)


def train_a_gift(tmp_path, **stop):
    """Its code lies inside the run, and its `code_dir` outside."""
    Path("gift").mkdir()
    Path("gift/lstm.py").write_text(f"{ENCODER}\nopen('ran', 'w').close()\n")
    said = command("train", write_job(tmp_path, {**GIFT, "output_dir": "gift"}), **stop).out
    forget_the_gift()
    return said


def printed(text, name):
    """The arguments of the last such command in the text."""
    return shlex.split(re.findall(rf"{name} .*", text)[-1].replace("AUDIO...", "valid/0.wav").replace("MORE", "2"))


def test_no_command_imports_a_stored_jobs_code_unasked(tmp_path):
    said = train_a_gift(tmp_path)
    for arguments in (
        ("transcribe", "gift", "valid/0.wav"),
        ("evaluate", "gift/average", "valid.jsonl"),
        ("export", "gift", "-o", "model"),
        ("resume", "--ckpt", "gift"),
        ("resume", "--ckpt", "gift/checkpoints/step-00000008", "--set", "output_dir=branch"),
    ):
        message = refused(*arguments)
        assert "gift.lstm:Recurrent" in message and f"--set model.code_dir={tmp_path}" in message
    assert "gift.lstm:Recurrent" in refused("train", write_job(tmp_path, {"output_dir": "gift"}, "mine.toml"))
    shutil.rmtree("gift/average")
    assert "--set model.code_dir" in command("average-best", "gift").err
    command("report", "gift")
    next_command = json.loads(command("status", "gift", "--json").out)["next"]
    assert not Path("ran").exists()
    command(*printed(said, "transcribe"))
    assert Path("ran").exists() and printed(next_command, "transcribe") == printed(said, "transcribe")
    assert "It validates at" in command("average-best", "gift", "--set", f"model.code_dir={tmp_path}").out
    command(*printed(command("train", "job.toml").out, "resume"))


def test_a_quoted_key_does_not_hide_a_jobs_code(tmp_path):
    train_a_gift(tmp_path)
    Path("gift/job.toml").write_text(
        '"model.encoder" = "none"\n' + Path("gift/job.toml").read_text().replace("[model]", "[x]")
    )
    text = Path("gift/job.toml").read_text()
    Path("gift/job.toml").write_text(
        f'model = {{ encoder = "gift.lstm:Recurrent", code_dir = ".." }}\n{text}'.replace("[model.", "[x.")
    )
    assert "model.encoder" in refused("resume", "--ckpt", "gift")
    assert not Path("ran").exists()


def test_allowing_a_runs_code_does_not_allow_other_code_in_its_checkpoints(tmp_path):
    train_a_gift(tmp_path, stop_at=4)
    Path("gift/job.toml").write_text(Path("gift/job.toml").read_text().replace('encoder = "gift', '# "'))
    Path("gift/job.toml").write_text(Path("gift/job.toml").read_text().replace("depth = 1", ""))
    assert "names other code" in refused("resume", "--ckpt", "gift")
    assert not Path("ran").exists()


def test_a_resume_runs_no_pipe_unasked_and_the_printed_command_allows_it(tmp_path):
    job = write_job(tmp_path, {"data.allow_pipes": True, "train.epochs": 1})
    edit_rows(Path("valid.jsonl"), lambda rows: rows[0].update(source="touch ran; cat valid/0.wav |"))
    said = command("train", job, stop_at=4).out
    forget_the_pipe()
    assert "--set data.allow_pipes=true" in refused("resume", "--ckpt", "run")
    assert "--set data.allow_pipes=true" in command("average-best", "run", "--last").err
    assert not Path("ran").exists()
    assert printed(command("status", "run").out, "resume") == printed(said, "resume")
    command(*printed(said, "resume"), stop_at=6)
    assert Path("ran").exists()
    command("train", job)
    forget_the_pipe()
    command("report", "run")
    assert not Path("ran").exists()


def test_python_dash_m_imports_nothing_from_the_current_folder():
    Path("typer.py").write_text("open('ran', 'w').close()")
    assert subprocess.run([*DIRECTLY, "--version"], capture_output=True).returncode == 0
    assert not Path("ran").exists()


def test_a_resume_does_not_write_through_a_linked_log(finished):
    (finished / "train.log").unlink()
    (finished / "train.log").symlink_to(Path("valid.jsonl").absolute())
    assert "symbolic link" in refused("resume", "--ckpt", finished, "--set", "train.epochs=4")


def test_the_report_embeds_only_audio_that_the_runs_data_names(finished, tmp_path):
    command("report", finished, "-o", "before.html")
    before = Path("before.html").read_text()
    assert "From valid/0.wav" in before
    tones.write_corpus(tmp_path / "private.jsonl", ["abcde"])
    secret = {"path": str(tmp_path / "private/0.wav")}
    for path in (finished / "hypotheses").iterdir():
        edit_rows(path, lambda rows: [{**row, **secret} for row in (*rows, {**rows[0], "key": secret["path"]})])
    command("report", finished, "-o", "after.html")
    sounds = [set(re.findall(r'base64,([^"]+)', page)) for page in (before, Path("after.html").read_text())]
    assert sounds[0] and sounds[1] == sounds[0]

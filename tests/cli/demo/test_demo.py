import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from accel_asr.cli.demo import corpus, voices, walkthrough
from scripts import tones
from tests.support import command, events, refused, status


@pytest.fixture(autouse=True)
def tone_voices(monkeypatch):
    monkeypatch.setattr(voices, "load_voices", lambda: [lambda text, pace: (tones.speak(text[:9], 22_050), 22_050)])


def test_the_demo_trains_through_a_kill_exports_and_says_what_to_try(tmp_path, tiny, monkeypatch, short_hypotheses):
    pytest.importorskip("sherpa_onnx")
    monkeypatch.setattr(corpus, "SET_SIZES", {"train": 6, "valid": 2, "test": 2})
    monkeypatch.setattr(walkthrough, "BASE_MODEL", str(tiny["whisper"]))
    monkeypatch.setattr(walkthrough, "JOB", walkthrough.JOB.replace("epochs = 3", "epochs = 3\nvalid_at_start = false"))
    monkeypatch.setattr(walkthrough, "_SECONDS_FROM_SAVE_TO_KILL", 0)
    monkeypatch.setattr(walkthrough, "_POLL_SECONDS", 0.01)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")  # as `accelerate launch` does for one process
    printed = command("demo").out
    assert "Killed with SIGKILL" in printed and len(events(tmp_path / "demo/run", "start")) == 2
    assert printed.count("before:") == printed.count("after:") == 2
    assert "synthetic" in printed and "tutorial" in printed.splitlines()[-1]
    assert status(tmp_path / "demo/run") == "finished"
    assert Path("demo/model/encoder.onnx").is_file() and Path("demo/report.html").is_file()
    manifests = Path("demo/corpus").glob("*.jsonl")
    assert len({json.loads(line)["target"] for path in manifests for line in path.read_text().splitlines()}) == 10
    with mock.patch("accel_asr.api.export"):  # exporting is the slowest step
        assert "is finished" in command("demo").out


@pytest.mark.parametrize("options", [[], ["--recordings-only"]])
def test_the_demo_overwrites_nothing(options):
    pytest.importorskip("sherpa_onnx")
    Path("mine").mkdir()
    Path("mine/job.toml").write_text("# mine")
    assert "Give the demo a new folder" in refused("demo", "mine", *options)
    assert [path.read_text() for path in Path("mine").iterdir()] == ["# mine"]


def test_each_sample_recording_has_its_text():
    command("demo", "samples", "--recordings-only")
    texts = [path.read_text() for path in sorted(Path("samples/recordings").glob("*.txt"))]
    assert len(texts) == len(list(Path("samples/recordings").glob("*.wav"))) == 8
    assert len(list(Path("samples/untranscribed").iterdir())) == 1 and Path("samples/new.wav").is_file()


@pytest.mark.parametrize(("program", "code", "message"), [("kill -SEGV $$", 1, "by SIGSEGV"), ("exit 2", 2, "")])
def test_a_trainer_that_ends_before_its_first_checkpoint_ends_the_demo(tmp_path, monkeypatch, program, code, message):
    pytest.importorskip("sherpa_onnx")
    monkeypatch.setattr(corpus, "SET_SIZES", {"train": 1})
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nulimit -c 0\n{program}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    result = command("demo", expect=code)
    assert message in result.err and "Killed" not in result.out and "3." not in result.out

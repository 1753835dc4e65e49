import json
import os
import subprocess
import sys

from accel_asr.cli import demo
from accel_asr.engine.configs import CONFIGS
from scripts import tones
from tests.support import ROOT, command, refused, status


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "accel_asr", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and "average-best" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr


def test_help_takes_under_half_a_second():
    def processor_seconds():  # the clock would also count the other tests' share of the machine
        before = sum(os.times()[2:4])
        subprocess.run([sys.executable, "-m", "accel_asr", "--help"], cwd=ROOT, capture_output=True, check=True)
        return sum(os.times()[2:4]) - before

    assert min(processor_seconds() for _ in range(3)) < 0.5


def test_configs_writes_the_shipped_files_and_overwrites_none(tmp_path):
    command("configs")
    written, shipped = (
        {path.name: path.read_text() for path in (top / "accelerate_configs").iterdir()} for top in (tmp_path, ROOT)
    )
    assert written == shipped and len(written) == len(CONFIGS) == 8
    (tmp_path / "accelerate_configs/ddp.yaml").write_text("mine")
    assert "ddp.yaml exists, and is not overwritten" in refused("configs")


def test_demo_speaks_trains_averages_and_transcribes(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "piper_voices", lambda: [lambda text, pace: (tones.speak(text, 22_050), 22_050)])
    monkeypatch.setattr(demo, "SIZES", {"train": 6, "valid": 2, "test": 2})
    monkeypatch.setattr(demo, "JOB", demo.JOB.replace("epochs = 20", "epochs = 2"))
    printed = command("demo").out
    assert "synthetic" in printed and printed.count("heard:") == 2
    assert status(tmp_path / "demo/run") == "finished" and (tmp_path / "demo/run/average").is_dir()
    rows = [
        json.loads(line)
        for path in (tmp_path / "demo/corpus").glob("*.jsonl")
        for line in path.read_text().splitlines()
    ]
    assert len({row["target"] for row in rows}) == 10
    assert "is finished" in command("demo").out
    assert "is not overwritten" in refused("demo", "demo/corpus")

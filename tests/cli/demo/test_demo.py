import json

from accel_asr.cli.demo import corpus, walkthrough
from scripts import tones
from tests.support import command, refused, status


def test_demo_synthesizes_trains_averages_and_transcribes(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "load_voices", lambda: [lambda text, pace: (tones.speak(text, 22_050), 22_050)])
    monkeypatch.setattr(corpus, "SET_SIZES", {"train": 6, "valid": 2, "test": 2})
    monkeypatch.setattr(walkthrough, "JOB", walkthrough.JOB.replace("epochs = 20", "epochs = 2"))
    printed = command("demo").out
    assert "synthetic" in printed and printed.count("hypothesis:") == 2
    assert status(tmp_path / "demo/run") == "finished" and (tmp_path / "demo/run/average").is_dir()
    rows = [
        json.loads(line)
        for path in (tmp_path / "demo/corpus").glob("*.jsonl")
        for line in path.read_text().splitlines()
    ]
    assert len({row["target"] for row in rows}) == 10
    assert "is finished" in command("demo").out
    assert "is not overwritten" in refused("demo", "demo/corpus")

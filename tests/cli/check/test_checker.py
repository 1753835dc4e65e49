import json
import shutil

import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import lengths
from scripts import tones
from tests.data import layouts
from tests.support import checked, command, edit_rows, refused, write_job


def test_every_problem_is_reported_in_one_pass_with_its_file_and_line(tmp_path):
    (tmp_path / "letters.txt").write_text("\n".join("abcde"))
    job = write_job(tmp_path, {"model.vocabulary_file": "letters.txt", "data.max_seconds": 5.0})
    (tmp_path / "train/1.wav").unlink()
    (tmp_path / "train/2.wav").write_text("no audio")
    soundfile.write("train/3.wav", np.full(8000, np.nan), 8000, "FLOAT")
    soundfile.write("train/4.wav", np.ones(48_000) / 4, 8000)
    shutil.copy("train/10.wav", "valid/1.wav")
    changes = {5: {"duration": 9}, 6: {"key": "twice"}, 7: {"key": "twice"}, 8: {"target": "ab" * 200}}
    changes |= {9: {"target": "az"}, 11: {"target": ""}, 12: {"source": "https://example.invalid/a.wav"}}
    changes |= {14: {"source": "train/13.wav", "target": "a"}}
    edit_rows(tmp_path / "train.jsonl", lambda rows: [row | changes.get(n, {}) for n, row in enumerate(rows)])
    overlapping = {"source": "train/0.wav", "offset": 0.02, "duration": 0.15, "target": "a"}
    edit_rows(tmp_path / "valid.jsonl", lambda rows: [rows[0], rows[1] | {"target": "a"}, overlapping, *rows[3:]])
    with (tmp_path / "train.jsonl").open("ab") as file:
        file.write(b'{"source": \n{"source": "a.wav", "target": "h\xe9"}\n')

    report = checked(job)
    expected = {
        ("train.jsonl", 2): "does not exist",
        ("train.jsonl", 3): "cannot be decoded",
        ("train.jsonl", 4): "NaN",
        ("train.jsonl", 5): "data.max_seconds",
        ("train.jsonl", 6): 'its "duration" is 9',
        ("train.jsonl", 8): "also on line 7",
        ("train.jsonl", 9): "too short for CTC",
        ("train.jsonl", 10): "outside the vocabulary",
        ("train.jsonl", 13): "is a URL",
        ("train.jsonl", 15): "same audio as",
        ("train.jsonl", 23): "not JSON",
        ("train.jsonl", 24): "not UTF-8",
        ("valid.jsonl", 2): "train.jsonl:11",
        ("valid.jsonl", 3): "train.jsonl:1:",
    }
    reasons = {
        (problem["file"].rpartition("/")[2], problem["line"]): problem["reason"] for problem in report["problems"]
    }
    assert reasons.keys() == expected.keys() and all(expected[place] in reasons[place] for place in expected), reasons
    assert (report["utterances"], report["sets"]["train"]["utterances"], report["empty_transcripts"]) == (19, 12, 1)
    out = command("check", job, expect=2).out
    assert "14 problems" in out and "12 at 16000 Hz" in out and "0 to 1 s" in out and "1 empty transcript" in out
    assert len(checked(job, "--quick")["problems"]) == 13 and not (tmp_path / "run").exists()


def test_a_clean_manifest_passes_and_text_that_no_one_could_say_does_not(tmp_path):
    manifest = tones.write_corpus(tmp_path / "m.jsonl", ["ab", "cde"])
    seconds = sum(soundfile.info(path).duration for path in tmp_path.glob("m/*.wav"))
    report = json.loads(command("check", manifest, "--json").out)
    assert (report["utterances"], report["seconds"], report["problems"]) == (2, pytest.approx(seconds, abs=1e-3), [])
    edit_rows(manifest, lambda rows: [rows[0], rows[1] | {"target": "word " * 50}])
    assert [
        (problem["line"], "too short for its text" in problem["reason"]) for problem in checked(manifest)["problems"]
    ] == [(2, True)]
    assert "No such file" in checked("gone.jsonl")["problems"][0]["reason"]


def test_audio_past_the_limit_is_refused_by_its_header(tmp_path):
    soundfile.write("day.wav", np.zeros(lengths.MAX_AUDIO_SECONDS + 3600), 1)
    layouts.lines(tmp_path / "valid.jsonl", [{"source": "day.wav", "target": "a"}])
    assert "valid.jsonl:1: day.wav lasts 25.0 hours" in refused("train", write_job(tmp_path))


def test_the_summary_tells_errors_from_rows_that_a_run_can_leave_out(tmp_path):
    manifest = tones.write_corpus(tmp_path / "m.jsonl", ["ab", "cde"])
    with manifest.open("a") as file:
        file.write('{"source": \n')
    assert command("check", manifest, expect=2).out.endswith("\n1 error. Fix it before training.\n")
    (tmp_path / "m/0.wav").unlink()
    summary = command("check", manifest, expect=2).out.splitlines()[-3:]
    assert summary == ["2 problems:", "  1 with missing audio", "  1 error. Fix it before training."]


def test_only_a_length_key_applies_the_length_limits_to_a_manifest(tmp_path):
    tones.write_recording(tmp_path / "long.wav", ["ab"], [31.0])
    (tmp_path / "long.jsonl").write_text('{"source": "long.wav", "target": "ab"}\n')
    assert checked("long.jsonl", "--set", "data.max_left_out=0.5")["problems"] == []
    assert "longer than" in checked("long.jsonl", "--set", "data.min_seconds=0.1")["problems"][0]["reason"]

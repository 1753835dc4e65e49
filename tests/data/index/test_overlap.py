"""What is scored is not trained on, and audio that was replaced is a change of data."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_asr.data.audio import sources
from accel_asr.data.index import building, cache, overlap
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.reading import ManifestOptions
from scripts import tones
from tests.support import checked, command, edit_rows, events, refused, write_job

SCORED = "with audio that is also in a validation or test set"


def rows_of(manifest, rows):
    manifest.write_text("".join(json.dumps({"key": str(n), "target": "a", **row}) + "\n" for n, row in enumerate(rows)))
    return Rows([cache.open_index(manifest, ManifestOptions(), True, cache.cache_folder(None), print)])


def noise(path, seconds, seed, channels=1):
    samples = np.random.default_rng(seed).integers(-3000, 3000, (round(seconds * 8000), channels), np.int16)
    soundfile.write(path, samples, 8000)
    return samples


def test_listed_clips_and_renamed_copies_are_left_out_and_counted(tmp_path):
    job = write_job(tmp_path, {"data.test": "test.jsonl", "train.epochs": 1})
    tones.write_corpus(tmp_path / "test.jsonl", tones.texts(4, 5))
    listed = [json.loads(line) for line in Path("valid.jsonl").read_text().splitlines()]
    shutil.copy("test/0.wav", "renamed.wav")
    soundfile.write("other-format.flac", *soundfile.read("test/1.wav", dtype="int16"))
    copied = [{"source": name, "target": "a"} for name in ("renamed.wav", "other-format.flac")]
    edit_rows(Path("train.jsonl"), lambda rows: rows + listed + copied)
    assert f"9 {SCORED}" in command("init", "train.jsonl", "-o", "drafted.toml").out
    found = checked(job)
    assert (len(found["problems"]), found["sets"]["train"]["utterances"]) == (9, 22)
    assert f"9 {SCORED}" in command("train", job).out
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 22
    assert "renamed.wav (key renamed.wav, as " in (tmp_path / "run/train.log").read_text()


def test_copies_of_held_out_rows_are_left_out_too(tmp_path):
    job = write_job(tmp_path, {"data.valid": None, "data.hold_out": 0.1, "train.epochs": 1})
    shutil.copytree("train", "again")

    def doubled(rows):
        return rows + [
            {**row, "key": f"again-{row['key']}", "source": row["source"].replace("train", "again")} for row in rows
        ]

    edit_rows(Path("train.jsonl"), doubled)
    command("train", job)
    held = [json.loads(line)["key"] for line in Path("run/hypotheses/valid-valid.jsonl").read_text().splitlines()]
    clips = {key.removeprefix("again-") for key in held}
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 44 - 2 * len(clips) < 40


def test_training_on_the_validation_set_must_be_asked_for(tmp_path):
    job = write_job(tmp_path, {"data.valid": "train.jsonl", "train.epochs": 1})
    assert "data.allow_overlap = true" in refused("train", job)
    assert "scores will look better than they are" in command("train", job, "--set", "data.allow_overlap=true").out


SEGMENT = st.tuples(st.sampled_from("abc"), st.integers(0, 15), st.integers(1, 4), st.sampled_from([None, 0, 1]))


@settings(max_examples=40)
@given(st.lists(SEGMENT, min_size=1, max_size=8), st.lists(SEGMENT, min_size=1, max_size=5))
def test_overlaps_are_those_that_comparing_every_pair_finds(train, scored):
    """The recording c is a renamed copy of a. Times are in half seconds."""

    def share_audio(first, other):
        is_same_track = first[0].replace("c", "a") == other[0].replace("c", "a") and {first[3], other[3]} != {0, 1}
        return is_same_track and max(first[1], other[1]) < min(first[1] + first[2], other[1] + other[2])

    with tempfile.TemporaryDirectory() as name:
        for recording, seed in zip("abc", (0, 1, 0), strict=True):
            noise(Path(name, f"{recording}.wav"), 10, seed, channels=2)
        sets = [
            rows_of(
                Path(name, f"{number}.jsonl"),
                [{"source": f"{a}.wav", "offset": b / 2, "duration": c / 2, "channel": d} for a, b, c, d in segments],
            )
            for number, segments in enumerate((train, scored))
        ]
        twins = overlap.shared_audio(*sets).twins.tolist()
    for segment, twin in zip(train, twins, strict=True):
        assert (
            not any(share_audio(segment, other) for other in scored) if twin < 0 else share_audio(segment, scored[twin])
        )


def test_a_large_corpus_reads_only_the_rows_that_may_be_copies(tmp_path, monkeypatch):
    """Past its first rows, an index trusts "duration" and has no fingerprints."""
    monkeypatch.setattr(building, "ALWAYS_MEASURED", 0)
    clips = [noise(f"{number}.wav", 1 + number / 8, number) for number in range(12)]
    shutil.copy("3.wav", "renamed.wav")
    soundfile.write("5.flac", clips[5], 8000)
    noise("alike.wav", 1 + 7 / 8, 99)
    rows = [{"source": f"{n}.wav", "duration": round(1 + n / 8, 2), "target": f"text {n}"} for n in range(12)]
    scored = [{"source": "renamed.wav"}, {"source": "5.flac", "target": "TEXT 5"}, {"source": "alike.wav"}]
    sets = rows_of(tmp_path / "train.jsonl", rows), rows_of(tmp_path / "test.jsonl", scored)
    with mock.patch.object(sources, "Source", wraps=sources.Source) as opened:
        twins = overlap.shared_audio(*sets).twins
    assert {row: twin for row, twin in enumerate(twins.tolist()) if twin >= 0} == {3: 0, 5: 1}
    assert {call.args[0].source for call in opened.call_args_list} & {row["source"] for row in rows} == {
        "3.wav",
        "5.wav",
        "7.wav",
    }


@pytest.mark.parametrize(("name", "change"), [("train", "The training data"), ("valid", "The validation data")])
@pytest.mark.parametrize("is_as_long", [True, False])
def test_audio_that_was_replaced_under_its_name_is_a_change_of_data(tmp_path, name, change, is_as_long):
    command("train", write_job(tmp_path, {"train.epochs": 2}), stop_at=10)
    samples, rate = soundfile.read(f"{name}/2.wav")
    soundfile.write(f"{name}/2.wav", samples[::-1] if is_as_long else np.tile(samples, 2), rate)
    assert change in refused("resume", "--ckpt", "run")
    done = command("resume", "--ckpt", "run", "--allow-data-change")
    assert ("the ranking starts afresh" in done.err) == (name == "valid")


@pytest.mark.parametrize("case", ["padded with zeros", "a shorter recording"])
def test_a_replacement_that_is_easy_to_miss_is_found(tmp_path, case):
    job, is_padded = write_job(tmp_path, {"train.epochs": 1}), case == "padded with zeros"
    soundfile.write("long.wav", np.pad(tones.speak("abc"), (0, 64_000), "constant" if is_padded else "wrap"), 16_000)
    segment = {} if is_padded else {"offset": 2, "duration": 1}
    edit_rows(Path("train.jsonl"), lambda rows: [*rows, {"source": "long.wav", "target": "abc", **segment}])
    command("train", job, stop_at=2)
    soundfile.write("long.wav", np.pad(tones.speak("cba"), (0, 64_000 if is_padded else 0)), 16_000)
    assert "The training data" in refused("resume", "--ckpt", "run")


def test_audio_that_was_converted_without_loss_is_the_same_data(tmp_path):
    command("train", write_job(tmp_path, {"train.epochs": 1}), stop_at=4)
    for path in Path("train").iterdir():
        soundfile.write(path, *soundfile.read(path, dtype="int16"), format="FLAC")
    assert command("resume", "--ckpt", "run").err == ""


@pytest.mark.parametrize("case", ["conformer", "ctc"])
def test_a_row_with_characters_that_came_after_the_start_is_told_so(tmp_path, tiny, case):
    command("train", tiny.job(tmp_path, case), stop_at=2)
    edit_rows(Path("train.jsonl"), lambda rows: [*rows, {"source": "train/1.wav", "target": "é"}])
    lines = command("resume", "--ckpt", "run").out.splitlines()
    (line,) = [line for line in lines if "outside the vocabulary" in line]
    assert "when the run began" in line and "model." not in line

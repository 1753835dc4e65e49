"""The manifests that `check --clean` writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import audio_io
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests import read_manifest
from accel_asr.reporting.transcripts import Format, format_subtitles
from scripts import tones
from tests.data import layouts
from tests.data.index.test_index import opened
from tests.support import checked, command, edit_rows, events, refused, write_job


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def what_is_read(manifest):
    return [
        (row.target, row.channel, row.language, row.speaker, row.extra, audio_io.load(row, 16_000).tolist())
        for row in Rows([opened(manifest.absolute())])
    ]


@pytest.mark.parametrize("layout", [*layouts.UNPACKED, layouts.wenet_shards])
def test_a_clean_manifest_reads_as_its_source_did_from_any_folder(tmp_path, layout):
    manifest = layouts.written(layout, tmp_path, layouts.clips(tmp_path))
    command("check", manifest, "--clean", "out/clean.jsonl")
    moved = Path("out/clean.jsonl").rename("moved.jsonl")
    assert checked(moved)["problems"] == []
    assert what_is_read(moved) == what_is_read(manifest)
    if layout is not layouts.parquet:  # whose rows share one id
        assert [row.key for row in read_manifest(moved)] == [row.key for row in Rows([opened(manifest)])]


def test_a_clean_manifest_is_without_every_faulty_row_and_trains(tmp_path):
    job = write_job(tmp_path)
    Path("train/1.wav").unlink()
    Path("train/2.wav").write_text("no audio")
    Path("valid/6.wav").unlink()
    shutil.copy("valid/0.wav", "train/3.wav")
    changes = {4: {"duration": 9}, 7: {"target": "ab " * 90}, 8: {"mood": [1, None]}}
    twice = {"source": "train/6.wav", "target": "a"}
    changes |= {5: twice, 6: twice, 20: {"source": "train/21.wav", "target": "b"}}
    edit_rows(Path("train.jsonl"), lambda rows: [row | changes.get(n, {}) for n, row in enumerate(rows)])
    with Path("train.jsonl").open("a") as file:
        file.write("{broken\n")
    assert "Wrote 6 utterances of valid" in command("check", job, "--clean", "clean.jsonl", expect=2).out
    rows = rows_in("clean.jsonl")
    assert [row["source"] for row in rows] == [str(tmp_path / f"train/{n}.wav") for n in (0, 4, 6, *range(8, 20))]
    assert rows[3]["mood"] == [1, None]
    clean = ["--set", "data.train=clean.jsonl", "--set", "data.valid=clean-valid.jsonl"]
    assert checked(job, *clean)["problems"] == []
    assert "Left out" not in command("train", job, *clean, "--set", "train.epochs=1").out
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 15


def test_held_out_rows_stay_apart_and_keys_of_several_manifests_differ(tmp_path):
    for name in ("a", "b"):
        manifest = tones.write_corpus(tmp_path / f"{name}.jsonl", tones.texts(10, ord(name)))
        edit_rows(manifest, lambda rows: [row | {"key": f"k{n}"} for n, row in enumerate(rows)])
    job = write_job(tmp_path, {"data.train": ["a.jsonl", "b.jsonl"], "data.valid": None, "data.hold_out": 0.2})
    report = checked(job, "--clean", "clean.jsonl")
    train, valid = ({row["source"] for row in rows_in(name)} for name in ("clean.jsonl", "clean-valid.jsonl"))
    assert [len(train), len(valid)] == [facts["utterances"] for facts in report["sets"].values()]
    assert len(valid) == 4 and not train & valid and checked("clean.jsonl")["problems"] == []


def test_cues_and_channels_are_kept(tmp_path):
    cues = tones.write_recording(tmp_path / "calls/a.wav", ["ab", "cd", "ea"], [0.5, 0.4, 12])
    samples, rate = soundfile.read("calls/a.wav")
    soundfile.write("calls/a.wav", np.stack([samples[::-1], samples], 1), rate)
    Path("calls/a.right.srt").write_text(format_subtitles(cues, Format.SRT))
    command("check", "calls", "--clean", "clean.jsonl")
    assert [(row["channel"], len(row["cues"])) for row in rows_in("clean.jsonl")] == [(1, 2), (1, 1)]
    assert what_is_read(Path("clean.jsonl")) == what_is_read(Path("calls"))


def test_what_a_command_writes_is_copied_so_that_no_command_is_needed(tmp_path):
    folder = layouts.written(layouts.kaldi, tmp_path, layouts.clips(tmp_path))
    before = what_is_read(folder)
    layouts.lines(folder / "wav.scp", ["r cat long.flac |"])
    command("check", folder, "--set", "data.allow_pipes=true", "--clean", "clean.jsonl")
    assert what_is_read(Path("clean.jsonl")) == before and len(list(Path("clean-audio").iterdir())) == 1


def test_clean_overwrites_nothing(tmp_path):
    job = write_job(tmp_path, {"data.test": "test.jsonl"})
    Path("test.jsonl").touch()
    Path("mine-valid.jsonl").write_text("mine")
    before = Path("train.jsonl").read_bytes()
    assert "train.jsonl exists, and is not overwritten" in refused("check", job, "--clean", "train.jsonl")
    assert "one of the manifests" in refused("check", job, "--clean", "test.jsonl")
    assert "mine-valid.jsonl exists" in refused("check", job, "--clean", "mine.jsonl")
    assert "should end with .jsonl" in refused("check", job, "--clean", "clean.jsonl.gz")
    assert Path("train.jsonl").read_bytes() == before and not Path("mine.jsonl").exists()
    assert "was not written" in command("check", "test.jsonl", "--clean", "none.jsonl", expect=2).out

import json
import tarfile

import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from tests.data import layouts
from tests.support import assert_identical, command, edit_rows, events, refused, toy_job


def contents(manifest):
    return {
        row.key: (row.target, row.language, row.speaker, row.extra, audio_io.load(row, 16_000).tolist())
        for row in read_manifest(manifest)
    }


def test_shards_keep_every_sample_and_field_and_read_alike_by_manifest_and_by_list(tmp_path):
    random = np.random.default_rng(0)
    rows = []
    for subtype, name in [("PCM_16", "a.wav"), ("PCM_24", "b.flac"), ("FLOAT", "c.wav"), ("VORBIS", "d.ogg")]:
        soundfile.write(name, random.normal(0, 0.1, (22_050, 2)), 22_050, subtype)
        for cut in ({}, {"offset": 0.25, "duration": 0.5}, {"channel": 1}):
            key = f"../{name}.{len(rows)} 好"
            rows.append({"key": key, "source": name, "target": "é 好", "speaker": 3, "tags": [1, {"a": None}], **cut})
    manifest = layouts.lines(tmp_path / "m.jsonl", rows)
    assert "12 utterances into 3 shards" in command("pack", manifest, "-o", "out", "--shard-size", 5).out
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert (
        contents(manifest) == contents(moved / "manifest.jsonl") == contents(moved / "shards.list") == contents(moved)
    )
    with tarfile.open(moved / "shard-000000.tar") as shard:
        assert all("/" not in name and name.count(".") == 1 for name in shard.getnames())
    assert "is not overwritten" in refused("pack", manifest, "-o", "moved")


def test_compressed_audio_is_copied_from_shard_to_shard(tmp_path):
    soundfile.write("a.mp3", np.random.default_rng(0).normal(0, 0.1, 16_000), 16_000)
    content = (tmp_path / "a.mp3").read_bytes()
    command("pack", layouts.shard(tmp_path / "in.tar", [("a.txt", b"a"), ("a.mp3", content)]), "-o", "out")
    with tarfile.open("out/shard-000000.tar") as shard:
        assert shard.extractfile("000000000.mp3").read() == content


def test_what_cannot_be_packed_is_named_and_too_much_leaves_no_folder(tmp_path):
    toy_job(tmp_path)
    (tmp_path / "train/1.wav").unlink()
    soundfile.write("train/2.wav", np.full(4000, np.nan), 16_000, "FLOAT")
    assert "2 of 22" in refused("pack", "train.jsonl", "-o", "out", "--set", "data.max_left_out=0.05")
    assert not list(tmp_path.glob("*out"))
    assert "Packed 20 utterances" in command("pack", "train.jsonl", "-o", "out").out
    assert [line.split(":")[1] for line in (tmp_path / "out/left-out.txt").read_text().splitlines()] == ["2", "3"]


@pytest.mark.parametrize("is_repacked", [True, False])
def test_a_run_on_shards_shows_each_utterance_once_and_resumes_exactly(tmp_path, is_repacked):
    manifest = layouts.written(layouts.wenet_shards, tmp_path, layouts.clips(tmp_path, 30))
    if is_repacked:
        command("pack", manifest, "-o", "packed", "--shard-size", 5)
    settings = {"data.train": "packed/manifest.jsonl" if is_repacked else manifest, "data.slices": 2, "data.workers": 2}
    job = toy_job(tmp_path, settings)
    command("train", job, "--set", "output_dir=unbroken", "--set", "data.workers=0")
    for step in (5, 15):
        command("train", job, stop_at=step)
    command("train", job)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    # A shard of 5 makes 2 micro-batches, since none reaches into another.
    assert [(line["step"], line["utterances"]) for line in events(tmp_path / "run", "epoch")] == [
        (12, 30),
        (24, 30),
        (36, 30),
    ]


def test_a_packed_manifest_whose_lines_were_shuffled_still_fills_its_batches(tmp_path):
    job = toy_job(tmp_path, {"data.train": "packed", "train.epochs": 1})
    command("pack", "train.jsonl", "-o", "packed", "--shard-size", 6)
    edit_rows(tmp_path / "packed/manifest.jsonl", lambda rows: sorted(rows, key=lambda row: json.dumps(row["key"])))
    command("train", job)
    assert events(tmp_path / "run", "epoch")[0]["step"] == 8

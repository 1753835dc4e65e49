"""Limits bound time and memory, and damage to the cache is mended."""

import gzip
import json
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.audio import audio_io, ffmpeg
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.formats import json_stream as json_values
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import MAX_LINE_CHARACTERS, ManifestOptions, Reading
from accel_asr.data.utterance import Utterance
from accel_asr.training.setup import data as run_data
from tests.support import assert_identical, checked, command, refused, write_job
from tests.voice import talk


def write_bomb(path, start, unit, count):
    """Members of a gzip file may follow each other, so one is compressed and then repeated."""
    Path(path).write_bytes(gzip.compress(start) + gzip.compress(unit * 1_000_000, 1) * (count // 1_000_000))


@pytest.mark.parametrize(
    ("start", "unit", "count", "message"),
    [
        (b'[{"source": "a.wav", "target": [', b"{},", 10**8, "the row is over 1,000,000 characters"),
        (b'[{"source": "', b"a", 10**9, "the row is over 1,000,000 characters"),
        (b'{"source": "a.wav", "target": "a"}\n', b"\n", 10**9, "lines are blank"),
        (b"[", b"{},", 10**8, "reading stopped after"),
        (b'{"source": "a.wav", "target": "a"}\n', b"\xff\n", 10**8, "reading stopped after"),
    ],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_quickly(start, unit, count, message):
    write_bomb("bomb.json.gz", start, unit, count)
    started = time.process_time()
    assert any(message in problem["reason"] for problem in checked("bomb.json.gz")["problems"])
    assert time.process_time() - started < 20


def test_a_json_list_is_not_held_in_memory():
    write_bomb("bomb.json.gz", b'[{"source": "a.wav", "target": [', b"{},", 10**8)
    tracemalloc.start()
    try:
        refused("pack", "bomb.json.gz", "-o", "shards")
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=3), max_size=2)), st.sampled_from([None, 1]))
def test_a_json_list_gives_the_rows_that_json_does_wherever_its_blocks_end(rows, indent):
    (path := Path("rows.json")).write_text(json.dumps(rows, indent=indent))
    with mock.patch.object(json_values, "MAX_LINE_CHARACTERS", 200):
        found = list(jsonl.entries(path, Reading(ManifestOptions())))
    assert [json.loads(text) for _, text in found] == rows
    assert all("{" in path.read_text().split("\n")[line - 1] for line, _ in found)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_line_of_exactly_the_limit_is_read_and_a_longer_one_is_not(ending):
    row = '{"source": "a.wav", "target": "a"}'
    Path("a.jsonl").write_bytes((row.ljust(MAX_LINE_CHARACTERS) + ending).encode())
    assert len(read_manifest(Path("a.jsonl"))) == 1
    Path("a.jsonl").write_bytes((row.ljust(MAX_LINE_CHARACTERS + 1) + ending).encode())
    assert "over 1,000,000 characters" in refused("pack", "a.jsonl", "-o", "shards")


@pytest.mark.parametrize(
    "setting",
    [
        "decode.beam=1000000000",
        "model.layers=100000000",
        "model.width=1000000",
        "model.feed_forward=1000000000",
        "model.kernel=100000001",
        "augment.time_masks=1000000000",
        "train.accumulate=1000000000",
        "train.batches_per_step=1000000000",
        "seed=" + "[" * 5000,
    ],
    ids=lambda setting: setting[:30],
)
def test_an_absurd_number_is_refused_by_its_key(tmp_path, setting):
    assert setting.partition("=")[0] in refused("train", write_job(tmp_path), "--set", setting)


def test_a_model_that_no_machine_holds_is_refused_by_its_keys(tmp_path):
    assert "Lower model.width" in refused("train", write_job(tmp_path, {"model.width": 60_000, "model.layers": 1000}))


@pytest.mark.parametrize("text", ["a = " + "[" * 5000, "a." * 2000 + "a = 1", "seed = " + "9" * 5000], ids=len)
def test_a_job_that_python_could_not_hold_is_named(text):
    Path("job.toml").write_text(text)
    assert refused("train", "job.toml").startswith("Error: job.toml: ")


def test_any_zeroed_file_of_the_cache_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setattr(run_data, "_CACHED_FROM", 0)
    job = write_job(tmp_path, {"data.cache_dir": "cache", "data.valid": None, "train.epochs": None, "train.steps": 1})
    command("train", job, "--set", "output_dir=first")
    for number, pattern in enumerate(["rows.bin", "end.bin", "seconds.bin", "index.json", "selection-*/rows.bin"]):
        paths = list(Path("cache").glob(f"index-*/{pattern}"))
        assert paths
        for path in paths:
            path.write_bytes(bytes(path.stat().st_size))
        command("train", job, "--set", f"output_dir={number}x")
        assert_identical(tmp_path / f"{number}x", tmp_path / "first")


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_the_pieces_of_an_mp3_are_exact_and_quiet_and_cost_one_pass(capfd, rate):
    soundfile.write("long.mp3", np.tile(talk(5), rate * 12 // 16_000), rate)
    whole = audio_io.load(Utterance("", "long.mp3"), rate)
    with mock.patch.object(ffmpeg, "_Scan", wraps=ffmpeg._Scan) as scans:
        for offset in range(0, len(whole) // rate - 2, 2):
            piece = audio_io.load(Utterance("", "long.mp3", offset=offset, duration=2), rate)
            np.testing.assert_allclose(piece, whole[offset * rate :][: 2 * rate], atol=1e-4)
    assert scans.call_count == 1 and capfd.readouterr().err == ""


def test_an_mp3_that_was_replaced_is_scanned_again():
    for seconds in (9, 5):
        soundfile.write("a.mp3", talk(seconds, seconds), 16_000)
        piece = audio_io.load(Utterance("", "a.mp3", offset=3, duration=1), 16_000)
        np.testing.assert_allclose(piece, audio_io.load(Utterance("", "a.mp3"), 16_000)[48_000:64_000], atol=1e-4)

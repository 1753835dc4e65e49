import hashlib
import random
import shutil

import numpy as np
import pytest

from accel_asr.data.index.hashes import hash_of
from accel_asr.data.index.rows import Rows
from accel_asr.data.sampling.holdout import _number_recordings_by_key, choose_held_out
from accel_asr.job import DataSection
from accel_asr.job.source import JobSource
from accel_asr.models.migration import migrate
from scripts import tones
from tests.data.index.test_index import opened
from tests.support import assert_identical, command, edit_rows, write_job


def held_out(manifest, share, by, **keys):
    settings = DataSection.model_construct(hold_out=share, hold_out_by=by, **keys)
    rows = Rows([opened(manifest)])
    return [row for row, is_held in zip(rows, choose_held_out(rows, settings), strict=True) if is_held]


@pytest.mark.parametrize("by", ["speaker", "recording"])
def test_a_held_out_group_is_whole_and_never_the_dominant_one(tmp_path, by):
    manifest = tones.write_corpus(tmp_path / "m.jsonl", ["abc"] * 60)
    groups = [min(number // 3, 10) for number in range(60)]  # ten groups of 3 rows, and one of 30
    changes = [{"speaker": f"s{group}"} if by == "speaker" else {"source": f"m/{group}.wav"} for group in groups]
    edit_rows(manifest, lambda rows: list(map(dict.__or__, rows, changes)))
    held = [row.speaker if by == "speaker" else row.path.stem for row in held_out(manifest, 0.1, by)]
    assert [held.count(group) for group in set(held)] == [3, 3]
    assert not {"s10", "10"} & set(held)


@pytest.mark.parametrize("by", ["utterance", "speaker", "recording"])
def test_a_corpus_that_is_moved_and_shuffled_holds_out_the_same_rows(tmp_path, by):
    (tmp_path / "here").mkdir()
    manifest = tones.write_corpus(tmp_path / "here/m.jsonl", ["abc"] * 60)
    changes = [{"speaker": f"s{number % 20}", "source": f"m/{number // 2}.wav"} for number in range(60)]
    edit_rows(manifest, lambda rows: list(map(dict.__or__, rows, changes)))
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there") / "m.jsonl"
    edit_rows(moved, lambda rows: random.Random(0).sample(rows, len(rows)))
    keys = {row.key for row in held_out(manifest, 0.3, by)}
    assert len(keys) == 18
    assert {row.key for row in held_out(moved, 0.3, by)} == keys


def test_long_recordings_come_no_earlier_than_short_ones():
    sizes = np.tile([1, 50], 500)
    recordings = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    key_hashes = np.array([hash_of(f"key-{row}") for row in range(len(recordings))], np.uint64)
    first_hundred = np.unique(recordings[_number_recordings_by_key(recordings, key_hashes) < 100])
    assert len(first_hundred) == 100
    assert 35 <= np.count_nonzero(sizes[first_hundred] == 50) <= 65


def test_recordings_that_share_a_key_stay_apart():
    numbers = _number_recordings_by_key(np.array([9, 9, 4], np.uint64), np.array([1, 2, 1], np.uint64))
    assert numbers.tolist() == [0, 0, 1]


def test_a_run_that_holds_out_recordings_resumes_after_it_is_moved_with_its_data(tmp_path):
    (tmp_path / "here").mkdir()
    job = write_job(tmp_path / "here", {"data.valid": None, "data.hold_out": 0.3, "data.hold_out_by": "recording"})
    command("train", job, "--set", "output_dir=unbroken")
    command("train", job, stop_at=3)
    (tmp_path / "here").rename("there")
    command("resume", "--ckpt", "there/run")
    assert_identical(tmp_path / "there/run", tmp_path / "unbroken")


def test_a_run_of_the_first_release_keeps_the_recordings_that_their_paths_chose(tmp_path):
    stored_job = '[data]\nhold_out = 0.25\nhold_out_by = "recording"\n[model]\nfamily = "conformer"\n'
    order = migrate(JobSource(tmp_path / "job.toml", text=stored_job)).table["data"]["hold_out_order"]
    manifest = tones.write_corpus(tmp_path / "m.jsonl", ["abc"] * 20)
    paths = sorted((tmp_path / "m").iterdir(), key=lambda path: hashlib.sha256(bytes(path)).digest())
    assert {row.path for row in held_out(manifest, 0.25, "recording", hold_out_order=order)} == set(paths[:5])

import os
import pickle
import shutil
import time
from unittest import mock

import numpy as np
import pytest
import soundfile

from accel_asr.data.index import building, cache
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.selection import Selection
from accel_asr.training.setup import data as run_data
from scripts import bench_data, tones
from tests.data import layouts
from tests.support import TOY_CODE, assert_identical, command, edit_rows, events, refused, toy_job


def opened(path, trust=True):
    return cache.open_index(path, ManifestOptions(), trust, cache.cache_folder(None), print)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return bench_data.write_corpus(tmp_path_factory.mktemp("large"), 120_000)


def test_an_index_built_in_parallel_holds_the_manifests_rows(large):
    rows, wanted = Rows([opened(large)]), read_manifest(large)
    assert rows[::37] == wanted[::37] and pickle.loads(pickle.dumps(rows))[-1] == wanted[-1]
    np.testing.assert_allclose(rows.column("seconds"), [utterance.duration for utterance in wanted], atol=1e-4)
    assert np.count_nonzero(rows.column("rate")) == building.ALWAYS_MEASURED  # the others were trusted


def test_memory_stays_flat_over_epochs_with_workers(large):
    memory = list(bench_data.memory_by_epoch(Corpus.of(Rows([opened(large)])), 2))
    assert len(memory) == 3 and memory[-1] - memory[0] < 20e6  # as objects, the rows would take 80 MB in each worker


def test_the_sample_of_a_large_corpus_has_its_rarest_character_and_language(large, tmp_path):
    rare = [{"source": str(large.parent / "0.wav"), "target": text, "language": text} for text in "aé"]
    corpus = Corpus.of(Rows([opened(large), opened(layouts.lines(tmp_path / "rare.jsonl", rare))]))
    sample = corpus.sample()
    assert len(sample) < 100_000 and {utterance.language for utterance in sample} == {None, "a", "é"}


def test_a_row_is_representative_for_a_new_pair_of_a_known_letter_and_a_known_accent(large, tmp_path):
    texts = ["a e\u0301", "a e\u0301", "a\u0301 e"]
    rows = [{"source": str(large.parent / f"{n}.wav"), "target": text} for n, text in enumerate(texts)]
    assert opened(layouts.lines(tmp_path / "accents.jsonl", rows)).about.representative_rows == [0, 2]


def test_durations_that_fail_a_spot_check_and_source_len_are_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "ALWAYS_MEASURED", 0)
    soundfile.write("a.wav", np.zeros(8000), 8000)
    for fields, seconds in [({"duration": 1.04}, 1.04), ({"duration": 1000}, 1.0), ({"source_len": 90}, 1.0)]:
        rows = [{"source": source, "target": "a", **fields} for source in ("a.wav", "a.wav", "gone.wav")]
        index = opened(layouts.lines(tmp_path / "m.jsonl", rows))
        assert index.columns["seconds"].tolist() == [seconds] * 2 and [fault.line for fault, _ in index.faults()] == [3]


def test_a_file_far_longer_than_its_trusted_duration_is_named_and_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "ALWAYS_MEASURED", 0)
    job = toy_job(tmp_path, {"train.epochs": 1})
    edit_rows(
        tmp_path / "train.jsonl", lambda rows: [{**r, "duration": soundfile.info(r["source"]).duration} for r in rows]
    )
    soundfile.write("train/5.wav", np.full(160_000, 0.1), 16_000)
    assert "train.jsonl:6: train/5.wav lasts 10.00 s" in command("train", job).err
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 21
    command("train", job, "--set", "data.trust_duration=false", "--set", "output_dir=measured")
    assert events(tmp_path / "measured", "epoch")[0]["utterances"] == 22


@pytest.mark.parametrize("layout", [layouts.funasr, layouts.funasr_list, layouts.kaldi, layouts.sidecars])
def test_an_index_is_built_once_and_again_when_any_of_its_files_changes(tmp_path, layout):
    clips = layouts.clips(tmp_path)
    manifest = layouts.written(layout, tmp_path, clips)
    first = opened(manifest).folder
    assert opened(manifest).folder == first
    name = {"funasr": "train.jsonl", "funasr_list": "0.jsonl", "kaldi": "text", "sidecars": "wav/7-1-0000.txt"}
    path = tmp_path / layout.__name__ / name[layout.__name__]
    before, edited = (
        f'"{text}"' if path.suffix == ".jsonl" else text for text in (clips[0].text, "z" * len(clips[0].text))
    )
    path.write_text(path.read_text().replace(before, edited))
    assert set(opened(manifest).row(0).target) == {"z"} and not first.exists()


def test_a_damaged_index_is_built_again_and_only_unused_ones_are_cleared(tmp_path):
    first, second, third = (tones.write_corpus(tmp_path / f"{name}.jsonl", ["ab", "c"]) for name in "abc")
    (opened(first).folder / "seconds.bin").write_bytes(b"")
    in_use, unused = opened(first), opened(second).folder
    (mine := unused.with_name("mine")).mkdir()
    for folder in (in_use.folder, unused, mine):
        os.utime(folder, (time.time() - 40 * 86_400,) * 2)
    opened(third)
    assert len(in_use.columns["seconds"]) == 2 and in_use.folder.exists() and mine.exists() and not unused.exists()


def test_a_file_that_comes_back_joins_new_runs_and_leaves_a_resume_alone(tmp_path):
    job = toy_job(tmp_path)
    (tmp_path / "train/3.wav").rename("kept.wav")
    assert "1 with missing audio" in command("train", job, "--set", "output_dir=unbroken").out
    command("train", job, stop_at=3)
    (tmp_path / "kept.wav").rename("train/3.wav")
    assert "Left out" not in command("train", job, "--set", "output_dir=new").out
    with mock.patch.object(cache, "build_index", side_effect=AssertionError):
        command("resume", "--ckpt", "run", *TOY_CODE)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_the_selection_of_a_large_corpus_is_cached_and_follows_the_job(tmp_path, monkeypatch):
    job = toy_job(tmp_path, {"data.valid": None, "data.hold_out": 0.2, "data.cache_dir": "cache"})
    command("train", job, "--set", "output_dir=unkept")
    monkeypatch.setattr(run_data, "_MIN_CACHED_ROWS", 0)
    command("train", job, stop_at=2)
    with mock.patch.object(Selection, "filtered_by_model", side_effect=AssertionError):
        command("resume", "--ckpt", "run", "--set", "model.code_dir=.", stop_at=4)
    shutil.rmtree(tmp_path / "cache")
    command("resume", "--ckpt", "run", *TOY_CODE)
    assert_identical(tmp_path / "run", tmp_path / "unkept")
    command("train", job, "--set", "output_dir=other", "--set", "data.hold_out=0.5")
    assert events(tmp_path / "other", "epoch")[0]["utterances"] == 11


def test_a_run_stops_when_too_much_is_left_out_and_never_filters_what_it_scores(tmp_path):
    job = toy_job(tmp_path, {"train.epochs": 1})
    for number in range(6):
        (tmp_path / f"train/{number}.wav").write_text("") if number % 2 else (tmp_path / f"train/{number}.wav").unlink()
    message = refused("train", job)
    assert "6 of 22 utterances would be left out, which is over 20%" in message and "max_left_out = 0.28" in message
    assert "3 with missing audio, such as" in message and "3 with audio that cannot be read" in message
    command("train", job, "--set", "data.max_left_out=0.28")
    assert all(f"train/{number}.wav" in (tmp_path / "run/train.log").read_text() for number in range(6))
    (tmp_path / "valid/2.wav").unlink()
    assert "valid.jsonl:3: valid/2.wav does not exist" in refused("train", job, "--set", "output_dir=other")


def test_weights_slices_and_named_sets_train_and_resume_inside_a_slice(tmp_path):
    tones.write_corpus(tmp_path / "more.jsonl", tones.texts(12, 5))
    mixture = [{"path": "train.jsonl", "weight": 2}, {"path": "more.jsonl", "weight": 0.5}]
    sets = {"clean": "valid.jsonl", "seen": "more.jsonl"}
    scored = {"data.valid": sets, "data.test": sets, "data.allow_overlap": True}
    job = toy_job(tmp_path, {"data.train": mixture, "data.slices": 2, **scored})
    out = command("train", job, "--set", "output_dir=unbroken").out
    assert (
        "slice 2/2" in out
        and "(slice 0:00:00, epoch 0:00:00)" in out
        and "is in at least 12 training utterances" in out
    )
    for step in (3, 12, 25):
        command("train", job, stop_at=step)
    assert "data.slices changed" in refused("resume", "--ckpt", "run", *TOY_CODE, "--set", "data.slices=3")
    command("train", job)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert [line["utterances"] for line in events(tmp_path / "run", "epoch")] == [50] * 3
    assert [line["set"] for line in events(tmp_path / "run", "test")] == ["clean", "seen"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "a", "weight": 0}, "data.train.weight should be greater than 0"),
        ({"path": "a", "wieght": 2}, 'data.train has no key "wieght". Its keys are path, weight'),
        ({"weight": 2}, "data.train.path is required"),
    ],
)
def test_a_bad_entry_of_a_mixture_is_named(tmp_path, entry, message):
    assert message in refused("train", toy_job(tmp_path, {"data.train": [entry]}))

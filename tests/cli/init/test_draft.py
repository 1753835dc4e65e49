import shutil
import tomllib
from pathlib import Path

import pytest

from accel_asr.cli.init.suggestions import _name_sets
from accel_asr.data.manifests import read_manifest
from scripts import tones
from tests.data import layouts
from tests.support import SHARED, checked, command, events, needs_shared_data, refused


def drafted(folder, *arguments):
    command("init", *arguments)
    return tomllib.loads((folder / "job.toml").read_text())


@needs_shared_data
def test_the_common_voice_folder_trains_with_no_editing(tmp_path):
    data = drafted(tmp_path, SHARED / "formats/commonvoice")["data"]
    assert data["train"].endswith("tw/train.tsv") and data["test"].endswith("tw/test.tsv") and "valid" not in data
    command("train", "job.toml", "--set", "train.steps=1", "--set", "decode.method=greedy")
    run = tmp_path / "runs/commonvoice"
    assert [events(run, name)[0]["utterances"] for name in ("valid", "test")] == [20, 20]


@pytest.mark.parametrize("layout", [*layouts.UNPACKED, layouts.wenet_shards])
def test_each_layout_gives_a_job_that_passes_its_check(tmp_path, layout):
    manifest = layouts.written(layout, tmp_path, layouts.clips(tmp_path))
    data = drafted(tmp_path, manifest)["data"]
    report = checked("job.toml", "--quick")
    assert (
        report["utterances"] == 14 and not report["problems"] and report["sets"]["valid"]["utterances"] in range(1, 5)
    )
    assert data.get("hold_out_by") == ("speaker" if layout is layouts.kaldi else None)


def test_splits_are_kept_and_overlapping_ones_are_not_trained_on(tmp_path):
    for seed, name in enumerate(["fit", "dev-clean", "dev-other", "test"]):
        tones.write_corpus(tmp_path / f"corpus/{name}.jsonl", tones.texts(8, seed))
    both = [(tmp_path / f"corpus/{name}.jsonl").read_text() for name in ("fit", "dev-clean")]
    (tmp_path / "corpus/train.jsonl").write_text("".join(both).replace('"key"', '"old"'))
    valid = {"dev-clean": "corpus/dev-clean.jsonl", "dev-other": "corpus/dev-other.jsonl"}
    assert drafted(tmp_path, "corpus")["data"] == {
        "train": "corpus/fit.jsonl",
        "valid": valid,
        "test": "corpus/test.jsonl",
    }
    assert "is not overwritten" in refused("init", "corpus")
    (tmp_path / "job.toml").unlink()
    assert drafted(tmp_path, "corpus/train.jsonl")["data"]["valid"] == valid, "training leaves their rows out"
    (tmp_path / "job.toml").unlink()
    (tmp_path / "corpus/dev-clean.jsonl").write_text("".join(both))
    assert drafted(tmp_path, "corpus/train.jsonl")["data"]["valid"] == "corpus/dev-other.jsonl"


def test_sets_with_the_same_name_all_get_into_the_job():
    paths = [Path(f"{folder}/{name}") for name in ("dev", "dev.jsonl") for folder in "abc"]
    assert list(_name_sets(paths).values()) == paths


@pytest.mark.parametrize("layout", [layouts.nemo, layouts.wenet_shards])
def test_the_folder_that_a_recipe_ran_in_becomes_the_audio_root(tmp_path, layout):
    manifest = layouts.written(layout, tmp_path, layouts.clips(tmp_path))
    (deeper := manifest.parent / "data/all").mkdir(parents=True)
    job = drafted(tmp_path, shutil.move(manifest, deeper), "--set", "train.steps=3", "--set", "data.cache_dir=mine")
    assert (job["data"]["audio_root"], job["data"]["cache_dir"], job["train"]) == (
        layout.__name__,
        "mine",
        {"steps": 3},
    )
    assert checked("job.toml")["utterances"] == 14


@pytest.mark.parametrize("how", ["column", "folders of a manifest", "nested folders"])
def test_splits_inside_one_manifest_or_folder_are_kept_and_move_with_the_run(tmp_path, how):
    clips, rows, home = layouts.clips(tmp_path), [("file_name", "text", "Split")], tmp_path / "home"
    for split, some in {"train": clips[:9], "dev": clips[9:12], "testset": clips[12:]}.items():
        for clip, path in layouts.files(home / "corpus", some, "wav" if how == "column" else f"en/{split}"):
            rows.append((path, clip.text, split * (how == "column")))
            if how == "nested folders":
                (home / "corpus" / path).with_suffix(".txt").write_text(clip.text)
    if how == "nested folders":
        (home / "corpus/de").mkdir()
    else:
        layouts.table(home / "corpus/metadata.csv", rows)
    command("init", "home/corpus", "-o", "home/job.toml", "--set", "train.steps=2", "--set", "decode.method=greedy")
    command("train", "home/job.toml", stop_at=1)
    run = home.rename(tmp_path / "moved") / "runs/corpus"
    assert "9 utterances" in command("resume", "--ckpt", run).out
    assert [events(run, name)[0]["utterances"] for name in ("valid", "test")] == [3, 2]


def test_a_name_that_only_looks_like_a_split_loses_no_data(tmp_path):
    clips = layouts.clips(tmp_path)
    for name, some in {"train_station": clips[:5], "airport": clips[5:]}.items():
        (tmp_path / "places" / name).mkdir(parents=True)
        layouts.sidecars(tmp_path / "places" / name, some)
    assert drafted(tmp_path, "places")["data"]["train"] == "places"
    (tmp_path / "calls").mkdir()
    for name, clip in zip(["train-00000", "train-00001", "dev-00000"], clips, strict=False):
        layouts.shard(tmp_path / f"calls/2024-{name}.tar", [("a.txt", b"a"), ("a.wav", clip.content())])
    layouts.table(tmp_path / "calls/more.csv", [("audio", "text")])
    out = command("init", "calls", "-o", "calls.toml").out
    assert 'train = "calls/2024-train-*.tar"' in out and "these are not used: more.csv" in out


def test_whisper_gets_the_language_and_a_token_for_one_that_it_lacks(tmp_path):
    manifest = layouts.written(layouts.common_voice, tmp_path, layouts.clips(tmp_path))
    model = drafted(tmp_path, manifest, "--family", "Whisper", "--pretrained", "me/mine")["model"]
    assert model == {"family": "whisper", "pretrained": "me/mine", "language": "tw", "borrow_language": {"tw": "sw"}}
    assert "--family is one of" in refused("init", manifest, "--family", "wisper", "-o", "other.toml")


def marked_table(path, marks):
    tones.write_corpus(path.with_suffix(".jsonl"), tones.texts(len(marks), 0))
    rows = [
        (utterance.source, utterance.target, mark)
        for utterance, mark in zip(read_manifest(path.with_suffix(".jsonl")), marks, strict=True)
    ]
    path.with_suffix(".jsonl").unlink()
    layouts.table(path, [("audio", "text", "split"), *rows])


@pytest.mark.parametrize("name", ["all.csv", "training_data.csv", "test_run.csv", "training_data/metadata.csv"])
def test_the_rows_own_splits_count_whatever_the_name_and_an_unknown_one_is_not_trained_on(tmp_path, name):
    marked_table(tmp_path / name, ["train"] * 8 + ["holdout", "val", "val", "test"])
    given = name.removesuffix("/metadata.csv")
    assert "1 with a split that is not" in command("init", given).out
    data = tomllib.loads((tmp_path / "job.toml").read_text())["data"]
    assert data == {split: f"{given}#{split}" for split in ("train", "valid", "test")}
    report = checked("job.toml", "--quick")
    assert [figures["utterances"] for figures in report["sets"].values()] == [8, 2, 1]
    assert [(problem["line"], "holdout" in problem["reason"]) for problem in report["problems"]] == [(10, True)]


def test_a_manifest_beside_a_folders_own_is_named(tmp_path):
    marked_table(tmp_path / "corpus/metadata.csv", [""] * 4)
    marked_table(tmp_path / "corpus/test.csv", [""] * 2)
    assert "these are not used: test.csv" in command("init", "corpus").out

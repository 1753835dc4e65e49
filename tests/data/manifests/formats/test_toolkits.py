"""The files of Lhotse, NeMo, SpeechBrain and Hugging Face's datasets."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import audio_io
from accel_asr.data.index import cache
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from tests.data import layouts
from tests.support import checked

RATE = 8000
STEPS = np.random.default_rng(0).integers(-3000, 3000, 4 * RATE).astype(np.int16)
WAVE = STEPS.astype(np.float32) / 32768


def indexed(name, **options):
    return list(
        Rows(
            [cache.open_index(Path(name).absolute(), ManifestOptions(**options), True, cache.cache_folder(None), print)]
        )
    )


def flac():
    content = io.BytesIO()
    soundfile.write(content, STEPS, RATE, format="FLAC")
    return content.getvalue()


def cut(start, said, **recording):
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    supervisions = [{"id": name, "start": at - start, "duration": 2, "text": name} for name, at in said.items()]
    recording = {"id": "a", "sources": [source], "duration": 4, **recording}
    return {"id": f"c{start}", "start": start, "duration": 1.5, "channel": 0} | {
        "supervisions": supervisions,
        "recording": recording,
    }


def test_a_supervision_that_several_cuts_share_is_read_once_and_whole():
    soundfile.write("a.wav", STEPS, RATE)
    cuts = [cut(0, {"s1": 0}), cut(1.5, {"s1": 0, "s2": 2}), cut(3, {"s2": 2})]
    rows = indexed(layouts.lines(Path("cuts.jsonl"), cuts))
    assert [(row.key, row.offset, row.duration) for row in rows] == [("s1", 0, 2), ("s2", 2, 2)]
    with pytest.raises(UserError, match='the key "s1" is also on line 1'):
        indexed(layouts.lines(Path("other.jsonl"), [cut(0, {"s1": 0}), cut(2, {"s1": 2})]))


def test_cuts_whose_times_are_not_the_files_are_left_out_by_name():
    soundfile.write("a.wav", STEPS, RATE)
    faster = cut(0, {"s1_sp1.1": 0}, transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}])
    report = checked(layouts.lines(Path("cuts.jsonl"), [cut(0, {"s1": 0}), faster, cut(0, {"s2": -1, "s3": 3})]))
    reasons = [problem["reason"] for problem in report["problems"]]
    assert report["utterances"] == 1 and len(reasons) == 3
    assert "by Speed" in reasons[0] and all("reaches outside its recording" in reason for reason in reasons[1:])


@pytest.mark.parametrize("manifest", ["tarred_audio_manifest.json", "sharded_manifests/manifest_0.json"])
def test_nemos_tarred_audio_is_read_from_its_tars(manifest):
    layouts.shard(Path("audio_0.tar"), [("_data_a.flac", flac())])
    layouts.shard(Path("audio_1.tar"), [("_data_b.flac", flac())])
    rows = [
        {"audio_filepath": "_data_a.flac", "duration": 4},
        {"audio_filepath": "_data_b.wav", "offset": 0, "duration": 1, "shard_id": 1},
        {"audio_filepath": "_data_b-sub1.wav", "offset": 2, "duration": 1, "shard_id": 1},
        {"audio_filepath": "_data_c.wav", "duration": 1, "shard_id": 1},
        {"audio_filepath": "_data_d.wav", "duration": 1, "shard_id": 2},
    ]
    Path(manifest).parent.mkdir(exist_ok=True)
    layouts.lines(Path(manifest), [row | {"text": "a"} for row in rows])
    waves = [audio_io.load(row, RATE).tolist() for row in indexed(manifest)]
    assert waves == [WAVE.tolist(), WAVE[:RATE].tolist(), WAVE[2 * RATE : 3 * RATE].tolist()]
    reasons = [problem["reason"] for problem in checked(manifest, "--clean", "clean.jsonl")["problems"]]
    assert [audio_io.load(row, RATE).tolist() for row in indexed("clean.jsonl")] == waves
    assert reasons == [
        "_data_c.wav is not in audio_1.tar.",
        "_data_d.wav should be in audio_2.tar, which does not exist.",
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"audio": {"array": WAVE.tolist(), "sampling_rate": RATE}},
        {"audio": {"path": "/gone/a.wav", "array": WAVE.tolist(), "sampling_rate": RATE}},
        {"audio": {"array": STEPS.tolist(), "sampling_rate": RATE}},
        {"audio": {"array": [WAVE.tolist()] * 2, "sampling_rate": RATE}},
        {"audio": {"bytes": flac(), "array": None, "path": "a.flac"}},
        {"audio": [{"bytes": flac(), "path": "a.flac"}]},
        {"audio": WAVE.tolist(), "sample_rate": RATE},
        {"array": WAVE.tolist(), "sampling_rate": RATE},
    ],
)
def test_parquet_may_hold_samples_and_their_rate(row):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([row | {"text": "a"}]), "data.parquet")
    (utterance,) = indexed("data.parquet")
    assert audio_io.load(utterance, RATE).tolist() == WAVE.tolist()


def test_a_parquet_row_with_several_files_is_refused():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([{"audio": [flac(), flac()], "text": "a"}]), "data.parquet")
    assert "has 2 audio files" in checked("data.parquet")["problems"][0]["reason"]


def test_the_folder_of_nemos_buckets_gives_the_rows_of_all():
    for name in "ab":
        (bucket := Path(f"tarred/bucket_{name}")).mkdir(parents=True)
        layouts.shard(bucket / "audio_0.tar", [(f"{name}.flac", flac())])
        row = {"audio_filepath": f"{name}.flac", "duration": 4, "text": name, "shard_id": 0}
        layouts.lines(bucket / "tarred_audio_manifest.json", [row])
    assert [row.target for row in indexed("tarred")] == ["a", "b"]


def test_samples_without_their_rate_or_with_ragged_channels_are_refused():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = [
        {"array": [[0.1, 0.2]], "sampling_rate": None},
        {"array": [[0.1], [0.1, 0.2]], "sampling_rate": RATE},
        None,
    ]
    parquet.write_table(pyarrow.Table.from_pylist([{"audio": cell, "text": "a"} for cell in cells]), "data.parquet")
    reasons = [problem["reason"] for problem in checked("data.parquet")["problems"]]
    assert len(reasons) == 3 and all(map(str.__contains__, reasons, ["sampling_rate", "each channel", "no audio"]))


@pytest.mark.parametrize("indent", [None, 2])
def test_speechbrains_json_is_read_by_id_with_its_data_root(indent):
    Path("corpus").mkdir()
    soundfile.write("corpus/a.wav", STEPS, RATE)
    rows = {
        "a": {"wav": "{data_root}/a.wav", "length": 4.0, "words": "all"},
        "b": {"wav": {"file": "{data_root}/a.wav", "start": RATE, "stop": 3 * RATE}, "wrd": "some", "spk_id": "s"},
    }
    Path("data.json").write_text(json.dumps(rows, indent=indent))
    utterances = read_manifest(Path("data.json"), ManifestOptions(audio_root=Path("corpus")))
    described = [(row.key, row.path, row.target, row.offset, row.duration) for row in utterances]
    assert described == [("a", Path("corpus/a.wav"), "all", None, 4), ("b", Path("corpus/a.wav"), "some", 1, 2)]
    assert [row.line for row in utterances] == ([2, 7] if indent else [1, 1])
    assert f'set data.audio_root = "{Path.cwd() / "corpus"}"' in checked("data.json")["problems"][0]["reason"]


def test_rows_may_take_several_lines_and_a_broken_file_gets_one_message():
    rows = [{"audio": {"path": f"{name}.wav"}, "text": name} for name in "ab"]
    Path("a.json").write_text("\n".join(json.dumps(row, indent=2) for row in rows))
    assert [row.target for row in read_manifest(Path("a.json"))] == ["a", "b"]
    Path("b.json").write_text(json.dumps({"a": {"wav": "a.wav", "words": "a"}}, indent=2).replace('",', '"'))
    assert [problem["line"] for problem in checked("b.json")["problems"]] == [4]

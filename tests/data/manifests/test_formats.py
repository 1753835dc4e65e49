import json

import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from tests.data import layouts
from tests.support import SHARED, TOY_CODE, checked, command, events, losses, needs_shared_data, refused, toy_job

SAMPLES = SHARED / "formats"


def test_the_same_utterances_in_each_unpacked_layout_give_the_same_batches(tmp_path):
    clips, results = layouts.clips(tmp_path), {}
    for layout in layouts.UNPACKED:
        manifest, run = layouts.written(layout, tmp_path, clips), tmp_path / f"run-{layout.__name__}"
        settings = {"data.train": manifest, "data.valid": None, "output_dir": run, "train.epochs": 2}
        out = command("train", toy_job(tmp_path, {**settings, "data.batch_size": None, "data.batch_seconds": 2.0})).out
        assert "Left out" not in out and events(run, "epoch")[0]["utterances"] == len(clips), layout.__name__
        results[layout.__name__] = losses(run)
    assert results == dict.fromkeys(results, results["funasr"])


@pytest.mark.parametrize("layout", [layouts.kaldi, layouts.parquet, layouts.sidecars, layouts.wenet_shards])
def test_evaluate_takes_any_layout(finished, tmp_path, layout):
    clips = layouts.clips(tmp_path / "clips")
    results = [
        json.loads(command("evaluate", "run", layouts.written(written_layout, tmp_path, clips), "--json").out)
        for written_layout in (layouts.funasr, layout)
    ]
    results[1]["by_speaker"] = {}  # only some layouts name them
    assert results[0] == results[1] and results[0]["utterances"] == len(clips)


def test_crlf_in_segments_is_accepted_and_both_lines_of_a_duplicate_key_are_named(tmp_path):
    folder = layouts.written(layouts.kaldi, tmp_path, layouts.clips(tmp_path))
    clean = read_manifest(folder)
    for name in ("segments", "text", "wav.scp", "utt2spk"):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert read_manifest(folder) == read_manifest(folder / "text") == clean and clean[1].speaker == "s1"

    with (folder / "segments").open("a") as file:
        file.write("7-1-0002 r 0 1\r\n")
    job = toy_job(tmp_path, {"data.train": folder})
    assert 'segments:15: the key "7-1-0002" is also on line 3' in refused("train", job)
    layouts.lines(
        tmp_path / "twice.jsonl", [{"key": key, "source": "tones/0.wav", "target": "a"} for key in (1, 2, "1")]
    )
    assert 'twice.jsonl:3: the key "1" is also on line 1' in refused("train", job, "--set", "data.train=twice.jsonl")


def test_a_pipe_runs_only_if_the_job_allows_it_and_never_for_a_model_that_evaluates(tmp_path):
    clips = layouts.clips(tmp_path)
    (folder := tmp_path / "kaldi").mkdir()
    commands = [f"{clip.key} touch ran && cat {path} |" for clip, path in layouts.files(folder, clips)]
    layouts.lines(folder / "wav.scp", commands)
    layouts.lines(folder / "text", [f"{clip.key} {clip.text}" for clip in clips])
    job = toy_job(tmp_path, {"data.train": folder, "train.epochs": 1})
    for arguments in (("train", job), ("init", folder, "-o", "new.toml"), ("pack", folder, "-o", "out")):
        assert "wav.scp:1: the audio is the shell command" in refused(*arguments)
    assert len(checked(folder)["problems"]) == len(clips) and not (folder / "ran").exists()

    command("train", job, "--set", "data.allow_pipes=true")
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == len(clips) and (folder / "ran").exists()
    assert "data.allow_pipes" in refused("evaluate", "run", folder, *TOY_CODE)
    command("evaluate", "run", folder, *TOY_CODE, "--set", "data.allow_pipes=true")


def test_files_that_are_elsewhere_get_the_setting_that_finds_them(tmp_path):
    manifest = layouts.written(layouts.nemo, tmp_path, layouts.clips(tmp_path))
    (deeper := manifest.parent / "data/train").mkdir(parents=True)
    job = toy_job(tmp_path, {"data.train": manifest.rename(deeper / manifest.name), "data.valid": None})
    message = refused("train", job)
    assert f"manifest.json:1: wav/7-1-0000.wav does not exist (looked for {deeper}/wav/7-1-0000.wav)" in message
    assert f'set data.audio_root = "{manifest.parent}"' in message
    command("train", job, "--set", f"data.audio_root={manifest.parent}")


def test_lhotse_picks_the_channel_and_names_cuts_that_only_it_can_make(tmp_path):
    soundfile.write("a.wav", np.stack([np.zeros(8000), np.full(8000, 0.5)], 1), 8000)
    recording = {"sources": [{"type": "file", "channels": [4, 5], "source": "a.wav"}]}
    said = {"id": "u", "start": 0.25, "duration": 0.5, "text": "a", "custom": {"mood": "glad"}}
    cut = {"id": "c", "start": 0.25, "channel": 5, "supervisions": [said], "recording": recording}
    padded = {"tracks": [{"cut": cut, "type": "MonoCut"}, {"cut": {"id": "p"}, "type": "PaddingCut"}]}
    faster = {**cut, "recording": {**recording, "transforms": [{"name": "Speed"}]}}
    (row,) = read_manifest(layouts.lines(tmp_path / "cuts.jsonl", [padded]))
    assert (row.offset, row.extra) == (0.5, {"mood": "glad"}) and audio_io.load(row, 8000).tolist() == [0.5] * 4000

    both = {**cut, "channel": [4, 5], "supervisions": [{**said, "channel": 5}, {**said, "id": "v", "channel": [4, 5]}]}
    assert [row.channel for row in read_manifest(layouts.lines(tmp_path / "cuts.jsonl", [both]))] == [1, None]

    rows = [cut, {"tracks": [{"cut": cut}] * 2}, faster, {**cut, "supervisions": []}, {"supervisions": 3}]
    report = checked(layouts.lines(tmp_path / "cuts.jsonl", rows))
    reasons = [problem["reason"] for problem in report["problems"]]
    assert report["utterances"] == 1 and [problem["line"] for problem in report["problems"]] == [2, 3, 4, 5]
    assert all(map(str.__contains__, reasons, ["mixes 2 tracks", "by Speed", "no supervision", "not a Lhotse cut"]))


def test_a_folder_names_what_has_no_partner_and_keeps_splits_apart(tmp_path):
    folder = layouts.written(layouts.sidecars, tmp_path, layouts.clips(tmp_path))
    (folder / "wav/7-1-0000.txt").unlink()
    (folder / "wav/7-1-0001.wav").unlink()
    (folder / "wav/7-1-0003.lab").write_text("another")
    report = checked(folder)
    assert [problem["file"].rpartition("/")[2] for problem in report["problems"]] == [
        "7-1-0000.wav",
        "7-1-0001.lab",
        "7-1-0003.lab",
    ]
    assert report["utterances"] == 11
    (folder / "more/test").mkdir(parents=True)
    (folder / "more/test/a.txt").write_text("0 46797 She had")
    assert "more/test/a.txt" in checked(folder)["problems"][0]["file"]
    (folder / "more/test/a.phn").touch()  # as in TIMIT
    (folder / "wav/7-1-0004.wav").rename(folder / "more/test/a.wav")
    with pytest.raises(UserError, match="several splits"):
        read_manifest(folder)
    (folder / "wav/7-1-0003.lab").unlink()
    assert [row.target for row in read_manifest(folder.with_name("sidecars#test"))] == ["She had"]


def test_a_folder_that_could_mean_several_things_is_refused_even_after_it_was_indexed(tmp_path):
    manifest = layouts.written(layouts.funasr, tmp_path, layouts.clips(tmp_path))
    folder, job = manifest.parent, toy_job(tmp_path, {"data.train": manifest.parent, "train.epochs": 1})
    layouts.table(folder / "speakers.csv", [("name", "age"), ("Ann", 3)])
    command("train", job)
    layouts.table(folder / "more.csv", [("audio", "text"), ("wav/7-1-0000.wav", "a")])
    assert "several manifests" in refused("train", job, "--set", "output_dir=other")
    (folder / "wav/7-1-0000.txt").write_text("a")
    assert "and audio with transcripts beside it" in refused("train", job, "--set", "output_dir=other")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.tar.gz", b"x", "Unpack it"),
        ("a.tar", b"x" * 2000, "uncompressed tar shard"),
        ("a.jsonl.gz", b"x", "cannot read the manifest"),
        ("a.json", b'[{"wav": "a.wav", "txt": "a"},\n{"wav": ', r"a\.json:2: this is not JSON"),
        ("a.list", b"a.list\n", "names itself"),
        ("a.list", b"https://example.invalid/a.tar\n", r"a\.list:1: .* is a URL"),
        ("wav.scp", b"a a.wav\n", "no file text beside it"),
        ("a.txt", b"some prose\n", "format is not known"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path / name)


@pytest.mark.parametrize("share", [0.5, 0.0])
def test_a_shard_that_is_cut_short_is_refused(tmp_path, share):
    clip = layouts.clips(tmp_path)[0]
    path = layouts.shard(tmp_path / "a.tar", [("a.txt", b"a"), ("a.wav", clip.content()), ("b.txt", b"b")])
    blocks = -(-len(clip.content()) // 512)
    path.write_bytes(path.read_bytes()[: 512 * (3 + blocks - int(share * blocks))])
    with pytest.raises(UserError, match="uncompressed tar shard"):
        read_manifest(path)


@needs_shared_data
@pytest.mark.parametrize(
    ("sample", "root", "utterances", "reason"),
    [
        ("audio/original", None, 3, "no .txt, .lab, .srt or .vtt file"),
        ("audio/derived", None, 0, "no audio with a .txt, .lab, .srt or .vtt file"),
        ("commonvoice/tw", None, 225, None),
        ("commonvoice/tw/dev.tsv", None, 0, "no utterances"),
        ("funasr/train.jsonl", None, 0, "is a URL"),
        ("funasr/val_wav.scp", None, 0, "is a URL"),
        ("hf_audiofolder", None, 6, None),
        ("kaldi/ami_segments", None, 2, None),
        ("kaldi/mini_librispeech", None, 0, "shell command"),
        ("lhotse/cuts.jsonl.gz", None, 4, None),
        ("lhotse/cuts_trimmed.jsonl", None, 4, None),
        ("lhotse/test/fixtures/ami/cuts.json", "lhotse", 2, None),
        ("lhotse/test/fixtures/ljspeech/cuts.json", "lhotse", 2, None),
        ("lhotse/test/fixtures/ami/ES2011a_sups.jsonl.gz", None, 0, "without their recordings"),
        ("lhotse/test/fixtures/lsmix/cuts.000000.jsonl.gz", None, 0, "save_audios"),
        ("lhotse/test/fixtures/mini_librispeech/lhotse", None, 0, "shell command"),
        ("nemo/manifest.json", None, 3, None),
        ("wenet/test/resources/dataset", "wenet", 2, None),
        ("wenet/test/resources/dataset/data.list", "wenet", 2, None),
        ("wenet/test/resources/dataset/data.list", None, 0, "set data.audio_root"),
        ("wenet/test/resources/dataset/data.shards.list", "wenet", 2, None),
        ("wenet/test/resources/dataset/data.shards.list", None, 0, "set data.audio_root"),
    ],
)
def test_each_sample_loads_or_is_refused_for_its_reason(sample, root, utterances, reason):
    report = checked(SAMPLES / sample, *(["--set", f"data.audio_root={SAMPLES / root}"] if root else []))
    assert report["utterances"] == utterances and bool(report["problems"]) == bool(reason), report["problems"][:3]
    assert all(reason in problem["reason"] for problem in report["problems"])


@needs_shared_data
def test_lhotses_cuts_are_what_it_trims_them_to_and_exports_to_kaldi():
    cuts, trimmed, kaldi = (
        [
            (row.key, row.target, row.speaker, audio_io.load(row, 16_000).tolist())
            for row in read_manifest(SAMPLES / name)
        ]
        for name in ("lhotse/cuts.jsonl.gz", "lhotse/cuts_trimmed.jsonl", "kaldi/ami_segments")
    )
    assert cuts == trimmed and cuts[2:] == kaldi
    assert len(read_manifest(SAMPLES / "kaldi/mini_librispeech", ManifestOptions(allow_pipes=True))) == 38

import json
import signal
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import accel_asr
from accel_asr.inference.batch_decoding import BatchDecoder
from accel_asr.inference.labelling.clips import cut_speech
from accel_asr.inference.labelling.filters import Dropped, reason_to_drop
from accel_asr.inference.labelling.journal import open_journal
from accel_asr.models.transcript import Transcript
from scripts import tones
from tests import voice
from tests.support import checked, command, read_rows, refused, sets

SPOKEN = ["abc de", "bad cab", "a " * 11 + "a", "dec"]


@pytest.fixture
def cues(tmp_path, tones_are_speech):
    """A recording that ends with silence, and then four seconds of a loud hum."""
    path = tmp_path / "raw/day 1/talk.wav"
    cues = tones.write_recording(path, SPOKEN, [3.0] * 4)
    hum = 0.6 * np.sin(np.arange(64_000) / 20)
    soundfile.write(
        path,
        np.concatenate([soundfile.read(path)[0], np.zeros(16_384 - soundfile.info(path).frames % 512), hum]),
        16_000,
    )
    return cues


def label(model, *arguments, output="labelled.jsonl"):
    return json.loads(command("label", model, *arguments, "-o", output, "--json").out)


def test_it_labels_the_speech_and_accounts_for_every_second(listener, cues):
    Path("raw/broken.wav").write_text("no audio")
    result = label(listener, "raw", "raw/day 1/talk.wav")
    rows = read_rows("labelled.jsonl")
    assert [(row["key"], row["target"]) for row in rows] == [
        ("talk-0001", "abc de"),
        ("talk-0002", "bad cab"),
        ("talk-0003", "dec"),
    ]
    for row, (start, end, _) in zip(rows, [*cues[:2], cues[3]], strict=True):
        assert start - 0.5 < row["offset"] < start and end < row["offset"] + row["duration"] < end + 0.5
        assert row["labelled_by"].startswith(str(listener)) and 0.5 < row["confidence"] <= 1
    dropped = result["dropped_seconds"]
    assert dropped["music_or_noise"] == pytest.approx(4, abs=1) and dropped["repetition_loops"] == pytest.approx(
        2.9, abs=0.3
    )
    assert result["seconds"] + sum(dropped.values()) == pytest.approx(
        soundfile.info("raw/day 1/talk.wav").duration, abs=0.01
    )
    assert len(result["unusable"]) == 1 and "broken.wav" in result["unusable"][0]
    assert not checked("labelled.jsonl")["problems"]

    # Another threshold needs no decoding.
    threshold = sorted(row["confidence"] for row in rows)[0] + 0.001
    with mock.patch.object(BatchDecoder, "decode", side_effect=AssertionError):
        out = command("label", listener, "raw", "-o", "labelled.jsonl", "--min-confidence", threshold).out
    surer = [row["target"] for row in rows if row["confidence"] > threshold]
    assert [row["target"] for row in read_rows("labelled.jsonl")] == surer
    assert "model-labelled" in out and f"low confidence, under {threshold:g}" in out and "broken.wav" in out


def test_after_a_stop_it_decodes_only_the_rest_and_writes_the_same_file(listener, cues):
    one_by_one = sets({"data.batch_size": 1})
    label(listener, "raw", *one_by_one, output="unbroken.jsonl")
    decode, calls = BatchDecoder.decode, []

    def counted(decoder, batch):
        calls.append(batch.rows)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return decode(decoder, batch)

    with mock.patch.object(BatchDecoder, "decode", counted):
        assert (
            "Run the same command"
            in command("label", listener, "raw", "-o", "labelled.jsonl", *one_by_one, expect=75).err
        )
        assert not Path("labelled.jsonl").exists()
        with Path("labelled.jsonl.journal").open("a") as journal:
            journal.write('\n["a line that a kill cut sh')
        label(listener, "raw", *one_by_one)
        assert len(calls) == 5 and Path("labelled.jsonl").read_bytes() == Path("unbroken.jsonl").read_bytes()

        label(listener, "raw", *one_by_one, "--set", "decode.method=beam")
        assert len(calls) == 9, "other settings are decoded anew"
        tones.write_recording(Path("raw/day 1/talk.wav"), ["ace"], [1.0])
        label(listener, "raw", *one_by_one)
        assert [row["target"] for row in read_rows("labelled.jsonl")] == ["ace"], "and so is audio that was replaced"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", '{"audio_filepath": "clips/0.wav"}\n{"source": "clips/1.wav", "target": null}'),
        ("rows.csv", "\ufeffMy recordings\r\nId;Audio;Speaker\r\n1;clips/0.wav;a\r\n;;\r\n2;clips/1.wav;b\r\n"),
        ("rows.csv", "audio,text\nclips/0.wav,\nclips/1.wav\n"),
        ("rows.csv", '\ufeffAudio,\r\n"0.wav",\r\n\r\n1.wav,\r\n'),
        ("files.txt", "clips/0.wav\nclips\\1.wav\n"),
        ("wav.scp", "a clips/0.wav\nb clips/1.wav\n"),
        ("shard.tar", None),
    ],
)
def test_a_manifest_needs_no_text_and_training_on_it_points_to_label(listener, tones_are_speech, name, content):
    tones.write_corpus(Path("clips.jsonl"), ["abc", "de"]).unlink()
    if content is None:
        with tarfile.open(name, "w") as shard:
            shard.add("clips")
    else:
        Path(name).write_bytes(content.encode())
    assert accel_asr.label(listener, name, "out/labelled.jsonl").unusable == []
    assert [row["target"] for row in read_rows("out/labelled.jsonl")] == ["abc", "de"]
    assert not checked("out/labelled.jsonl")["problems"]
    assert "accel-asr label MODEL" in command("check", name, expect=2).text


def test_the_real_detector_finds_a_voice_and_a_decoder_that_runs_on_is_dropped(tiny):
    soundfile.write("talk.wav", np.concatenate([voice.hiss(3), voice.talk(1), voice.hiss(3)]), voice.RATE)
    result = label(tiny["whisper-30"], "talk.wav", "--set", "model.language=en")
    dropped = result["dropped_seconds"]
    assert result["utterances"] == 0 and dropped["silence"] == pytest.approx(5.2, abs=0.3)
    assert dropped["repetition_loops"] + dropped["music_or_noise"] == pytest.approx(1.8, abs=0.3)


def test_what_it_refuses(listener, cues):
    Path("empty").mkdir()
    assert "typo.wav does not exist" in refused("label", listener, "typo.wav", "-o", "a.jsonl")
    assert "holds no audio" in refused("label", listener, "empty", "-o", "a.jsonl")
    assert "from 0 to 1" in refused("label", listener, "raw", "-o", "a.jsonl", "--min-confidence", 80)
    with open_journal(Path("a.jsonl.journal")):
        assert "Another `accel-asr label`" in refused("label", listener, "raw", "-o", "a.jsonl")
    Path("b.jsonl.journal").write_text("my diary")
    assert "is not overwritten" in refused("label", listener, "raw", "-o", "b.jsonl")
    assert Path("b.jsonl.journal").read_text() == "my diary"


@pytest.mark.parametrize(
    ("transcript", "reason"),
    [
        (Transcript("No, no, no, no, I said (twice).", confidence=0.5), None),
        (Transcript("[Music] (soft piano) ..."), Dropped.MUSIC),
        (Transcript("♪ and I will always ♪"), Dropped.MUSIC),
        (Transcript(""), Dropped.MUSIC),
        (Transcript("Well. " + "Thank you. " * 5 + "Bye."), Dropped.LOOP),
        (Transcript("谢谢" * 5), Dropped.LOOP),
        (Transcript("a" * 300), Dropped.LOOP),
        (Transcript("Thank you.", is_cut_off=True), Dropped.LOOP),
        (Transcript("Perhaps.", confidence=0.49), Dropped.LOW_CONFIDENCE),
    ],
)
def test_what_is_dropped(transcript, reason):
    assert reason_to_drop(transcript, seconds=5, min_confidence=0.5) == reason


@given(st.lists(st.floats(0.05, 6), max_size=40))
def test_clips_hold_all_speech_and_no_long_pause_and_never_overlap(lengths):
    edges = np.cumsum(lengths).tolist()
    speech = list(zip(edges[::2], edges[1::2], strict=False))
    clips = cut_speech(speech, (0, sum(lengths) + 0.1), max_seconds=15)
    times = [0, *(time for clip in clips for time in clip), sum(lengths) + 0.1]
    assert times == sorted(times)
    assert all(any(start <= first and last <= end for start, end in clips) for first, last in speech)
    long_pauses = [(start + end) / 2 for start, end in zip(edges[1::2], edges[2:-1:2], strict=False) if end - start > 2]
    assert not any(start < middle < end for middle in long_pauses for start, end in clips)

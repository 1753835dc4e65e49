"""Whisper is taught what silence is, and speech is never taught as silence."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_asr.data.audio import audio_io, no_speech, vad
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import parts, read_manifest
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions, Reading
from accel_asr.data.sampling.batches import Batches, TrainingBatches
from accel_asr.data.sampling.plan import MicroBatch
from accel_asr.data.utterance import Utterance
from accel_asr.reporting.transcripts import Format, transcript
from tests.models.support import untrained
from tests.support import SHARED, checked, command, edit_rows, events, needs_shared_data, write_job
from tests.voice import RATE, hiss, talk

LISTENING = ManifestOptions(joining=Joining(gap_share=1.0, finds_speech=True))


def write_call(path, cued, pause=2.0):
    """Six sentences of 1.5 s, of which those in `cued` have a subtitle. Returns the times of all."""
    path.parent.mkdir(exist_ok=True)
    pieces = [wave for number in range(6) for wave in (hiss(pause, number), talk(1.5, number))]
    soundfile.write(path, np.concatenate([*pieces, hiss(6)]), RATE)
    times = [(number * (pause + 1.5) + pause, (number + 1) * (pause + 1.5)) for number in range(6)]
    path.with_suffix(".srt").write_text(transcript("", "", [(*times[one], "ab c") for one in cued], Format.SRT))
    return times


def windows_of(path, options=LISTENING):
    return [row for part in parts(path, Reading(options)) for row in part.rows() if isinstance(row, Utterance)]


def holds(window, stretch):
    return min(window.offset + window.duration, stretch[1]) - max(window.offset, stretch[0]) > 0.01


@pytest.mark.parametrize("cued", [(0, 1, 4), (2,), (1, 3, 5), (0, 1, 2, 3, 4, 5)])
def test_no_window_holds_speech_that_has_no_cue(tmp_path, cued):
    times = write_call(tmp_path / "calls/a.wav", cued)
    windows = windows_of(tmp_path / "calls")
    for number, stretch in enumerate(times):
        assert sum(holds(window, stretch) for window in windows) == (number in cued)
    assert sum(window.target.count("ab c") for window in windows) == len(cued)
    assert any(not window.target for window in windows) == (5 in cued), "the silence at the end still trains"


def test_check_init_and_the_summary_give_the_speech_that_no_text_covers(tmp_path):
    write_call(tmp_path / "calls/a.wav", (0, 1, 4))
    found = checked("calls")
    assert found["uncovered_speech_seconds"] == pytest.approx(3 * 1.5, abs=0.7)
    assert [(Path(one["file"]).name, one["line"]) for one in found["problems"]] == [("a.srt", 6), ("a.srt", 10)]
    assert "a.wav has speech from 9." in found["problems"][0]["reason"]
    figure = f"{found['uncovered_speech_seconds']:.1f} s"
    assert f"No text covers {figure}" in command("init", "calls", "-o", "calls.toml").out
    job = write_job(tmp_path, {"data.train": "calls", "data.valid": None, "data.test": None, "train.epochs": 1})
    assert f"{figure} of speech that no text covers" in command("train", job).out


def test_a_blank_cell_among_cues_is_no_silence_either(tmp_path):
    times = write_call(tmp_path / "a.wav", ())
    rows = [f"a.wav,{start},{end},{'' if number == 2 else 'ab'}\n" for number, (start, end) in enumerate(times)]
    (tmp_path / "cues.csv").write_text("".join(["audio,start,end,text\n", *rows]))
    assert not any(holds(window, times[2]) for window in windows_of(tmp_path / "cues.csv"))
    assert [one["line"] for one in checked("cues.csv")["problems"]] == [4]


@pytest.mark.parametrize("damage_at", [5, 38, 70])
def test_damage_in_a_long_gap_hides_none_of_its_speech(tmp_path, damage_at):
    """At 38 s, the damage shares the detector's chunk with the speech, but not its window."""
    wave = np.concatenate([talk(1.5), hiss(23.5), talk(1.5, 1), hiss(50, 1)])
    wave[damage_at * RATE] = np.nan
    (tmp_path / "calls").mkdir()
    soundfile.write(tmp_path / "calls/a.wav", wave, RATE, "FLOAT")
    (tmp_path / "calls/a.srt").write_text(transcript("", "", [(0, 1.5, "ab")], Format.SRT))
    assert [window.target for window in windows_of(tmp_path / "calls")] == ["ab"]
    (problem,) = checked("calls")["problems"]
    assert "cannot be decoded from" in problem["reason"]
    assert ("has speech from 2" in problem["reason"]) == (damage_at != 38)


def test_cues_that_are_a_little_off_are_no_problem(tmp_path):
    times = write_call(tmp_path / "calls/a.wav", ())
    cues = [(start + 0.25, end - 0.2, "ab") for start, end in times]
    (tmp_path / "calls/a.srt").write_text(transcript("", "", cues, Format.SRT))
    assert checked("calls")["problems"] == []


def test_an_empty_transcript_over_speech_is_left_out_and_real_silence_trains(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1})
    for name, wave in {"spoken": talk(1.5), "hiss": hiss(1), "zeros": np.zeros(RATE)}.items():
        soundfile.write(f"{name}.wav", wave, RATE)
        edit_rows(Path("train.jsonl"), lambda rows, name=name: [*rows, {"source": f"{name}.wav", "target": ""}])
    (problem,) = checked(job)["problems"]
    assert (problem["line"], problem["reason"]) == (23, "spoken.wav holds speech, but its transcript is empty.")
    said = command("train", job).out
    assert "1 with an empty transcript over speech" in said and "2 with an empty transcript, which stands" in said
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 24


@pytest.mark.parametrize("has_offset", [False, True])
def test_a_row_whose_own_cues_skip_speech_is_left_out(tmp_path, has_offset):
    job = write_job(tmp_path, {"train.epochs": 1})
    window = np.concatenate([talk(1), hiss(1), talk(1.5, 1), hiss(0.5)])
    first, second = [0, 1, "ab"], [2, 3.5, "c"]
    cases = {"whole": [first, second], "skipped": [first], "blank": [first, [2, 3.5, ""]], "none": []}
    for number, (name, cues) in enumerate(cases.items()):
        lead = [talk(2, 2), hiss(1, 1)] if has_offset else []
        soundfile.write(f"{name}.wav", np.concatenate([*lead, window * (1 - number / 10)]), RATE)
        row = {"source": f"{name}.wav", "target": " ".join(cue[2] for cue in cues), "cues": cues}
        row |= {"offset": 3, "duration": 4} if has_offset else {}
        edit_rows(Path("train.jsonl"), lambda rows, row=row: [*rows, row])
    found = checked(job)
    assert [problem["line"] for problem in found["problems"]] == [24, 25, 26]
    assert f"skipped.wav has speech from {5 if has_offset else 2}." in found["problems"][0]["reason"]
    assert found["uncovered_speech_seconds"] == pytest.approx(1.5 + 1.5 + 2.5, abs=0.8)
    said = command("train", job).out
    assert '2 with speech outside their "cues"' in said and "1 with an empty transcript over speech" in said
    assert events(tmp_path / "run", "epoch")[0]["utterances"] == 23


def test_finding_speech_leaves_torchs_threads_and_generator_alone():
    before = torch.get_num_threads(), torch.get_rng_state()
    assert vad.speech_in_waves([talk(1), hiss(1)])[1] == []
    assert torch.get_num_threads() == before[0] and torch.equal(torch.get_rng_state(), before[1])


@needs_shared_data
def test_real_digits_are_heard_however_short():
    digits = Corpus.measured(read_manifest(SHARED / "fsdd/test.jsonl")[::5])
    assert all(found.speech for found in vad.speech_in_clips(list(digits)))


def test_a_clips_pauses_hold_none_of_its_speech():
    clip = np.concatenate([hiss(1), talk(1), hiss(0.8, 1)])
    pauses = no_speech.pauses_of(clip, RATE)
    assert len(pauses) > RATE and np.abs(pauses).max() < 0.01
    assert len(no_speech.pauses_of(hiss(2) * 100, RATE)) == 0, "no speech was found, so no pause is trusted"


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 2 * RATE), st.booleans())
def test_made_up_audio_has_the_length_that_was_asked_for_and_follows_its_seed(seed, samples, is_silent):
    clip = np.zeros(samples, np.float32) if is_silent else np.concatenate([hiss(0.6), talk(1.5)])[:samples]
    first, second = (no_speech.synthesize([clip], samples, RATE, np.random.default_rng(seed)) for _ in range(2))
    assert (first.shape, first.dtype) == ((samples,), np.float32) and np.abs(first).max() <= 1
    assert np.array_equal(first, second)


def whisper_batches(tmp_path, tiny, settings=None):
    family, _ = untrained(tiny.job(tmp_path, "whisper", settings))
    corpus = Corpus.measured(read_manifest(tmp_path / "train.jsonl"))
    return family, corpus, [MicroBatch(1, index, list(range(8))) for index in range(80)]


def test_a_job_written_by_hand_trains_whisper_on_examples_without_speech(tmp_path, tiny):
    family, corpus, plans = whisper_batches(tmp_path, tiny)
    batches = [TrainingBatches(corpus, family, 0)[plan].inputs for plan in plans]
    added = [len(inputs["waves"]) - 8 for inputs in batches]
    assert sum(added) == pytest.approx(80 * 8 * family.augment.no_speech_share, rel=0.4)
    for inputs, count in zip(batches, added, strict=True):
        assert (inputs["targets"] == family.vocabulary.no_speech).sum() == count
    again = TrainingBatches(corpus, family, 0)[plans[added.index(1)]].inputs
    assert torch.equal(again["waves"], batches[added.index(1)]["waves"]), "they follow the position"
    assert family.vocabulary.end not in family.text_settings.suppressed.at_start, "or it could never write nothing"
    assert all(len(Batches(corpus, family)[plan].inputs["waves"]) == 8 for plan in plans), "validation has none"
    waves = [audio_io.load(one, RATE) for one in corpus.utterances[:8]]
    assert len(family.collate_largest(corpus.utterances[:8], waves)["waves"]) == 8 + max(added)


def test_a_tuned_whisper_writes_nothing_for_silence(tmp_path, tiny):
    more = {"train.epochs": 25, "optim.lr": 3e-3, "train.valid_every": 9999, "augment.no_speech_share": 0.3}
    command("train", tiny.job(tmp_path, "whisper", {**more, "data.valid": None}))
    soundfile.write("zeros.wav", np.zeros(RATE), RATE)
    lines = command("transcribe", "run", "zeros.wav", "train/0.wav", "--json").out.splitlines()
    assert [bool(json.loads(line)["text"]) for line in lines] == [False, True]

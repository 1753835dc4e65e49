"""Speech that no transcript covers is reported, and is never trained on as silence."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from accel_asr.data.manifests import read_parts
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions, ReadContext
from accel_asr.data.utterance import Utterance
from accel_asr.reporting.transcripts import Format, format_subtitles
from tests.support import checked, command, edit_rows, events, write_job
from tests.voice import RATE, hiss, talk

FINDING_SPEECH = ManifestOptions(joining=Joining(gap_share=1.0, finds_speech=True))


def write_call(path, cued, pause=2.0):
    """Writes six sentences of 1.5 s, of which those in `cued` have a subtitle. Returns the times of all six."""
    path.parent.mkdir(exist_ok=True)
    pieces = [wave for number in range(6) for wave in (hiss(pause, number), talk(1.5, number))]
    soundfile.write(path, np.concatenate([*pieces, hiss(6)]), RATE)
    times = [(number * (pause + 1.5) + pause, (number + 1) * (pause + 1.5)) for number in range(6)]
    path.with_suffix(".srt").write_text(format_subtitles([(*times[number], "ab c") for number in cued], Format.SRT))
    return times


def windows_of(path, options=FINDING_SPEECH):
    return [row for part in read_parts(path, ReadContext(options)) for row in part.rows() if isinstance(row, Utterance)]


def holds(window, span):
    return min(window.offset + window.duration, span[1]) - max(window.offset, span[0]) > 0.01


@pytest.mark.parametrize("cued", [(0, 1, 4), (2,), (1, 3, 5), (0, 1, 2, 3, 4, 5)])
def test_no_window_holds_speech_that_has_no_cue(tmp_path, cued):
    times = write_call(tmp_path / "calls/a.wav", cued)
    windows = windows_of(tmp_path / "calls")
    for number, span in enumerate(times):
        assert sum(holds(window, span) for window in windows) == (number in cued)
    assert sum(window.target.count("ab c") for window in windows) == len(cued)
    assert any(not window.target for window in windows) == (5 in cued), "the silence at the end still trains"


def test_check_init_and_the_summary_give_the_speech_that_no_text_covers(tmp_path):
    write_call(tmp_path / "calls/a.wav", (0, 1, 4))
    found = checked("calls")
    assert found["uncovered_speech_seconds"] == pytest.approx(3 * 1.5, abs=0.7)
    assert [(Path(problem["file"]).name, problem["line"]) for problem in found["problems"]] == [
        ("a.srt", 6),
        ("a.srt", 10),
    ]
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
    assert [problem["line"] for problem in checked("cues.csv")["problems"]] == [4]


@pytest.mark.parametrize("damage_at", [5, 38, 70])
def test_damage_in_a_long_gap_hides_none_of_its_speech(tmp_path, damage_at):
    """At 38 s, the damage shares the detector's chunk with the speech, but not its window."""
    wave = np.concatenate([talk(1.5), hiss(23.5), talk(1.5, 1), hiss(50, 1)])
    wave[damage_at * RATE] = np.nan
    (tmp_path / "calls").mkdir()
    soundfile.write(tmp_path / "calls/a.wav", wave, RATE, "FLOAT")
    (tmp_path / "calls/a.srt").write_text(format_subtitles([(0, 1.5, "ab")], Format.SRT))
    assert [window.target for window in windows_of(tmp_path / "calls")] == ["ab"]
    (problem,) = checked("calls")["problems"]
    assert "cannot be decoded from" in problem["reason"]
    assert ("has speech from 2" in problem["reason"]) == (damage_at != 38)


def test_cues_that_are_a_little_off_are_no_problem(tmp_path):
    times = write_call(tmp_path / "calls/a.wav", ())
    cues = [(start + 0.25, end - 0.2, "ab") for start, end in times]
    (tmp_path / "calls/a.srt").write_text(format_subtitles(cues, Format.SRT))
    assert checked("calls")["problems"] == []


def test_an_empty_transcript_over_speech_is_left_out_and_real_silence_trains(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1})
    for name, wave in {"spoken": talk(1.5), "hiss": hiss(1), "zeros": np.zeros(RATE)}.items():
        soundfile.write(f"{name}.wav", wave, RATE)
        edit_rows(Path("train.jsonl"), lambda rows, name=name: [*rows, {"source": f"{name}.wav", "target": ""}])
    (problem,) = checked(job)["problems"]
    assert (problem["line"], problem["reason"]) == (23, "spoken.wav holds speech, but its transcript is empty.")
    said = command("train", job).out
    assert "1 with an empty transcript over speech" in said
    assert "2 with an empty transcript, which is taken to mean silence" in said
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

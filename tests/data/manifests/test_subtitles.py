"""Subtitles with blocks that lost their times, with arrows in their text and with rare markup."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.manifests.formats.subtitles import read_subtitles
from tests.support import checked, command, toy_job

FIRST, THIRD = "00:00:00,000 --> 00:00:02,000", "00:00:05,000 --> 00:00:07,000"


def read(content, name="a.srt"):
    Path(name).write_bytes(content.encode())
    subtitles = read_subtitles(Path(name))
    return [cue.text for cue in subtitles.cues], [fault.line for fault in subtitles.untimed]


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.srt", f"1\n{FIRST}\na\n\n2\nlost\n\n3\n{THIRD}\nc\n", 5),
        ("a.srt", f"1\n{FIRST}\na\n\n2\n{THIRD}\nc\n\n3\nlost\nfor good\n", 9),
        ("a.srt", f"1\nlost\n\n2\n{FIRST}\na\n\n3\n{THIRD}\nc\n", 1),
        ("a.srt", f"1\n{FIRST}\na\n2\nlost\n3\n{THIRD}\nc\n", 4),
        ("a.srt", f"1\n{FIRST}\na\n\n2\n00.00.03 to 00.00.04\nlost\n\n3\n{THIRD}\nc\n", 5),
        ("a.srt", f"1\n{FIRST}\na\n\n2\nlost\n\n3\n{THIRD}\nc\n".replace("\n", "\r\r\n"), 9),
        ("a.srt", f"1\n{FIRST}\na\n2\nlost\n\n3\n{THIRD}\nc\n", 4),
        ("a.srt", f"41\nlost\n\n42.\n{FIRST}\na\n\n43.\n{THIRD} c\n\n\x1a", 1),
        ("a.vtt", f"WEBVTT\n\nlost\n\n{FIRST} align:start\na\n\n{THIRD}\nc\n", 3),
        ("a.vtt", f"WEBVTT\n\n{FIRST}\na\n\nlost\n\nNOTE no fault\n\nname\n{THIRD}\nc\n", 6),
    ],
)
def test_a_block_without_times_is_named_and_not_glued_on(name, content, line):
    assert read(content, name) == (["a", "c"], [line])


def test_an_empty_line_after_the_times_does_not_part_a_cue_from_its_text():
    assert read(f"1\n{FIRST}\n\na\n\n2\n{THIRD}\n\nc\n") == (["a", "c"], [])


def test_a_block_without_times_is_a_problem_in_check_and_a_line_in_the_summary():
    Path("in").mkdir()
    soundfile.write("in/a.wav", np.random.default_rng(0).normal(0, 0.01, 64_000), 8000)
    Path("in/a.srt").write_text(f"1\n{FIRST}\na\n\n2\nlost\n")
    (problem,) = checked("in")["problems"]
    assert problem["file"].endswith("a.srt") and problem["line"] == 5
    out = command("train", toy_job(Path.cwd(), {"data.train": "in", "data.valid": None, "train.epochs": 1})).out
    assert "1 with a subtitle block that has no times" in out


@pytest.mark.parametrize(
    "text",
    [
        "10:30 -> we meet",
        "10:30 --> 11:00",
        "we meet --> 10:30",
        "3:2 => we won",
        "10:30:15 -> go",
        "a --> b",
        "1:45.3, 1:46.0 and so on",
        "10:30:00 -> 11:00:00 we meet",
    ],
)
@pytest.mark.parametrize("name", ["a.srt", "a.vtt"])
def test_an_arrow_in_a_cues_text_is_text(name, text):
    content = f"1\n{FIRST}\n{text}\n\n2\n{THIRD}\nso\n{text}\n"
    assert read(content, name) == ([text, f"so {text}"], [])


@pytest.mark.parametrize(
    "text",
    [
        "{Y:i}hi there",
        "{y:b,u}{C:$0000ff}hi {F:Times New Roman}{S:12}there",
        "<v\tAnn Lee>hi there</v>",
        "<v.loud\tAnn>hi <lang\ten>there",
        '<font\tcolor="red">hi</ font> < i >there',
        "<p>hi <ruby>there<rp>(</rp><rt>x</rt><rp>)</rp></ruby></p>",
    ],
)
def test_markup_is_removed(text):
    assert read(f"1\n{FIRST}\n{text}\n") == (["hi there"], [])


def test_notes_in_brackets_are_text():
    assert read(f"1\n{FIRST}\n{{laughs}} <unk> [music]\n")[0] == ["{laughs} <unk> [music]"]


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["a", "b\nc", "1:2 -> x", "x\n2024"])), min_size=1))
def test_every_block_is_a_cue_or_is_named(blocks):
    blocks = [(True, "first"), *blocks]
    written = [f"{n}\n{FIRST}\n{text}" if timed else f"{n}\nsaid {text}" for n, (timed, text) in enumerate(blocks, 1)]
    texts, untimed = read("\n\n".join(written))
    assert texts == [" ".join(text.split()) for timed, text in blocks if timed]
    assert len(texts) + len(untimed) == len(blocks)

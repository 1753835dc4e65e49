import itertools
import json
import tomllib
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.audio import audio_io
from accel_asr.data.index import cache
from accel_asr.data.manifests import cues, joining, read_manifest
from accel_asr.data.manifests.formats.subtitles import read_subtitles
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.errors import UserError
from accel_asr.reporting.transcripts import Format, format_subtitles
from scripts import tones
from tests.support import checked, command, events, refused, write_job

CUES = [(1.0, 2.5, "Fish & chips"), (3.0, 4.0, "2"), (61.25, 63.0, "a < b, over two lines")]
SRT = """\
1
00:00:01,000 --> 00:00:02,500
Fish & chips

2
00:00:03,000 --> 00:00:04,000
2

3
00:01:01,250 --> 00:01:03,000
a < b,
over two lines
"""
VTT = """\
WEBVTT - A title
Kind: captions

STYLE
::cue { color: red }

NOTE a remark
on two lines

first
00:01.000 --> 00:02.500 align:start position:0%
<v.loud Ann Lee><c.yellow>Fish</c> &amp;&nbsp;<ruby>chips<rt>fries</rt></ruby></v>

NOTE another

00:03.000 --> 00:04.000
&lrm;2

3
00:01:01.250 --> 00:01:03.000
a &lt; <b>b</b>,<br>over two lines
"""
SAVED = {
    "clean": SRT,
    "a byte-order mark and CRLF": "\ufeff" + SRT.replace("\n", "\r\n"),
    "CR": SRT.replace("\n", "\r"),
    "line ends converted twice": SRT.replace("\n", "\r\r\n"),
    "more empty rows": "\n\n" + SRT.replace("\n\n", "\n \n\n\t\n") + "\n\n",
    "no empty rows": SRT.replace("\n\n", "\n"),
    "no numbers": SRT.replace("1\n00", "00").replace("\n2\n00", "\n00").replace("3\n00", "00"),
    "other numbers": SRT.replace("\n2\n00", "\n17\n00").replace("3\n00", "17\n00"),
    "a title": "My talk, part 2\n\n" + SRT,
    "spaces and full stops": SRT.replace(",0", ".0").replace(" --> ", "-->").replace("\n", "  \n"),
    "short times": SRT.replace("00:00:02,500", "0:0:2,5").replace("03,000 -", "03 -"),
    "positions": SRT.replace("02,500", "02,500  X1:1 X2:2 Y1:3 Y2:4"),
    "markup": SRT.replace("Fish", '{\\an8}<I><font color="#f00">Fish</font></I>').replace(",\n", ",\\N"),
    "an empty cue": SRT + "\n4\n00:01:04,000 --> 00:01:05,000\n\n",
    "WebVTT": VTT,
    "WebVTT from Windows": "\ufeff" + VTT.replace("\n", "\r\n"),
}


def parse_cues(text, name="a.srt"):
    Path(name).write_bytes(text.encode())
    return [(cue.start, cue.end, cue.text) for cue in read_subtitles(Path(name)).cues]


def recording(name="calls/a.wav", seconds=70, channels=1):
    Path(name).parent.mkdir(exist_ok=True)
    soundfile.write(name, np.random.default_rng(len(name)).normal(0, 0.01, (8000 * seconds, channels)), 8000)


def read_segments(manifest, **options):
    rows = read_manifest(Path(manifest), ManifestOptions(joining=cues.Joining(**options)))
    return [(row.offset, row.duration, row.target, row.extra.get("cues")) for row in rows]


@pytest.mark.parametrize("how", SAVED)
def test_subtitles_as_people_save_them_read_as_clean_ones(how):
    assert parse_cues(SAVED[how]) == CUES


def test_rolling_captions_give_each_line_once():
    lines = ["WEBVTT", "", "00:00.000 --> 00:02.000", " ", "one<00:00:01.000><c> two</c>", ""]
    lines += ["00:02.000 --> 00:02.010", "one two", " ", "", "00:02.010 --> 00:04.000", "one two", "three"]
    assert parse_cues("\n".join(lines), "a.vtt") == [(0, 2, "one two"), (2.01, 4, "three")]


PIECES = st.lists(st.sampled_from([*"ab1 <>&;-:中", "<i>", "-->", "&amp;", "NOTE "]), min_size=1, max_size=8)


@given(st.lists(PIECES.map(lambda pieces: " ".join("".join(pieces).split())).filter(bool), min_size=1), st.booleans())
def test_what_is_written_is_read_back_as_it_was(texts, is_vtt):
    written = [(3599.0 + number, 3599.5 + number, text) for number, text in enumerate(texts)]
    kind = Format.VTT if is_vtt else Format.SRT
    assert parse_cues(format_subtitles(written, kind), f"a.{kind}") == written


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SRT.replace("03,000 -->", "03,000 ->").encode(), "a.srt:6: these times cannot be read"),
        (SRT.replace("00:01:01", "00:61:01").encode(), "a.srt:10: these times cannot be read"),
        (SRT.encode("utf-16"), "a.srt:1: this is not UTF-8"),
        (SRT.replace("chips", "café").encode("cp1252"), "a.srt:3: this is not UTF-8"),
        (b"just some words\n", "a.srt:1: this holds no cue"),
    ],
)
def test_subtitles_that_cannot_be_read_are_refused_with_their_line(content, message):
    recording()
    Path("calls/a.srt").write_bytes(content)
    assert message in refused("init", "calls")


def test_a_table_and_subtitles_give_the_same_windows():
    recording()
    Path("calls/a.en.srt").write_text(SRT)
    Path("calls/a.txt").write_text("the whole of it")
    rows = [
        'calls/a.wav;0:01:01,25;1:03;"a < b, over two lines"',
        "calls/a.wav;1;2,5;Fish & chips",
        "calls/a.wav;3;4;2",
    ]
    Path("cues.csv").write_text("\n".join(["Audio;Start;End;Text", *rows]))
    wanted = [
        (0.0, 4.3, "Fish & chips 2", [[1.0, 2.5, "Fish & chips"], [3.0, 4.0, "2"]]),
        (59.25, 4.05, "a < b, over two lines", [[2.0, 3.75, "a < b, over two lines"]]),
    ]
    assert read_segments("calls") == read_segments("calls/a.en.srt") == read_segments("cues.csv") == wanted
    assert read_manifest(Path("calls"))[1].extra["previous_cues"] == wanted[0][3]
    assert [row[:2] for row in read_segments("calls", which=False)] == [(1, 1.5), (3, 1), (61.25, 1.75)]
    assert read_segments("cues.csv", which="whole") == [(None, None, "Fish & chips 2 a < b, over two lines", None)]
    gaps = [row[:2] for row in read_segments("calls", gap_share=1.0) if not row[2]]
    assert gaps == [(4.3, 29.998), (34.3, 24.95), (63.3, 6.7)]
    assert read_manifest(Path("calls"), ManifestOptions(subtitles=False))[0].target == "the whole of it"


def test_each_channel_has_its_own_windows():
    recording(channels=2)
    for side, text in (("left", SRT), ("ch1", SRT.replace("Fish", "Peas"))):
        Path(f"calls/a.{side}.srt").write_text(text)
    channels = [(row.channel, row.target[:4]) for row in read_manifest(Path("calls"))]
    assert sorted(channels) == [(0, "Fish"), (0, "a < "), (1, "Peas"), (1, "a < ")]
    Path("calls/a.ch1.srt").rename("calls/a.ch0.srt")
    assert "holds other subtitles" in refused("init", "calls")


def test_faulty_cues_are_named_by_file_and_line_and_no_window_holds_their_speech():
    recording(seconds=20)
    spans = [(1, 2), (3, 5), (4, 6), (7, 8), (9.5, 9), (13, 14.05), (14, 15), (19, 21), (25, 26)]
    Path("calls/a.srt").write_text(format_subtitles([(*span, "a") for span in spans], Format.SRT))
    report = checked("calls")
    problems = {
        problem["line"]: problem["reason"] for problem in report["problems"] if problem["file"].endswith("a.srt")
    }
    wanted = {6: "overlaps that of line 10", 10: "overlaps that of line 6", 18: "does not end after it starts"}
    wanted |= {30: "lasts 20.00 s", 34: "lasts 20.00 s"}
    assert problems.keys() == wanted.keys() and all(wanted[line] in problems[line] for line in wanted)
    assert report["utterances"] == 3


SPANS = st.lists(st.tuples(st.integers(0, 1900), st.integers(-20, 400)), min_size=1, max_size=25)


@given(SPANS, st.sampled_from([3.0, 10.0, 30.0]), st.sampled_from([0.0, 1.0]))
def test_each_cue_is_whole_in_one_window_or_is_named(spans, seconds, gap_share):
    rows = [
        Utterance(f"{n}", "a", f"{n}", offset=at / 10, duration=size / 100, line=n)
        for n, (at, size) in enumerate(spans)
    ]
    with mock.patch.object(audio_io, "measure", return_value=audio_io.AudioInfo(180.0, 8000, 1)):
        results = list(joining.join_cues(rows, cues.Joining(seconds=seconds, gap_share=gap_share)))
    named, windows = (
        [row.line for row in results if isinstance(row, Fault)],
        [row for row in results if isinstance(row, Utterance)],
    )
    held = [int(word) for window in windows for word in window.target.split()]
    assert sorted(named + held) == list(range(len(rows)))
    for window in windows:
        assert window.duration <= seconds or len(window.extra["cues"]) == 1
        assert window.offset >= 0 and window.offset + window.duration <= 180.001
        for start, end, text in cues.read_cues(window):
            cue = rows[int(text)]
            assert (window.offset + start, window.offset + end) == pytest.approx(
                (cue.offset, cue.offset + cue.duration), abs=0.102
            )
        for cue in (rows[line] for line in named if rows[line].duration > 0):
            assert (
                min(window.offset + window.duration, cue.offset + cue.duration) - max(window.offset, cue.offset) < 0.102
            )
    assert all(window.offset + window.duration <= later.offset + 0.002 for window, later in itertools.pairwise(windows))


def test_init_holds_out_recordings_and_any_family_trains_on_the_windows(tmp_path):
    for number in range(4):
        written_cues = tones.write_recording(tmp_path / f"calls/{number}.wav", tones.texts(12, number), [0.3] * 12)
        Path(f"calls/{number}.vtt").write_text(format_subtitles(written_cues, Format.VTT))
    command("init", "calls", "-o", "first.toml")
    data = tomllib.loads(Path("first.toml").read_text())["data"]
    assert (data["hold_out_by"], data["max_seconds"]) == ("recording", 15)

    settings = {f"data.{name}": value for name, value in data.items()} | {"data.valid": None, "train.epochs": 1}
    for seconds in (4, 2):
        job = write_job(tmp_path, {**settings, "data.max_seconds": seconds, "output_dir": f"run-{seconds}"})
        assert "cues are joined" in command("train", job).out
    (longer,), (shorter,) = (events(tmp_path / f"run-{seconds}", "epoch") for seconds in (4, 2))
    assert 3 < longer["utterances"] < shorter["utterances"] < 36
    scores = json.loads(command("evaluate", "run-2", "calls", "--whole", "--json", "--hyp", "hypotheses.jsonl").out)
    assert scores["utterances"] == 4
    assert json.loads(Path("hypotheses.jsonl").read_text().splitlines()[0])["reference"] == " ".join(tones.texts(12, 0))


def test_init_takes_gaps_for_silence_in_subtitles_but_not_in_a_table(tmp_path):
    recording()
    Path("calls/a.srt").write_text(SRT)
    Path("cues.csv").write_text("audio,start,end,text\ncalls/a.wav,1,2,a\ncalls/a.wav,50,52,b\n")
    for data, share in (("calls", 1), ("cues.csv", 0)):
        command("init", data, "--family", "whisper", "-o", f"{share}.toml")
        job = tomllib.loads(Path(f"{share}.toml").read_text())
        assert (job["data"]["gap_share"], job["model"]["window"]) == (share, "full")


def test_a_faulty_cue_belongs_to_its_own_split():
    recording()
    rows = ["0,3,test", "2,5,test", "6,8,test", "20,22,train"]
    Path("all.csv").write_text("audio,start,end,split,text\n" + "".join(f"calls/a.wav,{row},a\n" for row in rows))
    assert [problem["line"] for problem in checked("all.csv#test")["problems"]] == [2, 3]
    assert not checked("all.csv#train")["problems"]
    with pytest.raises(UserError, match="several splits"):
        read_segments("all.csv#test", which="whole")
    assert len(read_segments("all.csv", which="whole")) == 1 and not read_segments("all.csv#valid", which="whole")


def test_the_speech_between_swapped_times_is_not_taken_for_silence():
    recording(seconds=40)
    rows = [Utterance("", "calls/a.wav", "a", offset=at, duration=end - at) for at, end in [(1, 3), (15, 8), (20, 22)]]
    windows = [row for row in joining.join_cues(rows, cues.Joining(gap_share=1.0)) if isinstance(row, Utterance)]
    assert {window.target for window in windows} == {"a", ""}
    assert all(window.offset + window.duration <= 8 or window.offset >= 15 for window in windows)


def test_cues_past_the_end_come_back_when_the_recording_is_repaired(tmp_path):
    recording(seconds=10)
    Path("calls/a.srt").write_text(SRT)
    index = partial(cache.open_index, tmp_path / "calls", ManifestOptions(), True, tmp_path, print)
    first = index()
    assert (len(first), first.about.faults, index().folder) == (1, 1, first.folder)
    recording()
    assert (len(index()), index().about.faults) == (2, 0)

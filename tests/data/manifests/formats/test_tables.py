import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from tests.data import layouts

CLEAN = 'id,file_name,text,duration,mood\n007,a.wav,"héllo, you",1.5,glad\n8,b/c.wav,,2,\n'


def read(folder, content, name="m.csv", **options):
    (folder / name).write_bytes(content.encode())
    rows = read_manifest(folder / name, ManifestOptions(**options))
    return [(row.key, row.source, row.target, row.duration, row.extra) for row in rows]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Source,Interviews of 2025,,,\n" + CLEAN,
        "Clips cut from interview.wav,\n" + CLEAN,
        "Recordings of May,,,,\n,,,,\n" + CLEAN,
        "sep=;\nid;file_name;text;duration;mood\n007;a.wav;héllo, you;1,5;glad\n8;b/c.wav;;2;\n",
        CLEAN.replace("id,file_name,text,duration,mood", " ID , File Name ,TEXT, Duration,Mood"),
        CLEAN.replace(",", ", ").replace(",  you", ", you"),
        CLEAN.replace("b/c", "b\\c").replace("1.5", "00:00:01.5"),
        CLEAN.replace(", you", ",\nyou"),
        CLEAN.replace("8,", "8.0,"),
        *(CLEAN.replace(",", "\t").replace("\t you", f",{space}you") for space in "\n\t"),
        CLEAN.replace("glad\n", "glad\n" + CLEAN.partition("\n")[0] + "\n"),
        'id\tfile_name\ttext\tduration\tmood\n007\ta.wav\t"héllo, you"\t1.5\tglad\n8\tb/c.wav\t\t2\n',
        '"id"\t"file_name"\t"text"\t"duration"\t"mood"\n'
        '"007"\t"a.wav"\t"héllo, you"\t"1.5"\t"glad"\n"8"\t"b/c.wav"\t""\t"2"\t""',
    ],
)
def test_a_table_as_spreadsheets_save_it_reads_as_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == [
        ("007", "a.wav", "héllo, you", 1.5, {"mood": "glad"}),
        ("8", "b/c.wav", "", 2.0, {}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("audio,text\na.wav,hello, you\n", ":2: the row has 3 cells"),
        ('audio,text\na.wav,"hello\nb.wav,you"\n', ":2: the quotation marks do not pair"),
        ('audio,text\na.wav,"hello\nb.wav,you\n', ":2: the quotation marks do not pair"),
        ('audio,text\na.wav,"Hello," he said\n', ":2: the quotation marks do not pair"),
        ("audio,text\na.wav\n", ':2: the row ends before the column "text"'),
        ('audio,text,duration\na.wav,hi,"1,250"\n', ':2: "duration" should be a number'),
        ("audio,text,Text\na.wav,hi,ho\n", ":1: the column .* is given twice"),
        ("audio,text,sentence\na.wav,hi,Ho\n", ":2: .*could both be the transcript"),
        ("audio,text,target\na.wav,hi,1\n", ":2: .*could both be the transcript"),
        ("audio,transcriber,context,label\na.wav,Ann,hi,1\n", ":1: no column is known"),
        ("audio,text,since,end\na.wav,hi,1,2\n", ':1: the column "end" has no start'),
        ("audio,text,start,end\na.wav,hi,,2\n", ':2: "start" has no value'),
        ("audio,text,start,end_ms\na.wav,hi,1,2000\n", ':1: the column "end_ms" may end the segment'),
        ("audio,gender\na.wav,f\n", ":1: no column is known as the transcript's"),
        ("a.wav,1.5\nb.wav,2.5\n", ":1: the table has no header"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"m\.csv{message}"):
        read(tmp_path, content)


def test_the_text_column_can_be_named(tmp_path):
    assert read(tmp_path, "audio,text,Said\na.wav,hi,Ho\n", text_column="said")[0][2:] == ("Ho", None, {"text": "hi"})
    with pytest.raises(UserError, match="sayd"):
        read(tmp_path, "audio,text,Said\na.wav,hi,Ho\n", text_column="sayd")


@pytest.mark.parametrize("names", ["begin_time,end_time", "Start,Stop", "Start (s),End (s)", "start_s,endTimeSeconds"])
def test_a_segments_times_have_several_names_and_a_channel_may_be_a_broadcaster(tmp_path, names):
    assert read(tmp_path, f"audio,text,{names},channel\na.wav,hi,6,8,News 24\n") == [
        ("a.wav@6", "a.wav", "hi", 2.0, {"channel": "News 24"})
    ]


@pytest.mark.parametrize("names", ["start_ms,end_ms", "Start Time (min),End Time (min)", "offset_samples,samples"])
def test_times_in_another_unit_are_refused(tmp_path, names):
    with pytest.raises(UserError, match=r"m\.csv:1: .* may start a segment"):
        read(tmp_path, f"audio,text,{names}\na.wav,hi,6000,8000\n")


def test_a_channel_may_be_named_as_in_a_subtitle_files_name(tmp_path):
    (tmp_path / "m.csv").write_text("audio,text,channel\na.wav,a,Left\na.wav,b,right\nb.wav,c,ch2\n")
    assert [row.channel for row in read_manifest(tmp_path / "m.csv")] == [0, 1, 2]


def test_the_last_cell_of_a_tsv_may_hold_line_breaks(tmp_path):
    rows = read(tmp_path, 'audio\ttext\na.wav\t"one\ntwo\nthree"\nb.wav\tfour\n', "m.tsv")
    assert [row[2] for row in rows] == ["one two three", "four"]
    with pytest.raises(UserError, match=r"m\.tsv:3: the row ends before"):
        read(tmp_path, 'audio\ttext\na.wav\t"never closed\n' + "more\n" * 5000, "m.tsv")


def test_common_voices_quotation_marks_are_text(tmp_path):
    texts = ['"Open, and never closed', '"Hello," he said', '"All of it, quoted"', 'The end"']
    rows = [f"s\t{number}.mp3\t{text}" for number, text in enumerate(texts)]
    assert [row[2] for row in read(tmp_path, "\n".join(["client_id\tpath\tsentence", *rows]), "m.tsv")] == texts


@given(
    st.lists(st.text("ab é\",;\t|\n'", max_size=12), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back_or_refused(tmp_path, texts, separator, quoting):
    rows = [("audio", "text"), *((f"{number}.wav", text) for number, text in enumerate(texts))]
    path = layouts.table(tmp_path / "m.csv", rows, delimiter=separator, quoting=quoting)
    try:
        assert [row.target.split() for row in read_manifest(path)] == [text.split() for text in texts]
    except UserError:
        # Without a quoted header, such a file is taken line by line, as Common Voice must be.
        assert separator in "\t|" and quoting == csv.QUOTE_MINIMAL and {separator, "\n"} & set("".join(texts))

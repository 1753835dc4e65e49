"""Tables and JSON rows with other names, encodings and times."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from accel_asr.utils.clock import clock_seconds
from tests.support import checked, command, events, refused, sets, toy_job

FRENCH = "Votre numéro a été composé"
FRENCH_KEYS = {"data.encoding": "cp1252", "data.audio_column": "Fichier", "data.text_column": "Texte"}


def write_audio(*names, seconds=1):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(name, np.random.default_rng(number).normal(0, 0.05, 8000 * seconds), 8000)


def read(content, name="data.csv", **options):
    Path(name).write_bytes(content.encode(options.get("encoding", "utf-8")))
    return read_manifest(Path(name), ManifestOptions(joining=Joining(False), **options))


def test_a_french_excel_file_needs_its_encoding_and_then_gets_one_message_for_its_columns():
    write_audio("enregistrements/a.wav")
    Path("data.csv").write_bytes(f"Fichier;Texte\r\na.wav;{FRENCH}\r\n".encode("cp1252"))
    job = toy_job(Path.cwd(), {"data.train": "data.csv", "data.valid": None})
    assert "data.csv:2: this is not UTF-8 text. Set data.encoding" in refused("train", job)
    message = refused("train", job, "--set", "data.encoding=cp1252")
    assert 'Set data.audio_column = "Fichier" and data.text_column = "Texte". The columns are Fichier, Texte' in message
    assert checked("data.csv", *sets(FRENCH_KEYS))["utterances"] == 1
    options = ManifestOptions(encoding="cp1252", audio_column="Fichier", text_column="Texte")
    assert [row.target for row in read_manifest(Path("data.csv"), options)] == [FRENCH]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lists/data.csv", "Mes clips\nFichier;Durée;Texte\nsons/a.wav;1,0;oui\n"),
        ("lists/data.jsonl", '{"Fichier": "sons/a.wav", "Texte": "oui"}\n'),
    ],
)
def test_the_message_for_the_columns_names_the_audios_root_too(name, content):
    write_audio("sons/a.wav")
    Path("lists").mkdir()
    keys = f'data.audio_column = "Fichier" and data.text_column = "Texte" and data.audio_root = "{Path.cwd()}"'
    with pytest.raises(UserError, match=keys):
        read(content, name)


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", FRENCH), ("utf-16", FRENCH), ("gbk", "你好")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in/data.csv", "audio,text\r\na.wav,TEXT\r\n"),
        ("in/data.jsonl", '{"source": "a.wav", "target": "TEXT"}\n'),
        ("in/data.json", '[{"source": "a.wav",\n "target": "TEXT"}]'),
        ("in/data.json", '{\n"a": {"wav": "a.wav", "words": "TEXT"}}'),
        ("in/a.txt", "TEXT"),
        ("in/a.srt", "1\n00:00:00,000 --> 00:00:01,000\nTEXT\n"),
    ],
)
def test_the_encoding_holds_for_every_kind_of_file_and_is_never_guessed(name, content, encoding, text):
    write_audio("in/a.wav")
    Path(name).write_bytes(content.replace("TEXT", text).encode(encoding))
    given_path = Path("in" if "/a." in name else name)
    assert [row.target for row in read_manifest(given_path, ManifestOptions(encoding=encoding))] == [text]
    with pytest.raises(UserError, match=rf"{name}:\d: this is not UTF-8 text. Set data.encoding"):
        read_manifest(given_path)


def test_a_wrong_encoding_is_an_error_without_a_traceback():
    Path("data.csv").write_text("audio,text\na.wav,hi\n")
    for name in ("ansi?", "rot13", "undefined"):
        assert "should be an encoding" in refused("check", "data.csv", "--set", f"data.encoding={name}")
    assert "not UTF-16 text" in checked("data.csv", "--set", "data.encoding=utf-16")["problems"][0]["reason"]


def test_the_audio_column_chooses_among_several_and_a_typo_is_named():
    content = "path,Enregistré,text\nnoisy.wav,clean.wav,hi\n"
    assert read(content, audio_column="enregistré")[0].source == "clean.wav"
    with pytest.raises(UserError, match='there is no column "enregistre"'):
        read(content, audio_column="enregistre")
    assert read('{"source": "a.wav", "target": "hi"}', "a.jsonl", audio_column="Fichier")[0].source == "a.wav"


@pytest.mark.parametrize(
    "names",
    ["tmin,tmax", "xmin,xmax", "start_ts,end_ts", "onset,offset", "Onset (s),Offset (s)", "from,to", "onset,end"],
)
def test_the_usual_names_of_times_are_read(names):
    (row,) = read(f"audio,{names},text\na.wav,1.5,0:04,hi\n")
    assert (row.offset, row.duration, row.extra) == (1.5, 2.5, {})


@pytest.mark.parametrize(
    "row",
    [
        {"audio": {"path": "a.wav", "start_time": 1.5, "end_time": 4}},
        {"audio": {"path": "a.wav", "offset": 1.5, "duration": 2.5, "sampling_rate": 8000}},
        {"audio": {"path": "a.wav", "start_time": 1.5}, "duration": 2.5},
        {"wav": "a.wav", "onset": 1.5, "duration": 2.5},
    ],
)
def test_times_inside_the_audio_field_are_read(row):
    (utterance,) = read(json.dumps(row | {"text": "hi"}), "a.jsonl")
    assert (utterance.source, utterance.offset, utterance.duration) == ("a.wav", 1.5, 2.5)


@pytest.mark.parametrize(
    "cells",
    [
        "from,to\na.wav,hi,en,fr",
        "from,to\na.wav,hi,0612345678,555-1234",
        "start_ts,end_ts\na.wav,hi,2024-05-01 10:00,2024-05-02",
    ],
)
def test_a_language_or_a_date_is_not_taken_for_a_time(cells):
    (row,) = read(f"audio,text,{cells}\n")
    assert row.offset is None and len(row.extra) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "audio,debut,fin,text\na.wav,0,4,a b\na.wav,4,8,c\n", "not read: debut, fin"),
        ("a.csv", "audio,text\na.wav,a b\na.wav,c\n", "has no times"),
        ("a.csv", "audio,start,duration,text\na.wav,,,a b\na.wav,4,4,c\n", "has no times"),
        (
            "a.jsonl",
            '\n{"source": "a.wav", "target": "a", "start": 0}\n{"source": "a.wav", "target": "c", "start": 4}',
            "not read: start",
        ),
    ],
)
def test_rows_that_share_a_recording_without_times_stop_the_run(name, content, message):
    write_audio("a.wav", seconds=8)
    Path(name).write_text(content)
    error = refused("train", toy_job(Path.cwd(), {"data.train": name}))
    assert f"{name}:2: a.wav has other transcripts on the lines 2, 3" in error and message in error


@pytest.mark.parametrize(
    "content",
    [
        "audio,channel,text\na.wav,0,a b\na.wav,1,c\n",
        "audio,offset,text\na.wav,0,a b\na.wav,0,c\n",
        "audio,offset,duration,text\na.wav,,,a b c\na.wav,4,4,c\n",
        "audio,text\na.wav,a b\na.wav,A b.\n",
    ],
)
def test_rows_may_share_a_recording_that_they_mean_whole(content):
    soundfile.write("a.wav", np.random.default_rng(0).normal(0, 0.05, (64_000, 2)), 8000)
    Path("a.csv").write_text(content)
    command("train", toy_job(Path.cwd(), {"data.train": "a.csv", "data.valid": None, "train.epochs": 1}))
    assert events(Path("run"), "epoch")[0]["utterances"] == 2


def test_ljspeech_is_read_with_its_spoken_text_and_its_quotation_marks():
    write_audio("wavs/LJ001-0002.wav", "wavs/LJ001-0003.wav")
    texts = [('"Missing, in 1470', '"Missing, in fourteen seventy'), ('"Quoted"',) * 2, ('the end."',) * 2]
    content = "".join(f"LJ001-000{number}|{raw}|{spoken}\n" for number, (raw, spoken) in enumerate(texts, 1))
    rows = read(content, "metadata.csv")
    assert [(row.key, row.line, row.target) for row in rows] == [
        (f"LJ001-000{n}", n, texts[n - 1][1]) for n in (1, 2, 3)
    ]
    assert read(content, "metadata.csv", text_column="column_2")[0].target == texts[0][0]
    report = checked(".")
    assert report["utterances"] == 2 and [problem["line"] for problem in report["problems"]] == [1]


@pytest.mark.parametrize(
    "content",
    [
        "a|hello, you",
        '"a"|"hello, you"',
        "wavs/a.wav|hello, you",
        "a.wav\thello, you",
        'a.wav,"hello, you"',
        "A title\nhello, you;a.wav;;",
    ],
)
def test_two_columns_without_a_header_are_the_audio_and_its_text(content):
    write_audio("wavs/a.wav")
    (row,) = read(f"\ufeff{content}\r\n")
    assert (row.path, row.target) == (Path("wavs/a.wav"), "hello, you")


def test_more_columns_without_a_header_must_be_named():
    write_audio("wavs/a.wav")
    with pytest.raises(UserError, match=r'data.csv:1: the table has no header.*data.text_column = "column_3"'):
        read("wavs/a.wav|17|hello\n")
    assert read("wavs/a.wav|17|hello\n", text_column="column_3")[0].target == "hello"


def test_audio_that_two_folders_could_hold_is_not_chosen():
    write_audio("clean/a.wav", "noisy/a.wav")
    assert not read("audio,text\na.wav,hi\n")[0].path.exists()


@pytest.mark.parametrize("separator", ",\t")
def test_stray_quotation_marks_never_join_rows(separator):
    content = 'text,audio\n"Open,a.wav\nclosed",b.wav\n'.replace(",", separator)
    if separator == ",":
        with pytest.raises(UserError, match=":2: the quotation marks do not pair"):
            read(content)
    else:
        assert [row.target for row in read(content)] == ['"Open', 'closed"']


@given(st.lists(st.text("ab é\",;\t|\n'", max_size=12), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_text_that_a_program_quoted_under_a_bare_header_is_read_back(texts, separator):
    with Path("a.csv").open("w", encoding="utf-8", newline="") as file:
        file.write(f"audio{separator}text\n")
        rows = [(f"{number}.wav", text) for number, text in enumerate(texts)]
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)
    assert [row.target.split() for row in read_manifest(Path("a.csv"))] == [text.split() for text in texts]


@given(st.integers(0, 10**8), st.sampled_from(".,"))
def test_a_clock_time_is_read_with_and_without_its_hours(milliseconds, mark):
    minutes, rest = divmod(milliseconds, 60_000)
    seconds = f"{rest // 1000:02}{mark}{rest % 1000:03}"
    for clock in (f"{minutes}:{seconds}", f"{minutes // 60}:{minutes % 60:02}:{seconds}"):
        assert clock_seconds(clock) == pytest.approx(milliseconds / 1000)
    assert clock_seconds(f"1:61:{seconds}") is None and clock_seconds(seconds) is None


@pytest.mark.parametrize("content", ["/root\na.wav\t136000", "utt1\ta.wav", "a.wav,a.txt", "a.wav,b.wav", "a.wav|0"])
def test_a_list_of_lengths_ids_or_files_is_not_taken_for_transcripts(content):
    with pytest.raises(UserError, match=r"the table has no header.*data.text_column"):
        read(content)


@pytest.mark.parametrize("first", ["a1|", "a1", "a1 hello", "a1|we have video, audio, text"])
@pytest.mark.parametrize("suffix", ["", ".wav"])
def test_the_first_row_of_a_table_without_a_header_never_passes_for_a_title(first, suffix):
    write_audio("wavs/a1.wav", "wavs/a2.wav")
    Path("a.csv").write_text(f"{first.replace('a1', 'a1' + suffix)}\na2{suffix}|bye\n")
    report = checked("a.csv", "--quick")
    assert report["utterances"] + len(report["problems"]) == 2 and report["utterances"]


def test_times_that_say_where_a_clip_came_from_do_not_cut_it():
    write_audio("clip.wav", seconds=2)
    write_audio("long.wav", seconds=9)
    rows = read("audio,segment_start,segment_end,text\nclip.wav,5,7,a\nlong.wav,5,7,b\n")
    assert [row.offset for row in rows] == [None, 5]


def test_unknown_numbers_inside_the_audio_field_are_kept_as_unread_fields():
    (utterance,) = read(
        json.dumps({"audio": {"path": "a.wav", "t0": 1, "sampling_rate": 8000}, "text": "a"}), "a.jsonl"
    )
    assert utterance.extra == {"audio.t0": 1}


def test_a_byte_order_mark_that_contradicts_the_encoding_is_refused():
    Path("a.csv").write_text("audio,text\na.wav,été\n", "utf-8-sig")
    with pytest.raises(UserError, match=r"a\.csv:1: its byte-order mark says UTF-8"):
        read_manifest(Path("a.csv"), ManifestOptions(encoding="cp1252"))


def test_stray_quotation_marks_do_not_join_rows_whose_audio_has_no_suffix():
    with pytest.raises(UserError, match=":2: the quotation marks do not pair"):
        read('audio,text\na,"Hello\nb,there"\n')


def test_the_keys_of_a_french_file_serve_every_command_without_a_warning():
    write_audio("enregistrements/a.wav")
    Path("data.csv").write_bytes("Fichier;Texte\r\na.wav;été\r\n".encode("cp1252"))
    command("init", "data.csv", *sets(FRENCH_KEYS | {"train.epochs": 1}))
    assert "no effect" not in command("train", "job.toml").err
    for keys in ({}, FRENCH_KEYS):
        command("evaluate", "runs/data", "data.csv", "--hyp", "said.jsonl", *sets(keys))
        assert "été" in json.loads(Path("said.jsonl").read_text("utf-8").splitlines()[0]).values()
    command("pack", "data.csv", "-o", "shards", *sets(FRENCH_KEYS))
    assert read_manifest(Path("shards/manifest.jsonl"))[0].target == "été"

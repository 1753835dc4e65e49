"""What `check` observes in the text and in the audio's folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.data import layouts
from tests.support import SHARED, checked, command, edit_rows, needs_shared_data, write_job

SENTENCES = ["the quick brown fox", "jumps over a lazy dog", "it isn't far from here", "we meet at noon"]


def corpus(texts, seconds=1.5, name="m"):
    Path(name).mkdir()
    rows = []
    for number, (text, length) in enumerate(zip(texts, np.broadcast_to(seconds, len(texts)), strict=True)):
        soundfile.write(f"{name}/{number}.wav", np.random.default_rng(number).normal(0, 0.1, int(length * 8000)), 8000)
        rows.append({"source": f"{name}/{number}.wav", "target": text})
    return layouts.lines(Path(f"{name}.jsonl"), rows)


def lines_of(observation):
    return observation["count"], [example["line"] for example in observation["first"]]


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_each_observation_has_its_count_and_lines_and_is_no_problem():
    odd = ["the c\u0430t sat", "soft\u00adly now", "room 101 is here", "[noise] well then", "so (laughs) yes", "hi"]
    manifest = corpus([*SENTENCES * 3, *odd], [1.5] * 17 + [12])
    shutil.copy("m/0.wav", "m/forgotten.WAV")
    Path("m/._0.wav").write_text("left by macOS")
    report = checked(manifest)
    seen = report["observations"]
    assert not report["problems"] and report["utterances"] == 18
    assert {kind: lines_of(observation) for kind, observation in seen.items()} == {
        "rare_characters": (2, [13, 14]),
        "digits": (1, [15]),
        "bracketed_notes": (2, [16, 17]),
        "short_transcripts": (1, [18]),
        "unnamed_audio": (1, [0]),
    }
    assert [(entry["code_point"], entry["name"]) for entry in seen["rare_characters"]["characters"]] == [
        ("U+00AD", "SOFT HYPHEN"),
        ("U+0430", "CYRILLIC SMALL LETTER A"),
    ]
    out = command("check", manifest).out
    for words in ("U+00AD SOFT HYPHEN", "m.jsonl:15: ", "2 transcripts with bracketed notes", "m/forgotten.WAV"):
        assert words in out
    assert out.endswith("No problems.\n")


@pytest.mark.parametrize(("text", "encoding"), [("un été", "cp1252"), ("да нет", "cp1251"), ("żółć", "iso8859-2")])
def test_utf8_under_another_encoding_is_named(text, encoding):
    corpus(SENTENCES)
    content = f"audio,text\nm/0.wav,plain\nm/1.wav,{text}\n"
    Path("m.csv").write_bytes(content.encode(encoding))
    assert "garbled_text" not in checked("m.csv", "--set", f"data.encoding={encoding}")["observations"]
    Path("m.csv").write_bytes(content.encode())
    assert "garbled_text" not in checked("m.csv")["observations"]
    garbled = checked("m.csv", "--set", f"data.encoding={encoding}")["observations"]["garbled_text"]
    assert lines_of(garbled) == (1, [3]) and garbled["first"][0]["detail"].endswith(f'for "{text}"')


def test_train_and_check_name_text_that_another_program_garbled(tmp_path):
    job = write_job(tmp_path)
    edit_rows(Path("valid.jsonl"), lambda rows: [rows[0], rows[1] | {"target": "Ã©tÃ©"}, *rows[2:]])
    assert lines_of(checked(job)["observations"]["garbled_text"]) == (1, [2])
    warned = " ".join(command("train", job).err.split())
    assert warned.count("looks like UTF-8") == 1 and "valid.jsonl:2: " in warned


def test_a_copy_of_another_rows_audio_is_observed():
    manifest = corpus(SENTENCES)
    shutil.copy("m/0.wav", "m/2.wav")
    report = checked(manifest)
    assert not report["problems"] and lines_of(report["observations"]["copied_audio"]) == (1, [3])


def test_notes_in_any_brackets_are_notes_and_not_rare_characters_or_digits():
    notes = ["<unk>", "{breath}", "（笑）", "【噪音】", "［咳］", "[speaker 2]"]
    seen = checked(corpus([*SENTENCES * 3, *(f"well {note} then we go" for note in notes)]), "--quick")["observations"]
    assert seen.keys() == {"bracketed_notes"} and seen["bracketed_notes"]["count"] == len(notes)


def test_transcripts_are_too_short_also_where_all_are_and_mandarin_is_not():
    assert checked(corpus(["yes", "no", ""], 9), "--quick")["observations"]["short_transcripts"]["count"] == 2
    assert not checked(corpus([*SENTENCES, "我们去公园散步吧"], [1, 1, 1, 1, 5], "mixed"), "--quick")["observations"]


def test_audio_that_another_set_names_is_not_unnamed_however_it_is_reached(tmp_path):
    rows = rows_in(corpus(SENTENCES * 2))
    Path("link").symlink_to("m")
    Path("m/deeper").mkdir()
    shutil.copy("m/0.wav", "m/deeper/elsewhere.wav")
    layouts.lines(tmp_path / "train.jsonl", rows[:4])
    layouts.lines(tmp_path / "valid.jsonl", [{**rows[4], "source": "link/4.wav"}])
    layouts.lines(tmp_path / "other.jsonl", [rows[5], {**rows[6], "offset": 99}])
    with_job = checked(write_job(tmp_path, {"data.test": "other.jsonl"}), "--quick")["observations"]["unnamed_audio"]
    assert [Path(example["file"]).name for example in with_job["first"]] == ["7.wav"]
    assert checked("train.jsonl", "--quick")["observations"]["unnamed_audio"]["count"] == 3


@needs_shared_data
@pytest.mark.parametrize("name", ["aishell1/test.jsonl", "librispeech/test.jsonl", "fsdd/test.jsonl"])
def test_real_corpora_give_no_observation(name):
    assert checked(SHARED / name, "--quick")["observations"] == {}


def test_a_job_gets_the_warnings_of_keys_that_do_nothing(tmp_path):
    job = write_job(tmp_path, {"checkpoint.keep_best": 2, "checkpoint.average_best": 4})
    assert "checkpoint.keep_best leaves only 2" in checked(job, "--quick")["warnings"][0]
    assert "Warning: checkpoint.average_best is 4" in command("check", job, "--quick").out


def test_silent_clips_and_rows_whose_times_were_not_read_are_problems_and_not_usable():
    rows = rows_in(corpus(SENTENCES, 6))
    soundfile.write("m/0.wav", np.zeros(8000), 8000)
    parts = [{"source": "m/3.wav", "target": text, "at": start} for start, text in enumerate(["first", "second"])]
    layouts.lines(Path("m.jsonl"), [*rows[:3], *parts])
    reasons = {problem["line"]: problem["reason"] for problem in checked("m.jsonl", "--clean", "c.jsonl")["problems"]}
    assert reasons.keys() == {1, 4, 5} and "all zero" in reasons[1] and "not read: at" in reasons[4]
    assert [row["target"] for row in rows_in("c.jsonl")] == SENTENCES[1:3]


def test_the_summary_says_nothing_of_trained_rows_under_left_out(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1, "data.batch_size": None, "data.batch_seconds": 0.5})
    Path("train/1.wav").unlink()
    soundfile.write("train/2.wav", np.random.default_rng(0).normal(0, 0.001, 8000), 8000)
    edit_rows(Path("train.jsonl"), lambda rows: [*rows[:2], rows[2] | {"target": ""}, *rows[3:]])
    trained, _, rest = command("train", job).out.partition("\nLeft out")
    assert "1 with an empty transcript" in trained and "longer than data.batch_seconds" in trained
    assert rest.splitlines()[1].startswith("Valid")

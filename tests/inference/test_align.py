import json
import shutil
import tarfile
from pathlib import Path

import pytest

import accel_asr
from scripts import tones
from tests.support import checked, command, read_rows, refused, sets

SPOKEN = ["abc dea bce", "ede ded ebe dab", "bad cab ace", "dec bed cede"]
TEXT = "Accabacca Cabaca.\r\n\r\n“Abc dea, bce!”\r\nBad cab ace — dec bed cede."
SHORT_PIECES = sets({"decode.max_seconds": 3, "decode.piece_seconds": 3})


@pytest.fixture
def cues(tmp_path):
    cues = tones.write_recording(tmp_path / "raw/talk.wav", SPOKEN, [1.0, 0.6, 0.6, 0.5])
    (tmp_path / "raw/talk.txt").write_bytes(TEXT.encode("utf-8-sig"))
    return cues


def test_it_keeps_the_users_text_and_reports_the_rest(listener, cues, tmp_path):
    Path("raw/lonely.txt").write_text("abc")
    out = command("align", listener, "raw", "-o", "out/aligned.jsonl", *SHORT_PIECES).out
    rows = read_rows("out/aligned.jsonl")
    assert [(row["key"], row["target"], row["confidence"]) for row in rows] == [
        ("talk-0001", "“Abc dea, bce!”", 1),
        ("talk-0002", "Bad cab ace — dec bed cede.", 1),
    ]
    for row, (start, end) in zip(rows, [cues[0][:2], (cues[2][0], cues[3][1])], strict=True):
        assert start - 0.35 < row["offset"] < start and end <= row["offset"] + row["duration"] < end + 0.35
    assert "text:   Accabacca Cabaca." in out and f"speech: {SPOKEN[1]}" in out and "lonely.txt: no audio has" in out
    assert "They have 9 of the 11 words" in out

    moved = shutil.move("out/aligned.jsonl", tmp_path / "moved.jsonl")
    found = checked(moved)
    assert found["utterances"] == 2 and not found["problems"]


def test_a_segment_of_a_recording_keeps_its_fields_and_the_length_limit_holds(listener, cues):
    row = {"key": "k", "source": "raw/talk.wav", "target": " ".join(SPOKEN[2:]), "offset": cues[2][0] - 0.3}
    Path("rows.jsonl").write_text(json.dumps(row | {"speaker": "s", "topic": "t", "source_len": 900}))
    settings = {"data.max_seconds": 2, "decode.max_seconds": 3}
    result = accel_asr.align(listener, "rows.jsonl", "aligned.jsonl", settings)
    rows = read_rows(result.manifest)
    assert [row["target"] for row in rows] == SPOKEN[2:] and (result.utterances, result.left_out) == (2, [])
    assert rows[1]["offset"] == pytest.approx(cues[3][0] - 0.25, abs=0.1)
    assert (rows[1]["key"], rows[1]["speaker"], rows[1]["topic"]) == ("k-0002", "s", "t") and "source_len" not in rows[
        1
    ]


def test_audio_in_a_shard_is_copied_and_only_its_own_unchanged_output_is_replaced(listener, cues):
    with tarfile.open("shard.tar", "w") as shard:
        for name in ("talk.wav", "talk.txt"):
            shard.add(f"raw/{name}", name)
    for _ in range(2):
        command("align", listener, "shard.tar", "-o", "aligned.jsonl", *SHORT_PIECES)
    Path("shard.tar").unlink()
    assert checked("aligned.jsonl")["utterances"] == 2

    assert "is one of the inputs" in refused("align", listener, "aligned.jsonl", "-o", "aligned.jsonl")
    assert "should end with .jsonl" in refused("align", listener, "raw", "-o", "aligned.srt")
    Path("aligned.jsonl").write_text(Path("aligned.jsonl").read_text().replace("Bad", "Bed"))
    assert "is not overwritten" in refused("align", listener, "raw", "-o", "aligned.jsonl")

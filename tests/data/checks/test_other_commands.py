"""`init` and `check` point to the command that suits the data."""

import shutil
from pathlib import Path

from scripts import tones
from tests.support import command, edit_rows, refused


def commands_named(text):
    return {name for name in ("align", "label", "audit") if f"accel-asr {name} MODEL" in text}


def both_name(data):
    Path("job.toml").unlink(missing_ok=True)
    by_init, by_check = (commands_named(command(name, data, expect=None).text) for name in ("init", "check"))
    assert by_init == by_check
    return by_init


def test_a_folder_is_pointed_to_label_or_align_for_what_it_holds(tmp_path):
    tones.write_recording(tmp_path / "raw/long.wav", ["abc"], [200])
    assert both_name("raw") == {"label"}
    assert "accel-asr label" in refused("init", "raw/long.wav")
    Path("raw/long.txt").write_text("abc " * 500)
    assert both_name("raw") == {"align"}

    for number, text in enumerate(tones.texts(20)):
        tones.write_recording(tmp_path / f"raw/{number}.wav", [text], [0])
        Path(f"raw/{number}.txt").write_text(text)
    shutil.copy("raw/0.wav", "raw/new.wav")
    assert both_name("raw") == {"align", "label"}


def test_a_transcript_that_cannot_fit_its_audio_points_to_audit(tmp_path):
    manifest = tones.write_corpus(tmp_path / "rows.jsonl", tones.texts(20))
    assert both_name(manifest) == set()
    edit_rows(manifest, lambda rows: rows[3].update(target="abc " * 30))
    assert both_name(manifest) == {"audit"}

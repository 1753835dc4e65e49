from pathlib import Path

import numpy as np
import soundfile

from scripts import tones
from tests import voice
from tests.launching import run_on_ranks, task
from tests.support import command, read_rows, sets


def test_two_ranks_write_what_one_process_writes(tmp_path, listener):
    for number in range(3):
        sentences = ["abc dea bce", "bad cab ace", "dec bed cede"][number:]
        tones.write_recording(tmp_path / f"raw/{number}.wav", sentences, [0.6] * len(sentences))
        Path(f"raw/{number}.txt").write_text("abc dea bce dec bed cede")
        wave = np.concatenate([voice.talk(1, number), tones.speak("abc"), voice.talk(1), voice.hiss(3), voice.talk(1)])
        soundfile.write(f"voice-{number}.wav", wave, voice.RATE)
    commands = {
        "align": ("raw", ""),
        "label": (*(f"voice-{number}.wav" for number in range(3)), "--min-confidence", 0, ""),
        "audit": ("raw", "/ranked.jsonl"),
    }
    one_by_one = sets({"data.batch_size": 1})
    tasks = {
        name: task(name, listener, *words[:-1], *one_by_one, "-o", f"{name}-2") for name, words in commands.items()
    }
    tasks["taken"] = task("label", listener, "voice-0.wav", "-o", "raw/0.txt")
    results = run_on_ranks(tmp_path, "ddp", tasks)
    assert [result.code for result in results.values()] == [0, 0, 0, 2]
    for name, (*words, file) in commands.items():
        out = command(name, listener, *words, *one_by_one, "-o", f"{name}-1").out
        assert len(read_rows(f"{name}-1{file}")) >= 3 and read_rows(f"{name}-1{file}") == read_rows(f"{name}-2{file}")
        assert out.replace(f"{name}-1", f"{name}-2") == results[name].out

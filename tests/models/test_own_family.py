"""A user's family plugs into `init`, `train`, `export` and `load_model` from a folder of its own."""

import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from safetensors.torch import load_file

import accel_asr
from scripts import tones
from tests.models.support import by_the_card
from tests.support import command, refused, sets, tensors

SOURCE = '''
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from accel_asr.job import ModelSection
from accel_asr.models import Family
from accel_asr.models import Output
from accel_asr.models import Transcript
from accel_asr.models import Word

USAGE = """\\
import pathlib

text = pathlib.Path(folder, "word.txt").read_text()
"""


class Options(ModelSection):
    word: str = "unset"


class Loudness(nn.Linear):
    def forward(self, levels, seconds):
        return Output(super().forward(levels).square().sum())


def write_plain(family, model, folder):
    save_file(model.state_dict(), folder / "weights.safetensors")
    (folder / "word.txt").write_text(family.options.word)
    return USAGE


def write_word(family, model, folder):
    (folder / "word.txt").write_text(family.options.word)
    return USAGE


class Parrot(Family):
    """Hears the same word in the middle half of any audio."""

    Options = Options
    exporters = {"plain": write_plain, "word": write_word}

    @classmethod
    def suggest(cls, context):
        word = context.corpus.utterances[0].target
        comment = f"the first of {len(context.corpus)} transcripts"
        return super().suggest(context) | {"model.word": (word, comment), "train.epochs": (2, "it learns fast")}

    def build(self):
        return Loudness(1, 1)

    def collate(self, utterances, waves):
        levels = torch.tensor([[float(np.std(wave))] for wave in waves])
        return {"levels": levels, "seconds": [len(wave) / self.sample_rate for wave in waves]}

    def count(self, inputs):
        return len(inputs["levels"])

    def decode(self, model, inputs, settings):
        word = self.options.word
        return [
            Transcript(word, [(0.0, end, word)], [Word(word, end / 4, 3 * end / 4, 0.5)], confidence=min(end / 10, 1))
            for end in inputs["seconds"]
        ]
'''
QUIET = sets({"log.trackers": []})


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """Writes the family into `code/` and a corpus beside it. The module is forgotten after the test."""
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    (tmp_path / "code").mkdir()
    (tmp_path / "code/parrot.py").write_text(SOURCE)
    tones.write_corpus(tmp_path / "clips.jsonl", ["bad", *tones.texts(11)])
    yield
    sys.modules.pop("parrot", None)


def test_init_imports_the_family_from_the_jobs_folder_or_from_code_dir():
    arguments = ["clips.jsonl", "--family", "parrot:Parrot"]
    assert "--set model.code_dir=FOLDER" in refused("init", *arguments)
    command("init", *arguments, "--set", "model.code_dir=code")
    model = tomllib.loads(Path("job.toml").read_text())["model"]
    assert model == {"family": "parrot:Parrot", "word": "bad", "code_dir": "code"}
    command("init", *arguments, "-o", "code/job.toml")
    assert tomllib.loads(Path("code/job.toml").read_text())["model"] == {"family": "parrot:Parrot", "word": "bad"}


def test_the_family_suggests_keys_trains_exports_and_gives_word_times(tmp_path):
    command("init", "clips.jsonl", "--family", "parrot:Parrot", "-o", "code/job.toml", *QUIET)
    lines = Path("code/job.toml").read_text().splitlines()
    assert 'word = "bad"  # the first of 12 transcripts' in lines and "epochs = 2  # it learns fast" in lines
    command("train", "code/job.toml")
    run = tmp_path / "code/runs/clips"

    allowed = {"model.code_dir": "code"}
    command("export", run / "average", "-o", "default", *sets(allowed))
    assert json.loads(Path("default/accel-asr-export.json").read_text())["format"] == "plain"
    assert load_file("default/weights.safetensors")["weight"] == tensors(run / "average")["weight"]
    assert by_the_card(tmp_path / "default", "clips/0.wav") == "bad"
    command("export", run, "--format", "word", "-o", "second", *sets(allowed))
    assert {path.name for path in Path("second").iterdir()} == {"word.txt", "README.md", "accel-asr-export.json"}
    assert "Those that do: plain, word" in refused("export", run, "--format", "onnx", "-o", "third", *sets(allowed))

    model = accel_asr.load_model(run, allowed | {"decode.max_seconds": 4, "decode.piece_seconds": 4})
    noise = np.random.default_rng(0).normal(0, 0.1, 7 * 16_000)
    short = model.transcribe(noise[:32_000], 16_000)
    assert short == accel_asr.Transcript("bad", [(0.0, 2.0, "bad")], [("bad", 0.5, 1.5, 0.5)], 0.2)

    soundfile.write("long.wav", noise, 16_000)
    long = model.transcribe("long.wav")
    assert len(long.segments) > 1 and long.text.split() == ["bad"] * len(long.segments)
    assert long.segments[0][0] == 0 and long.segments[-1][1] == pytest.approx(7)
    for word, (start, end, _) in zip(long.words, long.segments, strict=True):
        quarter = (end - start) / 4
        assert (word.start, word.end) == pytest.approx((start + quarter, end - quarter), abs=0.002)
    lengths = np.array([end - start for start, end, _ in long.segments])
    assert long.confidence == pytest.approx(np.average(lengths / 10, weights=lengths), abs=0.001)

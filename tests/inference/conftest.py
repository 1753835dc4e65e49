import numpy as np
import pytest

from accel_asr.data.audio import vad
from scripts import tones
from tests.support import EAGER_CONFORMER, LEARNT, command, write_job


@pytest.fixture(scope="session")
def listener(tmp_path_factory):
    """The run of a Conformer that has learnt the tones."""
    folder = tmp_path_factory.mktemp("listener")
    tones.write_corpus(folder / "train.jsonl", tones.texts(200, 0, 9))
    command("train", write_job(folder, {**LEARNT, **EAGER_CONFORMER, "train.epochs": 8, "model.subsampling": 2}))
    return folder / "run"


@pytest.fixture
def tones_are_speech(monkeypatch):
    """The real detector takes tones for no speech. This one takes everything loud for speech, except a steady hum."""

    def find_speech(waves):
        found = []
        for wave in waves:
            levels = wave[: len(wave) // 512 * 512].reshape(-1, 512).std(1)
            is_loud = np.convolve((levels > 0.02) & (levels < 0.3), np.ones(3), "same") > 0
            found.append(vad._find_speech_ranges(is_loud, len(wave) / vad.SAMPLE_RATE))
        return found

    monkeypatch.setattr(vad, "find_speech_in_waves", find_speech)

import os
import platform
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from accel_asr.data.audio import vad
from scripts import tones
from tests.models.tiny import Tiny
from tests.support import EAGER_CONFORMER, LEARNT, command, write_job

os.environ["ACCELERATE_USE_CPU"] = "1"  # identical bits are promised on a CPU only
if platform.machine() == "x86_64":  # so that "auto" means fp32 on any cores, in the processes that tests start
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
os.environ["MODELSCOPE_DOWNLOAD_MAX_RETRIES"] = "0"  # it is read at import, and the retries would wait for 30 s
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run tests/gpu on real GPUs, and fail if there is none.")


@pytest.fixture(autouse=True, scope="session")
def _with_its_own_cache(tmp_path_factory):
    os.environ["ACCEL_ASR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def _on_cores_without_bf16():
    with mock.patch("torch.backends.cpu.get_cpu_capability", return_value="AVX2"):
        yield


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    from tests.models.funasr.small import Small

    return Small(tmp_path_factory.mktemp("funasr"))


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    command("train", write_job(folder, {"data.test": "valid.jsonl"}))
    return folder.rename(folder.with_name(f"{folder.name}-gone"))


@pytest.fixture
def finished(_finished, tmp_path):
    """A finished run of 3 epochs of 8 steps, moved here with its job and its data."""
    shutil.copytree(_finished, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


@pytest.fixture
def uncut_loops(monkeypatch):
    """For comparisons with other runtimes. A random model loops, and they do not cut that."""
    monkeypatch.setattr("accel_asr.models.pretrained.tokens._find_loop_start", len)


@pytest.fixture
def short_hypotheses(monkeypatch):
    """Ends every decoder after 16 tokens. A random model writes up to its limit, which takes most of a test's time."""
    monkeypatch.setattr("accel_asr.models.pretrained.tokens._MAX_TOKENS_PER_SECOND", 0)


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

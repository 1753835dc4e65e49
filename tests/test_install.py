"""Installs outside the checkout, where nothing can be imported but what the package says that it needs."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from accel_asr import __version__
from tests.support import ROOT, write_job

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
EXTRAS = {
    "pretrained": "accel_asr.models.speech_llm.family, peft, whisper_normalizer.english",
    "funasr": "accel_asr.models.funasr.export, accel_asr.cli.init.funasr_config, "
    "funasr.models.paraformer.model, kaldi_native_fbank",
    "deepspeed": "accel_asr.engine.zero",
    "parquet": "pyarrow.parquet",
    "ctranslate2": "accel_asr.models.whisper.export, ctranslate2.converters",
    "onnx": "accel_asr.models.conformer.export, onnxruntime, onnxscript",
    "sherpa-onnx": "accel_asr.models.conformer.export, onnxruntime, onnxscript, sherpa_onnx",
    "wandb": "wandb",
    "demo": "accel_asr.cli.demo.walkthrough, piper, transformers, sherpa_onnx",
}


def run(*words, **environment):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=clean, check=False)
    return result.returncode, result.stdout + result.stderr


def succeeds(*words, **environment):
    code, output = run(*words, **environment)
    assert code == 0, output
    return output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository with the files that git tracks here, or would track."""
    folder = tmp_path_factory.mktemp("repository")
    for name in succeeds("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
    ):
        succeeds("git", "-C", folder, *words)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    succeeds(*PIP, "wheel", *OFFLINE, "-w", folder := tmp_path_factory.mktemp("wheel"), repository)
    return next(folder.iterdir())


def installed(source, folder, extra=""):
    """Installs the package into a new environment, and returns the paths of its Python and its `accel-asr`.

    The package's requirements are linked in from the current environment, so nothing is downloaded.
    """
    venv.create(folder, symlinks=True)
    new_site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    current_site = Path(sysconfig.get_path("purelib"))
    succeeds(*PIP, "install", *OFFLINE, "--ignore-installed", "--prefix", folder, source)
    (package,) = importlib.metadata.distributions(path=[str(new_site)])
    pending = [(package, extra)]
    seen = set()
    while pending:
        dependent, dependent_extra = pending.pop()
        for requirement in map(Requirement, dependent.requires or ()):
            if requirement.marker is not None and not requirement.marker.evaluate({"extra": dependent_extra}):
                continue
            dependency = importlib.metadata.distribution(requirement.name)
            assert requirement.specifier.contains(dependency.version, prereleases=True)
            for name in {path.parts[0] for path in dependency.files} - {"..", "__pycache__"}:
                if not (new_site / name).exists():
                    (new_site / name).symlink_to(current_site / name)
            for dependency_extra in ("", *requirement.extras):
                if (canonicalize_name(requirement.name), dependency_extra) not in seen:
                    seen.add((canonicalize_name(requirement.name), dependency_extra))
                    pending.append((dependency, dependency_extra))
    return [folder / "bin/python", folder / "bin/accel-asr"]


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_the_base_install_trains_shows_and_reports(tmp_path, repository, wheel, way):
    program = installed(wheel if way == "wheel" else f"git+{repository.as_uri()}", tmp_path / "environment")
    job = write_job(tmp_path, {"train.epochs": 1, "log.trackers": None})
    assert succeeds(*program, "--version").strip() == f"accel-asr {__version__}"
    assert "Finished at step 8" in succeeds(*program, "train", job)
    assert "Finished at step 8" in succeeds(*program, "status", "run")
    succeeds(*program, "report", "run")
    assert list(tmp_path.glob("environment/lib/*/site-packages/accel_asr/py.typed"))
    assert "<audio" in Path("report.html").read_text()
    code, output = run(*program, "train", job, "--set", "model.family=whisper")
    assert code == 2 and 'pip install "accel-asr[pretrained]"' in output
    asked = {"_ACCEL_ASR_COMPLETE": "complete_bash", "COMP_WORDS": "accel-asr tra", "COMP_CWORD": "1"}
    assert succeeds(*program, **asked).split() == ["train", "transcribe"]


@pytest.mark.matrix
@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_is_enough_by_itself(tmp_path, wheel, extra):
    python, _ = installed(wheel, tmp_path / "environment", extra)
    succeeds(python, "-c", f"import {EXTRAS[extra]}", DS_ACCELERATOR="cpu")

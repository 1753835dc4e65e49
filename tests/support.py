"""Jobs, commands and readers that the tests share."""

import contextlib
import io
import json
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import tomlkit
import torch
from safetensors.torch import load_file

from accel_asr.cli import app as cli
from accel_asr.training.loop import Loop
from scripts import tones
from scripts.crash_test import comparable_metrics

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason="the speech in ../shared/data is absent")

# Dropout and augmentation are on. The 22 training clips make 8 micro-batches, of which the last is short.
MICRO = {
    "output_dir": "run",
    "data.train": "train.jsonl",
    "data.valid": "valid.jsonl",
    "data.batch_size": 3,
    "model.width": 16,
    "model.heads": 2,
    "model.feed_forward": 20,
    "model.layers": 2,
    "model.kernel": 3,
    "model.subsampling_channels": 4,
    "model.mel_bins": 20,
    "optim.warmup_steps": 2,
    "train.epochs": 3,
    "train.log_every": 1,
    "train.threads": 1,
    "log.trackers": [],
}

# A command that takes a stored run of the toy family must be allowed to import it.
TOY_CODE = ("--set", f"model.code_dir={ROOT}")

# With these settings, a tiny model learns the easy corpus in seconds.
LEARNT = {"augment.enabled": False, "data.batch_size": 8, "optim.lr": 0.01, "train.epochs": 10}
LEARNT |= {"train.valid_every": 9999, "train.log_every": 100, "optim.warmup_steps": 20}
EAGER_CONFORMER = {"model.width": 32, "model.feed_forward": 64, "model.layers": 1, "model.ctc_weight": 1.0}
EAGER_CONFORMER |= {"model.pad_seconds": 0.05, "decode.method": "greedy"}
AN4_METHODS = {"model.attention": False, "model.ctc_consistency": 0.2, "model.intermediate_ctc": 0.3}


def write_easy_corpus(folder, *more_texts, longest=3):
    tones.write_corpus(folder / "train.jsonl", [*tones.texts(240, 0, longest), *more_texts])
    tones.write_corpus(folder / "valid.jsonl", tones.texts(12, 1, longest))


def write_job(folder, settings=None, name="job.toml", base=MICRO):
    """A job, and its corpus if the folder has none. A setting of None is removed."""
    for split, count, seed in (("train", 22, 0), ("valid", 7, 1)):
        if not (folder / f"{split}.jsonl").exists():
            tones.write_corpus(folder / f"{split}.jsonl", tones.texts(count, seed))
    table = {}
    for dotted, value in {**base, **(settings or {})}.items():
        *section, key = dotted.split(".")
        if value is not None:
            (table.setdefault(section[0], {}) if section else table)[key] = (
                str(value) if isinstance(value, Path) else value
            )
    (folder / name).write_text(tomlkit.dumps(table), encoding="utf-8")
    return folder / name


def toy_job(folder, settings=None, name="job.toml"):
    """A job for the family in `toy.py`."""
    base = {key: value for key, value in MICRO.items() if not key.startswith("model.")}
    return write_job(folder, settings, name, {**base, "model.family": "tests.toy:ToyFamily"})


def sets(settings):
    """`--set` arguments."""
    shown = {key: json.dumps(str(value) if isinstance(value, Path) else value) for key, value in settings.items()}
    return [word for key, value in shown.items() for word in ("--set", f"{key}={value}")]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


@contextlib.contextmanager
def stopping_at(step):
    """Send this process a real SIGTERM during that step."""
    train_step = Loop.train_step

    def signalled(loop, *arguments):
        if loop.state.step == step:
            signal.raise_signal(signal.SIGTERM)
        return train_step(loop, *arguments)

    with mock.patch.object(Loop, "train_step", signalled):
        yield


def train_a_talker(job, *arguments):
    """A Conformer that has learnt next to nothing writes nothing. This one writes letters to compare."""
    with mock.patch("accel_asr.models.conformer.network._make_ctc_head", torch.nn.Linear):
        command("train", job, *sets({"optim.lr": 1e-5}), *arguments)


def command(*arguments, expect=0, stop_at=None):
    """Run a command in this process."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    # With every library loaded, Accelerate's full collections would take longer than these tiny runs.
    uncollected = mock.patch("accelerate.utils.memory.gc")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), stopping_at(stop_at), uncollected:
        code = cli.run([str(argument) for argument in arguments])
    result = Result(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
    if expect is not None:
        assert code == (75 if stop_at else expect), result.text
    return result


def refused(*arguments):
    """The message of a command that must end with exit code 2."""
    result = command(*arguments, expect=2)
    assert "Traceback" not in result.text
    return result.err


def checked(*arguments):
    """What `check --json` prints."""
    result = command("check", *arguments, "--json", expect=None)
    found = json.loads(result.out or "{}")
    assert found and result.code == (2 if found["problems"] else 0), result.text
    return found


def events(run, event=None):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if event in (None, line["event"])]


def losses(run):
    return [line["loss"] for line in events(run, "train")]


def checkpoints(run):
    return sorted((run / "checkpoints").iterdir())


def saved_steps(run):
    return [int(path.name.removeprefix("step-")) for path in checkpoints(run)]


def tensors(folder, stem="model"):
    """Read with safetensors alone. For a run, its newest checkpoint's."""
    folder = checkpoints(folder)[-1] if (folder / "checkpoints").is_dir() else folder
    found = {name: one for path in folder.glob(f"{stem}*.safetensors") for name, one in load_file(path).items()}
    assert found, f"{folder} has no {stem} tensors"
    return found


def state(folder):
    folder = checkpoints(folder)[-1] if (folder / "checkpoints").is_dir() else folder
    return json.loads((folder / "state.json").read_text())


def status(run):
    return json.loads((run / "run.json").read_text())["status"]


def assert_identical(run, other):
    """The same weights, optimizer state and log, bit for bit."""
    for stem in ("model", "optimizer"):
        torch.testing.assert_close(tensors(run, stem), tensors(other, stem), rtol=0, atol=0)
    assert comparable_metrics(run) == comparable_metrics(other)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def edit_rows(manifest, change):
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    manifest.write_text("".join(json.dumps(row) + "\n" for row in change(rows) or rows))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.unlink()  # it may be linked into another run
    path.write_bytes(content)


def read_rows(manifest):
    return [json.loads(line) for line in Path(manifest).read_text(encoding="utf-8").splitlines()]

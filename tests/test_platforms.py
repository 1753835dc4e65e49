"""Windows, SLURM, network mounts, sharded weights, downloads and trackers."""

import errno
import fcntl
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from accelerate import PartialState
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from accel_asr.cli.demo import corpus
from accel_asr.errors import RunError, UserError
from accel_asr.models.weights.files import shard_names
from accel_asr.reporting.trackers import TrackerConfig, Trackers
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.status import set_status
from accel_asr.utils import disk
from tests.hubs import Hub
from tests.models.support import untrained
from tests.reporting.test_trackers import records
from tests.support import ROOT, checkpoints, command, events, refused, sets, status, tensors, write_job

INDEX = "model.safetensors.index.json"
SHARDS = ("first[1].safetensors", "more/second.safetensors")

AS_ON_WINDOWS = """
import runpy, signal, sys
sys.platform, sys.modules["fcntl"] = "win32", None
del signal.SIGUSR1, signal.SIGHUP
"""


@pytest.mark.parametrize(
    "start",
    [
        "from accel_asr.cli.app import main; main()",
        "runpy.run_module('accel_asr', run_name='__main__')",
        "import accel_asr; accel_asr.train('job.toml')",
        "from accel_asr.models import Family",
    ],
)
def test_windows_gets_one_line_that_names_wsl(start):
    words = [sys.executable, "-c", AS_ON_WINDOWS + start]
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    (line,) = (done.stdout + done.stderr).splitlines()
    assert "WSL" in line and done.returncode == 1


def test_the_slurm_script_asks_for_cores_and_passes_them_to_srun(tmp_path):
    for name, body in {"srun": 'printf "%s\\n" "$@" > srun.txt', "scontrol": "echo 127.0.0.1"}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "NNODES": "1", "GPUS_ON_NODE": "8", "JOB_NODELIST": "here", "CPUS_PER_TASK": "48"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    script = ROOT / "scripts/train.sbatch"
    subprocess.run(["bash", script, "job.toml", "run"], env={**environment, "PATH": f"{tmp_path}:{os.defpath}"})
    arguments = (tmp_path / "srun.txt").read_text().splitlines()
    assert "--cpus-per-task=48" in arguments[: arguments.index("bash")]
    assert "\n#SBATCH --cpus-per-task=" in script.read_text().partition("\nset -u")[0]


def failing(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def limit_the_mount(monkeypatch, folder, number):
    """Below `folder`, all that a plain mount may lack fails with that error number."""

    def limited(real, place=0, only_folders=False):
        def call(*arguments, **options):
            target = arguments[place]
            target = target.fileno() if hasattr(target, "fileno") else target
            path = Path(f"/proc/self/fd/{target}" if isinstance(target, int) else os.fsdecode(target)).resolve()
            if path.is_relative_to(folder) and (path.is_dir() or not only_folders):
                raise OSError(number, os.strerror(number))
            return real(*arguments, **options)

        return call

    for name, place in {"chmod": 0, "fchmod": 0, "utime": 0, "link": 1, "symlink": 1}.items():
        monkeypatch.setattr(os, name, limited(getattr(os, name), place))
    monkeypatch.setattr(os, "fsync", limited(os.fsync, only_folders=True))
    monkeypatch.setattr(fcntl, "flock", limited(fcntl.flock))


needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for a mount reads /proc")


@needs_proc
@pytest.mark.parametrize(
    "number",
    [errno.ENOTSUP, *(pytest.param(n, marks=pytest.mark.matrix) for n in (errno.EINVAL, errno.EPERM, errno.ENOSYS))],
    ids=errno.errorcode.get,
)
def test_a_run_is_saved_resumed_averaged_and_exported_on_a_plain_mount(tmp_path, monkeypatch, tiny, number):
    job = tiny.job(tmp_path, "whisper-lora", {"output_dir": "mount/run", "train.valid_at_start": False})
    limit_the_mount(monkeypatch, tmp_path / "mount", number)
    monkeypatch.setenv("ACCEL_ASR_CACHE", str(tmp_path / "mount/cache"))
    assert "has no locks" in command("train", job, stop_at=2).err
    indexes = set(Path("mount/cache").iterdir())
    command("resume", "--ckpt", "mount/run", "--set", "output_dir=mount/branch")
    assert set(Path("mount/cache").iterdir()) == indexes
    command("export", "mount/branch", "-o", "mount/export")
    command("export", "mount/branch", "--format", "ctranslate2", "-o", "mount/ct2")
    assert Path("mount/ct2/tokenizer.json").is_file()
    set_status(RunDir(Path("mount/run")), "running", 2)
    assert json.loads(command("status", "mount/run", "--json").out)["status"] == "running"
    assert status(tmp_path / "mount/branch") == "finished"
    assert tensors(tmp_path / "mount/branch/average") and tensors(tmp_path / "mount/export")


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_real_failure_of_the_disk_is_still_an_error(tmp_path, monkeypatch, number):
    (file := tmp_path / "file").touch()
    for module, name in ((os, "fsync"), (os, "chmod"), (fcntl, "flock")):
        monkeypatch.setattr(module, name, failing(number))
    for action, path in (
        (disk.sync, tmp_path),
        (disk.sync, file),
        (disk.share_like_its_folder, file),
        (disk.lock, file),
    ):
        with pytest.raises(OSError, match=os.strerror(number)):
            action(path)


def test_a_file_whose_upload_is_not_permitted_is_not_taken_for_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EPERM))
    with pytest.raises(PermissionError):
        disk.write_file(tmp_path / "file", b"content")
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    disk.write_file(tmp_path / "file", b"content")
    assert (tmp_path / "file").read_bytes() == b"content"


def test_weights_are_as_readable_as_their_folder(finished):
    folder = checkpoints(finished)[-1]
    assert stat.S_IMODE((folder / "model.safetensors").stat().st_mode) == folder.stat().st_mode & 0o666


def write_shards(folder, weights, names=SHARDS, index=INDEX, save=save_file):
    """Beside them lies a shard of an earlier save, which has the usual name and other values."""
    weight_map = {tensor: names[number % len(names)] for number, tensor in enumerate(weights)}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save({tensor: value for tensor, value in weights.items() if weight_map[tensor] == name}, folder / name)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    save_file({tensor: value + 1 for tensor, value in weights.items()}, folder / "model-00001-of-00001.safetensors")


@pytest.fixture
def sharded(tmp_path, tiny):
    folder = shutil.copytree(tiny["whisper"], tmp_path / "sharded")
    write_shards(folder, load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    return folder


def assert_starts_as_the_tiny_whisper(tmp_path, tiny, settings):
    _, wanted = untrained(tiny.job(tmp_path, "whisper"))
    _, found = untrained(tiny.job(tmp_path, "whisper", settings))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_pretrained_folder_is_read_by_its_index(tmp_path, tiny, sharded):
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, {"model.pretrained": sharded})


def test_an_index_whose_shards_are_all_gone_yields_to_the_single_file(tmp_path, tiny, sharded):
    for name in SHARDS:
        (sharded / name).unlink()
    shutil.copy(tiny["whisper"] / "model.safetensors", sharded)
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, {"model.pretrained": sharded})


@pytest.mark.parametrize("source", ["weights", f"weights/{INDEX}"])
def test_init_from_is_read_by_its_index(finished, tmp_path, source):
    write_shards(tmp_path / "weights", tensors(finished))
    settings = {"output_dir": "new", "model.init_from": source, "optim.lr": 0.0, "train.steps": 1}
    command("train", "job.toml", *sets({**settings, "train.valid_at_start": False}))
    found = tensors(tmp_path / "new")
    assert all(torch.equal(found[name], value) for name, value in tensors(finished).items() if value.ndim > 1)


def point_outside(folder, spell):
    outside = (folder / SHARDS[0]).rename(folder.parent / "outside.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARDS[0], spell(outside)))


def mix_two_saves(folder):
    shutil.copy(folder / "model-00001-of-00001.safetensors", folder / SHARDS[1])


DAMAGE = {
    "missing: more/second": lambda folder: (folder / SHARDS[1]).unlink(),
    '"../outside.safetensors", which is outside': lambda folder: point_outside(folder, lambda path: f"../{path.name}"),
    "is outside its folder": lambda folder: point_outside(folder, str),
    "is damaged": lambda folder: (folder / INDEX).write_text('{"weight_map": {'),
    "is not a sound safetensors file": lambda folder: os.truncate(folder / SHARDS[0], 5000),
    "of different saves": mix_two_saves,
    "two sets of weights": lambda folder: shutil.copy(folder / SHARDS[0], folder / "model.safetensors"),
    f"no {INDEX}": lambda folder: (folder / INDEX).unlink(),
}


@pytest.mark.parametrize("key", ["model.pretrained", "model.init_from"])
@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_shards_are_refused_with_the_cause(tmp_path, tiny, sharded, key, message):
    DAMAGE[message](sharded)
    assert message in refused("train", tiny.job(tmp_path, "whisper", {key: sharded}))


_JSON = st.recursive(
    st.none() | st.integers() | st.text("./ab", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["weight_map", "a"]), inner),
)


@given(weight_map=_JSON | st.dictionaries(st.text("ab", max_size=2), st.text("./a", max_size=6)))
def test_any_index_is_refused_or_stays_in_its_folder(tmp_path, weight_map):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    try:
        names = shard_names(tmp_path / INDEX)
    except UserError:
        return
    assert names and all((tmp_path / name).resolve().is_relative_to(tmp_path) for name in names)


@pytest.mark.funasr
def test_the_language_model_of_a_funasr_model_is_read_by_its_index(tmp_path):
    from accel_asr.models.funasr.origin import Origin
    from accel_asr.models.funasr.weights import read_weights

    weights = {"a": torch.ones(2), "b": torch.zeros(2)}
    write_shards(tmp_path / "lm", weights)
    (tmp_path / "config.yaml").write_text("model: FunASRNano\nllm_conf:\n  init_param_path: lm\n")
    torch.testing.assert_close(read_weights(Origin.open(tmp_path)), {"llm.a": weights["a"], "llm.b": weights["b"]})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With empty caches, no pauses between tries, and no way to any other host."""
    server, resolve = Hub(), socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", host
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope-cache"))
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_MAX_RETRIES", "0")
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("name", "fault"), [(SHARDS[1], "cut"), (SHARDS[1], "refused"), ("tokenizer.json", "cut")])
def test_a_download_that_breaks_off_gives_a_message_and_continues(tmp_path, tiny, sharded, hub, name, fault):
    hub.publish(sharded)
    hub.faults[name] = fault
    settings = {"model.pretrained": "acme/whisper"}
    job = tiny.job(tmp_path, "whisper", settings)
    assert "acme/whisper" in (said := command("train", job, expect=1).err) and "Run the command again" in said

    hub.is_down = True
    assert "could not be had from the hub" in refused("train", job), "half a snapshot must not pass for a whole one"

    hub.is_down, hub.faults = False, {}
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, settings)
    assert sorted(hub.sent) == sorted(set(hub.files) - {"model-00001-of-00001.safetensors"})

    hub.is_down = True
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, settings)


def test_a_hubs_pickled_shards_are_found_by_their_index_and_only_if_allowed(tmp_path, tiny, hub):
    folder = shutil.copytree(tiny["whisper"], tmp_path / "pickled")
    write_shards(folder, tensors(folder), ("a.bin", "b.bin"), "pytorch_model.bin.index.json", torch.save)
    (folder / "model.safetensors").unlink()
    hub.publish(folder)
    settings = {"model.pretrained": "acme/whisper"}
    assert "allow_pickle" in refused("train", tiny.job(tmp_path, "whisper", settings)) and "a.bin" not in hub.sent
    assert_starts_as_the_tiny_whisper(tmp_path, tiny, {**settings, "model.allow_pickle": True})


def test_a_voice_of_the_demo_that_breaks_off_gives_a_message_and_continues(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", piper := mock.Mock())
    hub.files = {voice + end: (voice + end).encode() for voice in corpus.VOICE_FILES for end in ("", ".json")}
    hub.faults[corpus.VOICE_FILES[1]] = "cut"
    with pytest.raises(RunError, match="Run the command again"):
        corpus.load_voices()
    hub.faults = {}
    corpus.load_voices()
    assert Path(piper.PiperVoice.load.call_args[0][0]).read_text() == corpus.VOICE_FILES[1]
    assert sorted(hub.sent) == sorted(hub.files)


@pytest.mark.funasr
def test_a_download_from_modelscope_that_breaks_off_gives_a_message_and_continues(hub):
    from accel_asr.models.funasr.origin import from_modelscope

    hub.files = {"config.yaml": b"model: Paraformer", "am.mvn": b"statistics" * 100}
    hub.faults["am.mvn"] = "cut"
    with pytest.raises(UserError, match="run the command again"):
        from_modelscope("acme/model", "master")
    hub.faults = {}
    assert (from_modelscope("acme/model", "master") / "am.mvn").read_bytes() == hub.files["am.mvn"]
    assert hub.sent == ["config.yaml", "am.mvn"]


def test_wandb_keeps_the_steps_that_a_resume_logs_again(tmp_path, monkeypatch):
    import wandb

    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    PartialState()  # Accelerate's trackers need it
    found = []
    for checkpoint, losses in ((0, {10: 1.0, 20: 2.0, 30: 3.0}), (10, {20: 2.5, 30: 3.5, 40: 4.5})):
        trackers = Trackers(RunDir(tmp_path), TrackerConfig(["wandb"], checkpoint, {}), pytest.fail)
        for step, loss in losses.items():
            trackers.log("train", step, {"loss": loss})
        log = Path(wandb.run.settings.sync_file)
        trackers.close()
        wandb.teardown()
        found += records(log)
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in found]
    rows = [row for row in rows if row]
    numbers = [row["_step"] for row in rows]
    assert numbers == sorted(set(numbers)), "W&B drops a row whose number it has passed"
    assert {row["step"]: row["train/loss"] for row in rows} == {10: 1.0, 20: 2.5, 30: 3.5, 40: 4.5}
    assert {record.metric.step_metric for record in found if record.metric.glob_name == "*"} == {"step"}
    assert len({record.run.run_id for record in found if record.HasField("run")}) == 1


@pytest.mark.parametrize("kept", [0, 1])
def test_tensorboard_shows_each_step_once_with_the_resumed_values(tmp_path, kept):
    settings = {"log.trackers": ["tensorboard"], "train.epochs": 2, "train.valid_at_start": True}
    command("train", write_job(tmp_path, settings), stop_at=12)
    run = tmp_path / "run"
    for folder in checkpoints(run)[kept:]:  # as if it had been killed before these saves
        shutil.rmtree(folder)
    (run / "run.json").write_text(json.dumps({**json.loads((run / "run.json").read_text()), "step": 0}))
    (first,) = (run / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # files are read by name, which has whole seconds
    command("resume", "--ckpt", "run", "--set", "optim.lr=0.01")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for event in ("train", "valid"):
        shown = [(point.step, point.value) for point in board.Scalars(f"{event}/loss")]
        assert shown == [(line["step"], pytest.approx(line["loss"])) for line in events(run, event)]

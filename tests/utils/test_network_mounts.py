"""Runs on mounts that lack locks, links, permissions or folder syncs, as network and object stores do."""

import errno
import fcntl
import json
import os
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest

from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.status import set_status
from accel_asr.utils import disk
from tests.support import checkpoints, command, status, tensors


def failing(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def limit_the_mount(monkeypatch, folder, number):
    """Makes every call that a limited mount may not support fail with that error number, for paths below `folder`."""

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

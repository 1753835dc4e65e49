"""A damaged cache of indexes is built again."""

from pathlib import Path

from accel_asr.training.setup import data as run_data
from tests.support import assert_identical, command, write_job


def test_any_zeroed_file_of_the_cache_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setattr(run_data, "_MIN_CACHED_ROWS", 0)
    job = write_job(tmp_path, {"data.cache_dir": "cache", "data.valid": None, "train.epochs": None, "train.steps": 1})
    command("train", job, "--set", "output_dir=first")
    for number, pattern in enumerate(["rows.bin", "end.bin", "seconds.bin", "index.json", "selection-*/rows.bin"]):
        paths = list(Path("cache").glob(f"index-*/{pattern}"))
        assert paths
        for path in paths:
            path.write_bytes(bytes(path.stat().st_size))
        command("train", job, "--set", f"output_dir={number}x")
        assert_identical(tmp_path / f"{number}x", tmp_path / "first")

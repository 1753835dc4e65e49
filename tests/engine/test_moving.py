"""Resuming in new processes: on the same engine, on others, and on another number of ranks."""

import pytest
import torch

from tests.launching import run_on_ranks, task
from tests.support import assert_identical, command, events, losses, state, tensors, write_job


def test_one_run_goes_through_every_engine_in_mid_epoch(tmp_path):
    job, run = write_job(tmp_path, {"train.accumulate": 2, "train.epochs": 5}), tmp_path / "run"
    command("train", job, "--set", "output_dir=unbroken")
    command("train", job, stop_at=2)
    for config, step in [("zero3", 7), ("fsdp", 10), ("ddp", 15)]:
        assert run_on_ranks(tmp_path, config, {"go": task("resume", "--ckpt", run, stop_at=step)})["go"].code == 75
        assert 0 < state(run)["position"] < state(run)["epoch_batches"]
    command("train", job)
    assert [(line["engine"], line["world_size"], line["accumulate"]) for line in events(run, "start")] == [
        ("single", 1, 2),
        ("deepspeed", 2, 1),
        ("fsdp", 2, 1),
        ("ddp", 2, 1),
        ("single", 1, 2),
    ]
    seen, wanted = (
        [(line["utterances"], line["audio_seconds"]) for line in events(folder, "epoch")]
        for folder in (run, tmp_path / "unbroken")
    )
    assert seen == wanted and [utterances for utterances, _ in seen] == [22] * 5
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), abs=1e-4)
    torch.testing.assert_close(tensors(run), tensors(tmp_path / "unbroken"), rtol=0, atol=1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        *((config, 2) for config in ("ddp", "fsdp", "zero1", "zero2", "zero3", "zero3-offload")),
        *((config, 3) for config in ("ddp", "fsdp", "zero2", "zero3")),
    ],
)
def test_a_resume_in_new_processes_is_bit_identical(tmp_path, config, ranks):
    job = write_job(tmp_path, {"data.batch_size": 2, "model.width": 64})
    on_the_validation_set = {"data.train": "valid.jsonl", "data.allow_overlap": True, "data.batch_size": 1}
    seven = write_job(tmp_path, {"output_dir": "seven", **on_the_validation_set}, "seven.toml")
    command("train", job, "--set", "output_dir=small-steps", stop_at=3)
    first = {"unbroken": task("train", job, "--set", "output_dir=unbroken"), "run": task("train", job, stop_at=5)}
    run_on_ranks(tmp_path, config, first, ranks)
    second = {
        "run": task("resume", "--ckpt", "run"),
        "seven": task("train", seven),
        "grown": task("resume", "--ckpt", "small-steps", stop_at=5),
        "restarted": task(
            "resume",
            "--ckpt",
            "unbroken",
            "--set",
            "output_dir=restarted",
            "--set",
            "train.epochs=4",
            "--exclude",
            "ctc",
        ),
    }
    results = run_on_ranks(tmp_path, config, second, ranks)
    assert [result.code for result in results.values()] == [0, 0, 75, 0]
    engine = "deepspeed" if "zero" in config else config
    assert [(line["engine"], line["world_size"]) for line in events(tmp_path / "run", "start")] == [(engine, ranks)] * 2
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    counted = [(line["event"], line["utterances"]) for line in events(tmp_path / "seven") if "utterances" in line]
    assert counted == [*[("epoch", 7), ("valid", 7)] * 3, ("average", 7)]

    # More ranks than a step has micro-batches: the step grows, which is said, and shrinks again afterwards.
    assert f"the step's size is now {ranks}" in results["grown"].err
    command("resume", "--ckpt", "small-steps")
    assert [line["batches_per_step"] for line in events(tmp_path / "small-steps", "start")] == [1, ranks, 1]
    assert [line["utterances"] for line in events(tmp_path / "small-steps", "epoch")] == [22] * 3

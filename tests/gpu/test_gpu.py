"""Each engine on CUDA against one process, and the compiled paths, which need a real GPU."""

from unittest import mock

import pytest
import torch

from tests.gpu.support import EXACT, environment, max_ranks, needs_a_real_gpu
from tests.launching import run_on_ranks, task
from tests.support import AN4_METHODS, command, edit_rows, events, losses, sets, state, tensors, toy_job, write_job

PLAIN = {**EXACT, "train.batches_per_step": 2, "data.test": "valid.jsonl"}
PLAIN |= {"model.width": 64, "model.layers": 3, "train.epochs": 2}
JOBS = {
    "plain": ("job.toml", {}),
    "bf16": ("job.toml", {"train.precision": "bf16", "data.workers": 1}),
    "fp16": ("job.toml", {"train.precision": "fp16", "train.epochs": 4}),
    "poisoned": ("poisoned.toml", {}),
}
QUICK = ["fsdp"]
ENGINES = [*QUICK, "ddp", "zero1", "zero2", "zero3", "zero3-offload"]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    write_job(folder, PLAIN)
    (folder / "poisoned.jsonl").write_text((folder / "train.jsonl").read_text())
    edit_rows(folder / "poisoned.jsonl", lambda rows: rows[5].update(poison=True))
    (folder / "huge.jsonl").write_text((folder / "valid.jsonl").read_text())
    edit_rows(folder / "huge.jsonl", lambda rows: rows[2].update(too_large=True))
    poisoned = {
        "data.train": "poisoned.jsonl",
        "train.batches_per_step": 2,
        "train.log_every": 3,
        "train.threads": None,
    }
    toy_job(folder, {**poisoned, "train.precision": "fp32", "train.tf32": False, "data.workers": 0}, "poisoned.toml")
    for name, (job, settings) in JOBS.items():
        command("train", folder / job, *sets({"output_dir": folder / "single" / name, **settings}))
    return folder / "single"


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.matrix) for name in ENGINES]
)
def launch(request, single):
    """The folder of the engine's runs, and what each command printed."""
    folder, config, ranks = single.parent, request.param, max_ranks()

    def train(job, run, settings, **options):
        return task("train", job, *sets({"output_dir": f"{config}/{run}", **settings}), **options)

    tasks = {name: train(job, name, settings) for name, (job, settings) in JOBS.items()}
    tasks |= {"stopped": train("job.toml", "resumed", {}, stop_at=3), "resumed": train("job.toml", "resumed", {})}
    tasks["too large"] = train("poisoned.toml", "too-large", {"data.valid": "huge.jsonl"})
    results = run_on_ranks(folder, config, tasks, ranks, environment(ranks), "tests.gpu.ranks")
    codes = dict.fromkeys(tasks, 0) | {"stopped": 75, "too large": 1}
    assert {name: result.code for name, result in results.items()} == codes, [result.err for result in results.values()]
    start = events(folder / config / "plain", "start")[0]
    engine = "deepspeed" if config.startswith("zero") else "single" if (config, ranks) == ("ddp", 1) else config
    assert (start["device"], start["engine"], start["world_size"]) == ("cuda", engine, ranks)
    return folder / config, results


def test_each_engine_matches_one_process_and_resumes(launch, single):
    runs, _ = launch
    assert len(events(runs / "resumed", "start")) == 2
    for name in ("plain", "resumed"):
        assert losses(runs / name) == pytest.approx(losses(single / "plain"), rel=1e-3)
    assert losses(runs / "bf16") == pytest.approx(losses(single / "bf16"), rel=1e-2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns(launch, precision):
    run = launch[0] / precision
    assert events(run, "start")[0]["precision"] == precision
    scores = [line["loss"] for line in events(run, "valid")]
    assert scores[-1] < scores[0]


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(launch, single):
    runs, results = launch
    assert results["poisoned"].err.count("train-5") == 3
    assert tensors(runs / "poisoned", "optimizer")["front.0.weight.step"] == 12 - 3
    assert losses(runs / "poisoned") == pytest.approx(losses(single / "poisoned"), rel=1e-3)


def test_when_one_rank_cannot_decode_an_utterance_all_save_and_stop(launch):
    runs, results = launch
    assert "Out of memory while decoding valid-2" in results["too large"].err
    assert (state(runs / "too-large")["step"], state(runs / "too-large")["validation_due"]) == (4, True)


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["ddp", "fsdp", "zero2"])
def test_ranks_can_be_kept_on_the_cpu_of_a_machine_with_fewer_gpus(single, config):
    settings = {"output_dir": f"{config}-on-cpu", "train.device": "cpu"}
    (result,) = run_on_ranks(
        single.parent, config, {"cpu": task("train", "job.toml", *sets(settings))}, 2, environment(1)
    ).values()
    run = single.parent / settings["output_dir"]
    if config == "fsdp":
        assert result.code == 2 and 'CUDA_VISIBLE_DEVICES=""' in result.err
        return
    assert result.code == 0 and events(run, "start")[0]["device"] == "cpu", result.text
    assert losses(run) == pytest.approx(losses(single / "plain"), rel=1e-3)


@needs_a_real_gpu
@pytest.mark.parametrize(
    ("shared", "compile_setting", "within"),
    [
        ({}, True, 1e-3),
        ({}, "graphs", 1e-3),
        ({"train.batches_per_step": 1}, "graphs", 1e-3),
        (AN4_METHODS, "graphs", 1e-3),
        ({"model.dropout": 0.1}, True, 1e-3),
        ({"train.precision": "bf16"}, "graphs", 3e-2),
    ],
)
def test_the_compiled_paths_losses_match_the_eager_paths(tmp_path, shared, compile_setting, within):
    job = write_job(tmp_path, PLAIN | shared)
    command("train", job)
    command("train", job, *sets({"output_dir": "fast", "train.compile": compile_setting}))
    assert events(tmp_path / "fast", "start")[0]["compile"] == compile_setting
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "run"), rel=within)


def test_a_rank_on_a_gpu_gets_its_share_of_the_cores_for_an_offloaded_optimizer(tmp_path):
    job = toy_job(tmp_path, {"train.threads": None, "train.epochs": 1, "data.workers": 0})
    torch.set_num_threads(1)  # as a launcher leaves it
    with mock.patch("accel_asr.engine.launcher.machine_cores", return_value=3):
        command("train", job)
    assert torch.get_num_threads() == 3

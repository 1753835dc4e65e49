"""What only a GPU can show: `make test-gpu`. Without --gpu the same checks rehearse on one CPU rank."""

import os

import pytest
import torch

from scripts import tones
from tests.launching import run_on_ranks, task
from tests.support import events, losses, sets, write_job

pytestmark = pytest.mark.matrix

# Dropout's masks follow a tensor's shape, which graphs pad.
PLAIN = {"train.precision": "fp32", "train.tf32": False, "train.batches_per_step": 2, "model.dropout": 0.0}
PLAIN |= {"model.width": 64, "model.layers": 3, "train.epochs": 4, "data.test": "valid.jsonl"}
SPEEDS = {
    "compiled": {"train.compile": True},
    "graphs": {"train.compile": "graphs"},
    "one-batch": {"train.batches_per_step": 1},
    "one-batch-graphs": {"train.batches_per_step": 1, "train.compile": "graphs"},
    "dropout": {"model.dropout": 0.1},
    "dropout-compiled": {"model.dropout": 0.1, "train.compile": True},
    "bf16-graphs": {"train.precision": "bf16", "train.compile": "graphs"},
}
HALVES = {name: {"train.precision": name} for name in ("bf16", "fp16")}


@pytest.fixture(scope="module")
def on_gpu(request):
    if request.config.getoption("--gpu") and not torch.cuda.is_available():
        pytest.exit("--gpu was given, but torch sees no GPU.", returncode=1)
    return request.config.getoption("--gpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    write_job(folder, PLAIN)
    return folder


def launch(folder, config, on_gpu, jobs):
    """With a plain run, and one that is stopped and resumed."""

    def train(run, settings, **options):
        return task("train", "job.toml", *sets({"output_dir": f"{config}/{run}", **settings}), **options)

    tasks = {name: train(name, settings) for name, settings in {"plain": {}, **jobs}.items()}
    tasks |= {"stopped": train("resumed", {}, stop_at=6), "resumed": train("resumed", {})}
    count = torch.cuda.device_count() if on_gpu else 1
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))) if on_gpu else ""
    ranks = 1 if config == "single" else min(count, 2)
    results = run_on_ranks(folder, config, tasks, ranks, {"CUDA_VISIBLE_DEVICES": visible})
    codes = dict.fromkeys(tasks, 0) | {"stopped": 75}
    assert {name: one.code for name, one in results.items()} == codes, [one.err for one in results.values()]
    start = events(folder / config / "plain", "start")[0]
    engine = "deepspeed" if config.startswith("zero") else config
    assert (start["device"], start["engine"], start["world_size"]) == ("cuda" if on_gpu else "cpu", engine, ranks)


@pytest.fixture(scope="module")
def single(folder, on_gpu):
    launch(folder, "single", on_gpu, SPEEDS | HALVES)
    return folder / "single"


@pytest.fixture(scope="module", params=["single", "fsdp", "zero3-offload"])
def runs(request, single, on_gpu):
    if request.param != "single":
        launch(single.parent, request.param, on_gpu, HALVES)
    return single.parent / request.param


@pytest.mark.parametrize(
    ("fast", "plain", "within"),
    [
        ("compiled", "plain", 1e-3),
        ("graphs", "plain", 1e-3),
        ("one-batch-graphs", "one-batch", 1e-3),
        ("dropout-compiled", "dropout", 1e-3),
        ("bf16-graphs", "plain", 3e-2),
    ],
)
def test_the_fast_paths_losses_match_the_plain_paths(single, on_gpu, fast, plain, within):
    assert events(single / fast, "start")[0]["compile"] == ("graphs" if on_gpu and "graphs" in fast else True)
    assert losses(single / fast) == pytest.approx(losses(single / plain), rel=within)


def test_each_engine_matches_one_process_and_resumes(runs, single):
    assert len(events(runs / "resumed", "start")) == 2
    for name in ("plain", "resumed"):
        assert losses(runs / name) == pytest.approx(losses(single / "plain"), rel=1e-3)


@pytest.mark.parametrize("precision", HALVES)
def test_half_precision_learns(runs, precision):
    assert events(runs / precision, "start")[0]["precision"] == precision
    scores = [line["loss"] for line in events(runs / precision, "valid")]
    assert scores[-1] < scores[0]


def test_a_batch_too_large_for_the_gpu_is_found_and_auto_finds_one_that_trains(tmp_path, on_gpu):
    if not on_gpu:
        pytest.skip("it fills the device; tests/run/test_trial.py has the CPU's case")
    tones.write_corpus(tmp_path / "clip.jsonl", ["abcde" * 30])
    huge = {"data.train": [{"path": "clip.jsonl", "weight": 1000}] * 20, "data.batch_size": None, "data.valid": None}
    huge |= {"model.subsampling_channels": 2048, "model.mel_bins": 80, "train.epochs": None, "train.steps": 3}
    write_job(tmp_path, {**huge, "data.batch_seconds": 1e5})
    tasks = {"fixed": task("train", "job.toml"), "auto": task("train", "job.toml", "--set", "data.batch_seconds=auto")}
    results = run_on_ranks(
        tmp_path, "single", tasks, 1, {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0")}
    )
    assert results["fixed"].code == 2 and "Lower data.batch_seconds" in results["fixed"].err
    assert results["auto"].code == 0 and "the most that fits" in results["auto"].out, results["auto"].text

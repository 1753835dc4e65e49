"""Compiled blocks give the result of eager ones, and resume bit for bit.

A CPU records no CUDA graphs. So of `train.compile = "graphs"`, these tests cover only the padding, the choice of what
is compiled, and the fallback. tests/gpu/test_gpu.py covers the graphs themselves, on a real GPU.
"""

import shutil
import sys
from unittest import mock

import pytest
import torch

from accel_asr.engine import compiling
from accel_asr.engine.base import Engine
from accel_asr.models.conformer.encoder import ConformerBlock
from accel_asr.models.conformer.family import ConformerFamily
from accel_asr.models.conformer.network import Network
from accel_asr.utils import torch_private
from scripts import tones
from tests.launching import DIRECTLY, Process, run_on_ranks, task
from tests.support import AN4_METHODS, assert_identical, command, events, losses, sets, state, toy_job, write_job

needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="compiling needs g++")
# With no decoder there is one kind of block to compile. The epoch's last micro-batch has one row.
JOB = {"model.ctc_weight": 1.0, "train.batches_per_step": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speed")
    job = write_job(folder, JOB)
    command("train", job, *sets({"output_dir": folder / "plain"}))
    eager_rows, forward = [], ConformerBlock.forward

    def watched(block, x, *more):
        if not torch.compiler.is_compiling() and block.training:
            eager_rows.append(len(x))
        return forward(block, x, *more)

    with mock.patch.object(ConformerBlock, "forward", watched):
        command(
            "train", job, *sets({"output_dir": folder / "watched", "train.compile": True, "train.try_batches": False})
        )
    assert set(eager_rows) == {1}, "every other micro-batch should have run the compiled code"
    return folder


@needs_a_compiler
@pytest.mark.matrix
def test_compiled_blocks_give_the_same_losses_with_dropout_and_augmentation(runs):
    start = events(runs / "watched", "start")[0]
    assert start["compile"] is True and start["compile_seconds"] > 0
    assert losses(runs / "watched") == pytest.approx(losses(runs / "plain"), abs=1e-4)


@needs_a_compiler
@pytest.mark.matrix
def test_compiled_blocks_without_attention_give_the_same_cr_ctc_losses(tmp_path):
    job = write_job(tmp_path, {**AN4_METHODS, "train.epochs": 1})
    command("train", job)
    command("train", job, *sets({"output_dir": "compiled", "train.compile": True}))
    assert events(tmp_path / "compiled", "start")[0]["compile"] is True
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "run"), abs=1e-4)


@needs_a_compiler
@pytest.mark.matrix
def test_a_compiled_run_resumes_bit_for_bit(runs, tmp_path):
    command("train", runs / "job.toml", *sets({"output_dir": "broken", "train.compile": True}), stop_at=5)
    command("resume", "--ckpt", "broken")
    assert_identical(tmp_path / "broken", runs / "watched")


@needs_a_compiler
@pytest.mark.matrix
def test_a_compiled_run_resumes_bit_for_bit_in_a_process_that_compiles_anew(runs, tmp_path):
    for name, stop in (("whole", None), ("broken", 5)):
        command("train", runs / "job.toml", *sets({"output_dir": tmp_path / name, "train.compile": True}), stop_at=stop)
    empty_cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    with Process([*DIRECTLY, "resume", "--ckpt", "broken"], tmp_path, empty_cache) as process:
        assert process.wait() == 0, process.text
    assert_identical(tmp_path / "broken", tmp_path / "whole")


@needs_a_compiler
@pytest.mark.matrix
@pytest.mark.parametrize("config", ["ddp", "fsdp", "zero2"])
def test_compiled_ranks_match_one_plain_process_and_resume_bit_for_bit(runs, config):
    def train(run, **options):
        settings = {"output_dir": f"{config}/{run}", "train.compile": True}
        return task(
            "train", "job.toml", *sets(settings | {"train.gradient_checkpointing": config == "fsdp"}), **options
        )

    results = run_on_ranks(runs, config, {"a": train("whole"), "b": train("broken", stop_at=5), "c": train("broken")})
    assert [result.code for result in results.values()] == [0, 75, 0], results
    assert events(runs / config / "whole", "start")[0]["compile"] is (config != "zero2")
    assert ("Nothing is compiled, since DeepSpeed" in results["a"].out) is (config == "zero2")
    assert losses(runs / config / "whole") == pytest.approx(losses(runs / "plain"), abs=1e-4)
    assert_identical(runs / config / "broken", runs / config / "whole")


@needs_a_compiler
@pytest.mark.matrix
def test_an_encoder_and_a_decoder_that_are_each_compiled_whole_give_the_eager_losses(tmp_path):
    job = write_job(tmp_path, {"model.dropout": 0.0, "model.decoder_layers": 2, "train.epochs": 1})
    command("train", job)
    units, call = [], compiling.Compiler._forward

    def watched(compiler, eager, *arguments):
        if torch.is_grad_enabled():
            units.append(type(eager.__self__).__name__)
        return call(compiler, eager, *arguments)

    # Only a run with CUDA graphs compiles whole stacks. On a CPU, torch compiles them too, and records nothing.
    with (
        mock.patch.object(Engine, "uses_cuda_graphs", True),
        mock.patch.object(compiling.Compiler, "_forward", watched),
    ):
        command("train", job, *sets({"output_dir": "whole", "train.compile": "graphs"}))
    assert units == ["EncoderBlocks", "DecoderBlocks"] * (1 + 8)
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "run"), abs=1e-4)


@pytest.fixture
def _without_compiling():
    """A run decides to compile as on a machine with a C++ compiler, but its blocks stay eager."""
    with (
        mock.patch.object(compiling, "Compiler"),
        mock.patch.object(torch_private, "cpp_compiler_names", return_value=[sys.executable]),
    ):
        yield


@pytest.mark.usefixtures("_without_compiling")
def test_a_cpu_that_is_asked_for_graphs_says_why_it_only_compiles(tmp_path):
    result = command("train", write_job(tmp_path, {"train.epochs": 1, "train.compile": "graphs"}))
    assert "no CUDA graphs, since this is no NVIDIA GPU" in result.out
    assert events(tmp_path / "run", "start")[0]["compile"] is True


@pytest.mark.usefixtures("_without_compiling")
def test_padding_to_few_shapes_changes_no_loss(tmp_path):
    tones.write_corpus(tmp_path / "train.jsonl", tones.texts(120, 0, 30))
    budget = {"data.batch_size": None, "data.batch_seconds": 6}
    job = write_job(tmp_path, {"model.dropout": 0.0, "train.epochs": 1, "model.intermediate_ctc": 0.2, **budget})
    shapes, forward = [], Network.forward

    def watched(network, waves, frames, labels, **more):
        if network.training:
            shapes.append((waves.shape[1], len(waves) + more.get("spare_rows", 0), labels.shape[1]))
        return forward(network, waves, frames, labels, **more)

    with mock.patch.object(Network, "forward", watched):
        command("train", job, "--set", "train.try_batches=false")
        plain = list(shapes)
        shapes.clear()
        command("train", job, *sets({"output_dir": "few", "train.compile": "graphs", "train.try_batches": False}))
    assert len({shape[:2] for shape in shapes}) <= 16 < len({shape[:2] for shape in plain})
    assert {labels for *_, labels in shapes} == {15, 31}
    assert any(wide[1] > narrow[1] for wide, narrow in zip(shapes, plain, strict=True))
    assert all(wide[0] >= narrow[0] for wide, narrow in zip(shapes, plain, strict=True))
    assert losses(tmp_path / "few") == pytest.approx(losses(tmp_path / "run"), abs=1e-4)


@pytest.mark.usefixtures("_without_compiling")
def test_auto_compiles_a_long_run_only_and_a_resume_keeps_the_choice(tmp_path):
    with mock.patch.object(ConformerFamily, "compile_hours", 0.1):
        command("train", write_job(tmp_path, {"train.epochs": 1}))
        command("resume", "--ckpt", "run", "--set", "train.epochs=1000", stop_at=10)
        command("train", "job.toml", *sets({"output_dir": "long", "train.epochs": 1000}), stop_at=2)
    command("resume", "--ckpt", "long", "--set", "train.epochs=1")
    for run, chosen in (("run", False), ("long", True)):
        assert [line["compile"] for line in events(tmp_path / run, "start")] == [chosen] * 2
        assert state(tmp_path / run)["compile_pays"] is chosen


def test_a_machine_with_no_compiler_says_so_and_trains(tmp_path):
    with mock.patch("shutil.which", return_value=None):
        result = command("train", toy_job(tmp_path, {"train.compile": True, "train.epochs": 1}))
    assert "Nothing is compiled, since" in result.out and events(tmp_path / "run", "start")[0]["compile"] is False

"""Launchers and configurations other than the shipped ones."""

import json
import os
from unittest import mock

import pytest

from accel_asr.engine import zero_config
from accel_asr.errors import UserError
from tests.launching import BIN, Process, free_port, launcher, run_on_ranks, task
from tests.support import command, events, losses, refused, write_job

matrix = pytest.mark.matrix

# What `accelerate config` writes for every engine.
ANSWERS = """
compute_environment: LOCAL_MACHINE
debug: false
downcast_bf16: 'no'
enable_cpu_affinity: false
machine_rank: 0
main_training_function: main
num_machines: 1
num_processes: 2
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
"""
OWN_JSON = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": 10},
    "bf16": {"enabled": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
CONFIGS = {
    "own-json": (
        "deepspeed",
        "fp32",
        "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json, zero3_init_flag: true}",
    ),
    "zero2": (
        "deepspeed",
        "bf16",
        "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config: {gradient_accumulation_steps: 1, "
        "offload_optimizer_device: none, offload_param_device: none, zero3_init_flag: false, zero_stage: 2}",
    ),
    "fsdp1": (
        "fsdp",
        "bf16",
        "distributed_type: FSDP\nmixed_precision: bf16\nfsdp_config: {fsdp_activation_checkpointing: false, "
        "fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP, fsdp_backward_prefetch: BACKWARD_PRE, "
        "fsdp_cpu_ram_efficient_loading: true, fsdp_forward_prefetch: false, fsdp_offload_params: false, "
        "fsdp_reshard_after_forward: FULL_SHARD, fsdp_state_dict_type: SHARDED_STATE_DICT, "
        "fsdp_sync_module_states: true, fsdp_use_orig_params: true, fsdp_version: 1}",
    ),
    "ddp": ("ddp", "fp32", "distributed_type: MULTI_GPU\nmixed_precision: 'no'\ngpu_ids: all"),
}


def assert_ran(folder, engine, precision):
    (start,) = events(folder / "run", "start")
    assert (start["engine"], start["world_size"], start["precision"]) == (engine, 2, precision)
    command("train", folder / "job.toml", "--set", "output_dir=single")
    assert losses(folder / "run") == pytest.approx(losses(folder / "single"), abs=1e-4 if precision == "fp32" else 0.03)


@matrix
@pytest.mark.parametrize("name", CONFIGS)
def test_a_users_own_configuration_works(tmp_path, name):
    engine, precision, text = CONFIGS[name]
    (tmp_path / "own.yaml").write_text(ANSWERS + text)
    (tmp_path / "ds.json").write_text(json.dumps(OWN_JSON))
    job = write_job(tmp_path, {"train.batches_per_step": 4})
    result = run_on_ranks(tmp_path, tmp_path / "own.yaml", {"run": task("train", job)})["run"]
    assert result.code == 0, result.err
    assert_ran(tmp_path, engine, precision)


@matrix
def test_torchrun_works(tmp_path):
    job = write_job(tmp_path, {"train.batches_per_step": 4})
    words = [BIN / "torchrun", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    with Process([*words, "-m", "accel_asr", "train", job], tmp_path) as process:
        assert process.wait() == 0, process.text
    assert_ran(tmp_path, "ddp", "fp32")


@pytest.mark.parametrize("flags", [["--num_processes", 2], []], ids=["flag", "file"])
def test_a_launcher_that_starts_fewer_ranks_than_asked_for_is_stopped(tmp_path, flags):
    (tmp_path / "cpu.yaml").write_text(ANSWERS + "distributed_type: MULTI_CPU")
    words = [BIN / "accelerate", "launch", "--config_file", "cpu.yaml", *flags, "-m", "accel_asr"]
    with Process([*words, "train", write_job(tmp_path)], tmp_path) as process:
        assert process.wait() != 0 and "asked for 2 processes but started one" in process.text
    assert not (tmp_path / "run").exists()


@matrix
def test_bad_data_on_two_ranks_gets_one_message(tmp_path):
    job = write_job(tmp_path)
    (tmp_path / "valid/3.wav").unlink()
    with Process([*launcher("ddp"), "train", job], tmp_path) as process:
        assert process.wait() != 0 and process.text.count("valid.jsonl:4: valid/3.wav does not exist") == 1


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2"}, "each would train alone as rank 0"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "each would train alone as rank 0"),
        ({"ACCELERATE_USE_FSDP": "true"}, "asks for fsdp, but no launcher started ranks"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "mixed_precision is fp8"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "dynamo_backend"),
    ],
)
def test_a_start_that_is_not_what_was_asked_for_is_refused(tmp_path, environment, message):
    with mock.patch.dict(os.environ, environment):
        assert message in refused("train", write_job(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"type": "Adam"}}, 'remove "optimizer"'),
        ({"scheduler": {"type": "WarmupLR"}}, 'remove "scheduler"'),
        ({"bf16": True}, '"bf16" should be a JSON object'),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": "cpu"}}, '"offload_optimizer" should be a JSON'),
        ({"train_batch_size": 64}, 'remove "train_batch_size"'),
        ({"zero_optimization": {"stage": 0}}, "stage should be 1, 2 or 3"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe"),
    ],
)
def test_a_deepspeed_file_that_conflicts_with_the_job_is_refused_by_name(tmp_path, monkeypatch, change, message):
    (tmp_path / "ds.json").write_text(json.dumps(OWN_JSON | change))
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "ds.json")
    with pytest.raises(UserError, match=rf"ds\.json: .*{message}"):
        zero_config.read_config()

import pytest
import torch

from accel_asr.checkpoint.folder import CheckpointContents, write_checkpoint
from accel_asr.checkpoint.state import State
from tests.support import checkpoints, command, events, flip_a_bit, refused, snapshot, state, tensors, write_job


def test_half_precision_is_summed_widely_and_counters_come_from_the_newest(tmp_path):
    for step, value, wer in [(10, 256, 1.0), (20, 1, 2.0), (30, 1, 3.0)]:
        weights = {
            "bf16": torch.tensor([value], dtype=torch.bfloat16),
            "fp16": torch.tensor([60_000], dtype=torch.float16),
            "counter": torch.tensor(step),
        }
        contents = CheckpointContents(State(step=step, scores={"wer": wer}), "", {}, weights.items(), [])
        write_checkpoint(tmp_path / f"run/checkpoints/step-{step:08}", contents, 2**30)
    command("average-best", "run")
    wanted = {
        "bf16": torch.tensor([86], dtype=torch.bfloat16),
        "fp16": torch.tensor([60_000], dtype=torch.float16),
        "counter": torch.tensor(30),
    }
    torch.testing.assert_close(tensors(tmp_path / "run/average"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "order"), [(["--metric", "loss"], "loss"), (["--metric", "acc"], "-acc"), (["--last"], "-step")]
)
def test_the_chosen_checkpoints_are_averaged(finished, tmp_path, flags, order):
    sign, name = (-1 if order[0] == "-" else 1), order.lstrip("-")
    lines = sorted(events(finished, "valid"), key=lambda line: (sign * line[name], line["loss"]))[:2]
    command("average-best", "run", "-n", 2, "-o", "out", *flags)
    first, second = (tensors(finished / f"checkpoints/step-{line['step']:08}") for line in lines)
    torch.testing.assert_close(tensors(tmp_path / "out"), {name: (first[name] + second[name]) / 2 for name in first})
    assert not list((tmp_path / "out").glob("optimizer*"))
    command("evaluate", "out", "valid.jsonl")


def test_the_run_defaults_to_the_current_folder_or_its_jobs(finished, monkeypatch):
    command("average-best", "-n", 1)
    assert len(state(finished / "average")["averaged"]) == 1
    monkeypatch.chdir(finished)
    assert "only 3 checkpoints" in command("average-best", "-n", 7).err
    assert state(finished / "average")["averaged"] == [8, 16, 24]


def test_a_damaged_checkpoint_is_skipped(finished):
    flip_a_bit(checkpoints(finished)[1] / "model.safetensors")
    assert "step-00000016/model.safetensors is damaged" in command("average-best", "run").err
    assert state(finished / "average")["averaged"] == [8, 24]


def test_nothing_but_an_average_is_replaced(finished, tmp_path):
    (finished / "average/notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for target in ("train", "job.toml", "run", "run/average", checkpoints(finished)[0]):
        assert "Give another folder" in refused("average-best", "run", "-o", target)
    assert 'no score named "bleu"' in refused("average-best", "run", "--metric", "bleu", "-o", "new")
    assert "holds no checkpoints" in refused("average-best", "train")
    assert snapshot(tmp_path) == before


def test_a_file_put_beside_the_average_does_not_keep_a_run_from_finishing(finished):
    (finished / "average/notes.txt").write_text("mine")
    command("resume", "--ckpt", "run", "--set", "checkpoint.average_best=2")
    assert len(state(finished / "average")["averaged"]) == 2
    assert (finished / "average-step-00000024/notes.txt").read_text() == "mine"


def test_without_validation_only_the_last_can_be_averaged(tmp_path):
    command("train", write_job(tmp_path, {"data.valid": None}))
    assert "--last" in refused("average-best", "run")
    command("average-best", "run", "--last")
    assert state(tmp_path / "run/average")["averaged"] == [16, 24]

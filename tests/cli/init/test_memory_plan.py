"""`init` estimates a job's memory, and makes the job smaller where the device is."""

import tomllib

import pytest

from accel_asr.cli.init import memory_plan
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import read_manifest
from accel_asr.engine import memory
from accel_asr.job.source import JobSource
from accel_asr.models.resolution import resolve_job
from tests.models.support import inputs_of, untrained
from tests.support import command, edit_rows, sets, write_job

SETTINGS = {"data.batch_seconds": 2, "model.language": "en"}


@pytest.fixture(autouse=True)
def _without_overhead(monkeypatch):
    monkeypatch.setattr(memory_plan, "_PROCESS_BYTES", 0)
    monkeypatch.setattr(memory_plan, "_USABLE_SHARE", 1)


@pytest.fixture
def init(tmp_path, tiny, monkeypatch):
    """Runs `init` on a machine of a given size. Returns the saving keys, the output, and each estimate that it made."""
    write_job(tmp_path)
    estimate = memory_plan.estimate_bytes

    def run(total_bytes, settings=None, model="whisper-128"):
        estimates = []
        monkeypatch.setattr(memory, "total_bytes", lambda device: total_bytes)
        monkeypatch.setattr(
            memory_plan, "estimate_bytes", lambda *a, **k: estimates.append(estimate(*a, **k)) or estimates[-1]
        )
        (tmp_path / "new.toml").unlink(missing_ok=True)
        overrides = sets({**SETTINGS, **(settings or {})})
        out = command("init", "train.jsonl", "--pretrained", tiny[model], "-o", "new.toml", *overrides).out
        job = tomllib.loads((tmp_path / "new.toml").read_text())
        return (job["model"].get("lora"), job["train"].get("gradient_checkpointing")), out, estimates

    return run


def test_the_job_gets_the_least_that_makes_it_fit_and_says_why(init):
    keys, out, (full, checkpointed, lora, both) = init(1000)
    assert keys == ({"rank": 16}, True) and "It may not fit" in out and both < lora < checkpointed < full

    keys, out, _ = init(full)
    assert keys == (None, None) and "to train, and this machine has" in out
    assert init(checkpointed)[0] == (None, True)
    keys, out, _ = init(lora)
    assert keys == ({"rank": 16}, None) and "So the job sets model.lora, and" in out and "It may not fit" not in out
    assert "lora = {rank = 16}  # without it, training takes about" in out

    assert init(1000, {"model.lora": False})[0] == (False, True)
    keys, out, _ = init(1000, {"train.device": "cuda"})
    assert keys == (None, None) and "on one GPU" in out


def test_a_row_that_is_left_out_and_a_saving_that_cannot_apply_do_not_stop_init(tmp_path, init):
    longest = max(read_manifest(tmp_path / "train.jsonl"), key=lambda row: len(row.target)).source
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{"source": longest, "target": "a " * 500}, *rows])
    assert "To be left out: 1" in init(10**10, {"data.hold_out": 0})[1]
    keys, out, _ = init(1000, {"model.freeze": ["encoder", "decoder"], "data.hold_out": 0}, "canary")
    assert keys[0] is None and "It may not fit" in out


@pytest.mark.parametrize("case", ["ctc", "seq2seq-lora"])
def test_the_estimate_is_near_what_a_loaded_model_holds_in_a_step(tmp_path, tiny, case, monkeypatch):
    monkeypatch.setattr(memory_plan, "_PEAK_FACTOR", 1)
    job_file = tiny.job(tmp_path, case)
    family, model = untrained(job_file)
    corpus = Corpus.measured(read_manifest(tmp_path / "train.jsonl"))
    inputs = inputs_of(family, [corpus.utterances[int(corpus.seconds.argmax())]] * 6)
    activations = memory.activation_bytes(lambda: model.train()(**inputs), model.parameters())
    static = sum(parameter.nbytes * (4 if parameter.requires_grad else 1) for parameter in model.parameters())
    estimate = memory_plan.estimate_bytes(resolve_job(JobSource(job_file)), family, corpus, is_half_precision=False)
    assert activations > static / 2 and estimate == pytest.approx(static + activations, rel=0.2)

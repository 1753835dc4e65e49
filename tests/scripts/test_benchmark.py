"""The benchmark compares like with like, times the right epoch, and reports a missed target."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import soundfile
from safetensors.torch import load_file

from scripts import benchmark
from scripts.bench import material, meter
from tests.support import events


def measure_one_case(case, folder, capfd, precision=None):
    """Runs the real trainers, with their files kept in `folder`. Returns the JSON result, and our run's start line."""

    def kept_folder(dir=folder):
        return contextlib.nullcontext(tempfile.mkdtemp(dir=dir))

    cases = {"case": case}
    keeping = SimpleNamespace(TemporaryDirectory=kept_folder)
    with mock.patch.multiple(benchmark, CPU_CASES=cases, GPU_CASES=cases, tempfile=keeping):
        benchmark.main(as_json=True, precision=precision)
    (result,) = json.loads(capfd.readouterr().out)
    (metrics,) = folder.rglob("metrics.jsonl")
    return result, events(metrics.parent, "start")[0]


@pytest.mark.matrix
def test_both_trainers_train_the_same_model_on_the_same_clips_and_json_is_all_the_output(tmp_path, capfd):
    case = benchmark.Case("micro", batch=3, clips=7, target=1.0, whisper_window="trimmed")
    with mock.patch.dict(os.environ):
        del os.environ["ACCELERATE_USE_CPU"]
        result, _ = measure_one_case(case, tmp_path, capfd)
    (weights,) = tmp_path.rglob("whisper-micro/model.safetensors")
    parameters = sum(tensor.numel() for tensor in load_file(weights).values())
    assert result["parameters"] == result["peer_parameters"] == parameters
    audio_seconds = sum(soundfile.info(path).duration for path in tmp_path.rglob("*.wav"))
    assert result["peer_padding"] == pytest.approx(1 - audio_seconds / (7 * 30))
    assert 0 < result["padding"] < result["peer_padding"]
    assert result["less_work_by_design"] and result["ratio"] > 1


@pytest.fixture
def meter_of_three_clips(tmp_path):
    """A meter for a corpus of 12 s."""
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"duration": seconds}) + "\n" for seconds in (2, 4, 6)))
    return meter.Meter(meter.Setup(str(tmp_path), "base", batch=2, precision="fp32"))


def test_the_speed_is_that_of_the_second_epoch_alone(meter_of_three_clips, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["trainer", "setup", "result.json"])
    finished = []
    for clips, now in [(2, 100.0), (1, 150.0), (2, 152.0), (1, 153.0)]:
        with mock.patch("time.perf_counter", return_value=now):
            finished.append(meter_of_three_clips.record_step(clips))
    assert finished == [False, False, False, True]
    with pytest.raises(SystemExit):
        meter_of_three_clips.save_and_exit({})
    assert json.loads(Path("result.json").read_text())["speed"] == 4  # 12 s of audio in 3 s


def test_a_trainer_whose_epochs_miss_a_clip_gets_no_speed(meter_of_three_clips):
    meter_of_three_clips.record_step(2)
    meter_of_three_clips.record_step(2)
    with pytest.raises(SystemExit, match="did not hold each clip once"):
        meter_of_three_clips.record_step(3)


@pytest.mark.parametrize(("gpu_gigabytes", "batch"), [(80, 32), (40, 32), (24, 16), (15, 8), (4, 1)])
def test_a_smaller_gpu_gets_the_largest_halved_batch_that_fits_beside_the_models_state(gpu_gigabytes, batch):
    """The state takes 4.5 GB and a clip 1.11 GB, so 16 clips need 22.3 GB, and 8 clips 13.4 GB."""
    case = benchmark.Case("small", batch=32, clips=64, target=1.0, gigabytes=40)
    assert case.shrink_to_fit(gpu_gigabytes).batch == batch


def test_a_missed_target_fails_the_benchmark_and_cases_share_one_run_of_their_peer(monkeypatch, capfd):
    names = ["parameters", "startup_seconds", "padding", "peak_bytes", "compile", "data_wait", "flops_share"]
    trainers = []

    def run_trainer(module, setup):
        trainers.append(module)
        return {"speed": 30.0 if module == "ours" else 10.0, **dict.fromkeys(names, 0)}

    monkeypatch.setattr(benchmark, "run_trainer", run_trainer)
    monkeypatch.setattr(benchmark, "GPU_CASES", benchmark.CPU_CASES)
    monkeypatch.setattr(material, "write_whisper", lambda folder, size: folder.mkdir())
    with pytest.raises(SystemExit) as ending:
        benchmark.main(["whisper", "whisper-trimmed"], precision="fp32", clips=2)
    assert ending.value.code == 1 and trainers == ["ours", "trainer_peer", "ours"]
    headings = [line for line in capfd.readouterr().out.splitlines() if not line.startswith(" ")]
    assert headings == [
        "whisper, fp32: 3.00x Seq2SeqTrainer; meets 1x",
        "whisper-trimmed, fp32: 3.00x Seq2SeqTrainer, with less work by design; MISSES 6x",
    ]
    benchmark.main(["whisper"], precision="fp32", clips=2)  # this one does not exit

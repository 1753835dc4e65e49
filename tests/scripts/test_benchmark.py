"""The benchmark compares like with like, times the right steps, and reports a missed target."""

import contextlib
import dataclasses
import json
import os
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import soundfile
from safetensors.torch import load_file

from scripts import benchmark
from scripts.bench import material, meter, turns
from tests.support import events


def measure_one_case(case, folder, capfd, precision=None):
    """Runs the real trainers, with their files kept in `folder`. Returns the JSON result, and our run's start line."""

    def kept_folder(dir=folder):
        return contextlib.nullcontext(tempfile.mkdtemp(dir=dir))

    cases = {"case": dataclasses.replace(case, turns=3, turn_seconds=0.0)}
    keeping = SimpleNamespace(TemporaryDirectory=kept_folder)
    with (
        mock.patch.multiple(benchmark, CPU_CASES=cases, GPU_CASES=cases, tempfile=keeping),
        mock.patch.object(turns, "tempfile", keeping),
    ):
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


def meter_of_three_clips(folder, answers):
    (folder / "train.jsonl").write_text("{}\n" * 3)
    connection = mock.Mock(recv=mock.Mock(side_effect=answers))
    return meter.Meter(meter.Setup(str(folder), "base", batch=2, precision="fp32"), connection), connection


def test_a_turn_ends_with_the_first_step_past_its_length_and_the_warm_up_is_in_none(tmp_path):
    timer, connection = meter_of_three_clips(tmp_path, [2.5, 1.0, None])
    finished = []
    for clips, now in [(2, 100.0), (1, 150.0), (2, 152.0), (1, 153.0), (2, 155.0)]:
        with mock.patch("time.perf_counter", return_value=now):
            finished.append(timer.record_step(clips, 4.0 * clips))
    assert finished == [False, False, False, False, True]
    assert [call.args[0] for call in connection.send.call_args_list] == [None, (12, 3), (8, 2)]


def test_a_trainer_whose_epochs_miss_a_clip_gets_no_speed(tmp_path):
    timer, _ = meter_of_three_clips(tmp_path, [])
    timer.record_step(2, 1.0)
    with pytest.raises(SystemExit, match="did not hold each clip once"):
        timer.record_step(2, 1.0)


@pytest.mark.parametrize(("gpu_gigabytes", "batch"), [(80, 32), (40, 32), (24, 16), (15, 8), (4, 1)])
def test_a_smaller_gpu_gets_the_largest_halved_batch_that_fits_beside_the_models_state(gpu_gigabytes, batch):
    """The state takes 4.5 GB and a clip 1.11 GB, so 16 clips need 22.3 GB, and 8 clips 13.4 GB."""
    case = benchmark.Case("small", batch=32, clips=64, target=1.0, gigabytes=40)
    assert case.shrink_to_fit(gpu_gigabytes).batch == batch


def test_the_sides_alternate_and_their_median_ratio_is_held_against_the_target(monkeypatch, capfd):
    names = ["parameters", "startup_seconds", "padding", "peak_bytes", "compile", "data_wait", "flops_share"]
    order = []

    def warmed_up(module, setup):
        speeds = iter([500.0, 20.0] + [30.0] * 9 if module == "ours" else [10.0] * 11)

        def take_turn(seconds):
            order.append(module)
            return turns.Turn(next(speeds), 1.0)

        return contextlib.nullcontext(SimpleNamespace(take_turn=take_turn, finish=lambda: dict.fromkeys(names, 0)))

    monkeypatch.setattr(turns, "warmed_up", warmed_up)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(material, "write_whisper", lambda folder, size: folder.mkdir())
    with pytest.raises(SystemExit) as ending:
        benchmark.main(["whisper", "whisper-trimmed"], precision="fp32", clips=2)
    assert ending.value.code == 1 and order == ["ours", "trainer_peer"] * 22
    output = capfd.readouterr().out
    assert "2.00 to 50.00" in output
    assert [line for line in output.splitlines() if not line.startswith(" ")] == [
        "whisper, fp32: 3.00x Seq2SeqTrainer; meets 1x",
        "whisper-trimmed, fp32: 3.00x Seq2SeqTrainer, with less work by design; MISSES 8x",
    ]
    benchmark.main(["whisper"], precision="fp32", clips=2)  # this one does not exit

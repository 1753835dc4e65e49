import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import accel_asr
from tests.launching import Process, launcher
from tests.support import assert_identical, command, stopping_at, train_a_talker, write_job
from tests.test_docs import code_blocks


def test_the_documented_program_runs_and_a_stopped_job_goes_on(tmp_path, capsys):
    job = write_job(tmp_path)
    Path("clips").mkdir()
    shutil.copy("valid/0.wav", "clips/a1.wav")
    with stopping_at(3), pytest.raises(accel_asr.Stopped):
        accel_asr.train(accel_asr.load_job(job, {"train.epochs": 2}))
    exec(code_blocks("docs/python.md", "python")[0], names := {})
    assert "Continuing from step 3." in capsys.readouterr().out
    command("train", job, "--set", "train.epochs=2", "--set", "output_dir=by-command")
    assert_identical(names["run"], tmp_path / "by-command")
    with pytest.raises(accel_asr.UserError, match='Did you mean "epochs"'):
        accel_asr.load_job(job, {"train.epoch": 2})
    assert accel_asr.load_job(job, {"data.valid": {"a": Path("valid.jsonl")}}).data.valid == {
        "a": tmp_path / "valid.jsonl"
    }


def test_a_model_gives_the_commands_text_for_files_and_for_samples(tmp_path):
    train_a_talker(write_job(tmp_path, {"train.epochs": 1}))
    model, files = accel_asr.load_model("run"), ["valid/0.wav", Path("valid/1.wav")]
    wanted = command("transcribe", "run", *files).out.splitlines()
    assert all(wanted) and [transcript.text for transcript in model.transcribe_files(files)] == wanted
    samples, rate = soundfile.read(files[0], dtype="int16")
    assert model.transcribe(np.stack([0 * samples, samples], 1), rate, channel=1) == model.transcribe(files[0])
    for wrong in ([samples], [samples, 0], [samples[None], rate]):
        with pytest.raises(accel_asr.UserError, match=r"sample_rate, .* as \(frames, channels\)"):
            model.transcribe(*wrong)


def test_averaging_evaluating_and_exporting_give_what_their_commands_give(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "whisper", {"train.epochs": 2}))
    average = accel_asr.average_best("run", count=2, base_weight=0.5, output="by-function")
    command("average-best", "run", "-n", 2, "--base-weight", 0.5, "-o", "by-command")
    assert (average / "model.safetensors").read_bytes() == Path("by-command/model.safetensors").read_bytes()
    assert accel_asr.average_best("job.toml", last=True, base_weight=0).samefile("run/average")

    scores = accel_asr.evaluate(average, "valid.jsonl", hyp="function.jsonl", settings={"decode.method": "greedy"})
    words = ["evaluate", average, "valid.jsonl", "--json", "--hyp", "command.jsonl", "--set", "decode.method=greedy"]
    assert scores == json.loads(command(*words).out) and scores["decoder"] == "greedy"
    assert Path("function.jsonl").read_text() == Path("command.jsonl").read_text()

    folder = accel_asr.export(average, "exported", format="hf")
    command("export", average, "-o", "exported-by-command")
    assert (folder / "model.safetensors").read_bytes() == Path("exported-by-command/model.safetensors").read_bytes()

    for call, message in [
        (lambda: accel_asr.average_best("run", count=0), "at least 1"),
        (lambda: accel_asr.average_best("run", base_weight=2), "from 0 to 1"),
        (lambda: accel_asr.evaluate("run", "valid.jsonl", hyp="job.toml"), "is not overwritten"),
        (lambda: accel_asr.export("run", "other", format="onnx"), "does not fit"),
    ]:
        with pytest.raises(accel_asr.UserError, match=message):
            call()


def test_no_public_function_has_the_name_of_a_module():
    """Importing `accel_asr.export` would replace the function `accel_asr.export`."""
    assert {module.name for module in pkgutil.iter_modules(accel_asr.__path__)}.isdisjoint(accel_asr.__all__)


PROGRAM_FOR_RANKS = """
import json, os
import accel_asr

run = accel_asr.train("job.toml")
scores = accel_asr.evaluate(accel_asr.average_best(run, count=2), "valid.jsonl")
files = sorted(os.listdir(accel_asr.export(run, "exported")))
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump([scores, files], file)
os._exit(0)
"""


@pytest.mark.matrix
def test_on_two_ranks_each_gets_all_scores_and_a_finished_export(tmp_path, tiny):
    tiny.job(tmp_path, "whisper", {"train.epochs": 2})
    Path("program.py").write_text(PROGRAM_FOR_RANKS)
    with Process(launcher("ddp", module="program"), tmp_path) as process:
        assert process.wait() == 0, process.text
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second and "by_length" in second[0] and "model.safetensors" in second[1]

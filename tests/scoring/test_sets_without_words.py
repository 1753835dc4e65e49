"""A set with no word in its references has no error rates, in any command."""

import json
from pathlib import Path

import pytest
import regex

from accel_asr.exporting.card import Card
from accel_asr.exporting.runtime_check import RuntimeReport
from accel_asr.reporting import evaluation
from accel_asr.scoring import error_rates
from accel_asr.scoring.breakdown import ScoredUtterance, break_down_errors
from tests.support import checked, checkpoints, command, edit_rows, events, refused, write_job

NO_RATES = {"wer": None, "cer": None, "mer": None}


def rates(scores):
    return {name: scores[name] for name in NO_RATES}


@pytest.mark.parametrize("references", [[], [""], ["", "[noise] <unk>", "... ?", "\u200b"]])
def test_references_without_a_word_have_no_rates(references):
    assert error_rates([(reference, "a b") for reference in references], "basic") == NO_RATES


def test_a_group_without_a_word_has_no_rates_and_does_not_widen_the_interval():
    result = break_down_errors([ScoredUtterance("a b", "a c", "x", 1.0), ScoredUtterance("", "", "y", 3.0)], "basic")
    assert rates(result["by_speaker"]["y"]) == rates(result["by_length"]["2 to 5 s"]) == NO_RATES
    assert result["wer_interval"] == [50, 50]
    about = {"model": "m", "utterances": 2, "decoder": "greedy", "normalizer": "basic", "wer": 50.0, "mer": 50.0}
    table = "\n".join(evaluation.format_evaluation(result | about)).splitlines()
    assert table[-1].split() == ["y", "1"]


def test_a_run_is_not_ranked_by_a_set_without_a_word(tmp_path):
    job, run = write_job(tmp_path, {"data.test": "valid.jsonl", "train.patience": 1}), tmp_path / "run"
    edit_rows(Path("valid.jsonl"), lambda rows: [row | {"target": "[noise] ..."} for row in rows])
    warnings = checked(job)["warnings"]
    assert [warning.split(" (")[0] for warning in warnings if "no word" in warning] == [
        "The validation set",
        "The test set",
    ]
    trained = command("train", job)
    log = (run / "train.log").read_text()
    assert log.index("validation set (") < log.index("has no word in its references") < log.index("valid at step")
    assert "The test set (" in trained.err and "the latest checkpoint is the result" in trained.err
    assert [rates(line) for line in events(run, "valid") + events(run, "test")] == [NO_RATES] * 4
    assert "only blanks" not in trained.text and not (run / "average").exists()

    status = json.loads(command("status", run, "--json").out)
    assert (status["step"], status["best"], status["result"]["path"]) == (24, None, str(checkpoints(run)[-1]))
    assert "--last" in refused("average-best", run)
    averaged = command("average-best", run, "--last")
    assert rates(json.loads(command("evaluate", run, "valid.jsonl", "--json").out)) == NO_RATES
    evaluated = command("evaluate", run, "valid.jsonl")
    assert "has no word in its references" in evaluated.out
    command("report", run, "-o", "report.html", "--no-audio")
    card = Card("conformer", "onnx", [], [], [24], events(run, "test"), [], 16_000, "", RuntimeReport([], []))
    assert "| no reference word |" in str(card)
    shown = [trained.text, averaged.text, evaluated.out, command("status", run).out, Path("report.html").read_text()]
    assert not any(regex.search(r"[WCM]ER \d", text) for text in shown)

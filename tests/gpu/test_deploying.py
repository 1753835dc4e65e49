"""Hotwords, and the check of an export, with the model on CUDA."""

import pytest

from tests.models.support import transcripts
from tests.support import command, sets


@pytest.mark.parametrize("case", ["conformer", "ctc", "tdt"])
def test_the_searches_follow_hotwords(tmp_path, tiny, case):
    command("train", tiny.job(tmp_path, case, {"train.steps": 1, "train.epochs": None, "data.valid": None}))
    hotwords = sets({"decode.hotwords": ["decade"], "decode.hotword_weight": 30, "train.device": "cuda"})
    assert "decade" in transcripts("run", ["valid/0.wav"], *hotwords)[0].lower().split()


@pytest.mark.matrix
def test_an_export_for_sherpa_onnx_is_compared_with_the_model_on_the_device(tmp_path, tiny):
    command("train", tiny.job(tmp_path, "conformer"))
    out = command("export", "run", "--format", "sherpa-onnx", "-o", "out", "--set", "train.device=cuda").out
    assert "greedy transcript for 7 of 7 validation utterances" in out

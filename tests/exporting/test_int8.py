"""`export --int8`, and what its card says."""

import logging
import re
import shutil
import sys

import onnx
import pytest

from accel_asr import scoring
from accel_asr.data.manifests import read_manifest
from accel_asr.models.deployment.onnx_graph import silence_libraries
from scripts import tones
from scripts.measuring import folder_bytes
from scripts.real_models.deploy import transcribe_by_the_card
from tests.support import EAGER_CONFORMER, LEARNT, command, events, write_easy_corpus, write_job


def card_rows(folder):
    rows = re.findall(r"^\| (fp32|int8) \| ([\d.]+) ([kM])B \| (.*?) \|", (folder / "README.md").read_text(), re.M)
    return {name: (float(size) * {"k": 1e3, "M": 1e6}[unit], wer) for name, size, unit, wer in rows}


def test_the_card_of_an_int8_conformer_has_its_sizes_and_its_error_rates(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    write_easy_corpus(project)
    tones.write_corpus(project / "valid.jsonl", [*tones.texts(11, 1, 3), "x"])  # no model gets the last one right
    settings = {"model.width": 64, "model.feed_forward": 256, "optim.lr": 3e-3, "train.epochs": 5}
    command("train", write_job(project, LEARNT | EAGER_CONFORMER | settings))
    moved = project.rename(tmp_path / "moved")
    out = command("export", moved / "run", "--format", "onnx", "--int8", "-o", "out").out

    rows, (ours,) = card_rows(tmp_path / "out"), events(moved / "run", "average")
    references = [row.target for row in read_manifest(moved / "valid.jsonl")]
    texts = transcribe_by_the_card(tmp_path / "out", moved / "valid.jsonl")
    int8_wer = scoring.error_rates(zip(references, texts, strict=True), "basic")["wer"]
    assert (rows["fp32"][1], rows["int8"][1]) == (f"{ours['wer']:.2f}", f"{int8_wer:.2f}")
    assert 0 < int8_wer < 30 and f"WER {int8_wer:.2f}%" in out and "12 of 12 validation utterances" in out
    assert rows["int8"][0] == pytest.approx(folder_bytes(tmp_path / "out"), rel=0.02)
    assert rows["int8"][0] < 0.7 * rows["fp32"][0]
    graph = onnx.load(tmp_path / "out/model.onnx").graph
    assert [257, 20] in [list(tensor.dims) for tensor in graph.initializer], "the mel filters must stay in fp32"


@pytest.mark.matrix
def test_without_its_validation_data_a_run_is_exported_and_the_card_says_so(tmp_path):
    (tmp_path / "names.txt").write_text("bad")
    command("train", write_job(tmp_path, {"train.epochs": 1, "decode.hotwords": "names.txt"}))
    (tmp_path / "names.txt").unlink()  # no export needs it
    shutil.rmtree(tmp_path / "valid")
    result = command("export", "run", "--format", "sherpa-onnx", "--int8", "-o", "out")
    assert "The run's validation set cannot be used" in result.err and "no error rate was measured" in result.out
    assert [wer for _, wer in card_rows(tmp_path / "out").values()] == ["not measured"] * 2


@pytest.mark.matrix
def test_an_int8_whisper_for_ctranslate2_keeps_its_adapters(tmp_path, tiny):
    settings = {"model.pretrained": tiny["whisper-128"], "data.valid": None, "optim.lr": 0.02}
    command("train", tiny.job(tmp_path, "whisper-lora", settings))
    manifest = tones.write_corpus(tmp_path / "one.jsonl", ["abc"])
    command("export", "run", "--format", "ctranslate2", "--int8", "--valid", manifest, "-o", "out")
    rows = card_rows(tmp_path / "out")
    assert rows["int8"][0] < 0.5 * rows["fp32"][0] and float(rows["int8"][1]) >= 100

    from ctranslate2 import converters

    command("export", "run", "--format", "hf", "-o", "hf")
    converters.TransformersConverter("hf").convert("expected", quantization="int8")
    assert (tmp_path / "out/model.bin").read_bytes() == (tmp_path / "expected/model.bin").read_bytes()


def test_importing_the_quantiser_leaves_the_programs_logging_alone(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.WARNING)
    monkeypatch.delitem(sys.modules, "onnxruntime.quantization.matmul_nbits_quantizer", raising=False)
    with silence_libraries():
        import onnxruntime.quantization.matmul_nbits_quantizer  # noqa: F401
    assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)

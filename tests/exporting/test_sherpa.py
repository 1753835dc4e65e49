"""Exports for sherpa-onnx, in the real runtime."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

from accel_asr import scoring
from accel_asr.data.manifests import read_manifest
from accel_asr.errors import RunError
from accel_asr.exporting.runtime import transcribe_in_runtime
from accel_asr.models.ctc.sherpa_export import drop_a_spare_frame
from accel_asr.models.deployment import sherpa
from accel_asr.models.deployment.onnx_graph import Graph, write_graph
from scripts import tones
from scripts.real_models.deploy import transcribe_by_the_card
from tests.launching import run_on_ranks, task
from tests.models.support import inputs_of, trained
from tests.models.tiny import random_transducer, transducer
from tests.support import EAGER_CONFORMER, LEARNT, command, refused, sets, write_easy_corpus, write_job

EXPORT = ("--format", "sherpa-onnx", "-o", "out")
FILES = {"ctc": {"model.onnx"}, "whisper": {"encoder.onnx", "decoder.onnx"}}
FILES["transducer"] = {"joiner.onnx", *FILES["whisper"]}
NO_DROPOUT = {"model.dropout": 0.0}
WHISPER = {"model.pretrained": "whisper", "model.window": "full", "model.margin_seconds": None, "model.dropout": None}
CASES = {
    "conformer": ("conformer", "ctc", EAGER_CONFORMER),
    "whisper": ("whisper", "whisper", WHISPER),
    "parakeet": ("ctc", "ctc", {"model.pretrained": "parakeet", **NO_DROPOUT}),
    "tdt": ("tdt", "transducer", {"train.epochs": 12, **NO_DROPOUT}),
    "rnnt": ("rnnt", "transducer", {"train.epochs": 12, **NO_DROPOUT}),
}
MORE_CASES = {
    "conformer-subwords": (
        "conformer",
        "ctc",
        {"model.vocabulary": "bpe", "model.vocabulary_size": 12, "model.feature_mean": "utterance", **EAGER_CONFORMER}
        | {"model.pad_seconds": None, "model.subsampling": 2},
    ),
}


def our_rows(model, manifest):
    command("evaluate", model, manifest, "--hyp", "hypotheses.jsonl", "--set", "decode.method=greedy")
    return [json.loads(line) for line in Path("hypotheses.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.matrix) for name in MORE_CASES)])
def test_sherpa_onnx_gives_our_transcripts_in_fp32_and_in_int8(tmp_path, tiny, name):
    case, kind, settings = (CASES | MORE_CASES)[name]
    longest = 3 if case == "conformer" else 1
    write_easy_corpus(tmp_path, "ư", longest=longest)  # with "ư", the runtime would take the tokens for byte-level BPE
    settings = {**LEARNT, "train.epochs": 7, "optim.lr": 5e-3, "checkpoint.base_weight": 0.0, **settings}
    command("train", tiny.job(tmp_path, case, settings))
    manifest = tones.write_corpus(tmp_path / "test.jsonl", tones.texts(50, 2, longest))
    rows = our_rows("run", manifest)
    assert scoring.error_rates([(row["reference"], row["hypothesis"]) for row in rows], "basic")["cer"] < 30

    def count_same():
        texts = transcribe_by_the_card(tmp_path / "out", manifest)
        return sum(text == row["hypothesis"] for text, row in zip(texts, rows, strict=True))

    out = command("export", "run", *EXPORT).out
    assert re.search(r"sherpa-onnx gave accel-asr's greedy transcript for 1[12] of 12 validation utterances", out)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {*FILES[kind], "tokens.txt", "README.md", "accel-asr-export.json"}
    assert not any(str(tmp_path.parent).encode() in (tmp_path / "out" / name).read_bytes() for name in names)
    assert count_same() >= 49
    sizes = {name: (tmp_path / "out" / name).stat().st_size for name in FILES[kind]}
    sherpa.quantize_graphs(tmp_path / "out")
    assert count_same() >= 47
    assert sum((tmp_path / "out" / name).stat().st_size for name in sizes) < sum(sizes.values())


def run_graph(name, *inputs):
    session = onnxruntime.InferenceSession(f"out/{name}.onnx")
    feeds = {place.name: np.asarray(value) for place, value in zip(session.get_inputs(), inputs, strict=True)}
    return list(map(torch.from_numpy, session.run(None, feeds)))


def export_lora_run(tmp_path, tiny, case):
    """Returns the family and the model with its adapters, and the inputs of one utterance."""
    command("train", tiny.job(tmp_path, case, {"optim.lr": 0.05, "data.valid": None, "checkpoint.base_weight": 0.0}))
    command("export", "run", *EXPORT)
    family, model = trained("run")
    return family, model, inputs_of(family, read_manifest(tmp_path / "valid.jsonl")[:1])


@pytest.mark.matrix
@torch.no_grad()
def test_parakeets_graph_has_the_adapters(tmp_path, tiny):
    with torch.enable_grad():
        _, model, inputs = export_lora_run(tmp_path, tiny, "ctc-lora")
    frames = inputs["mask"].sum(1) // 4 * 4  # so that no spare frame is dropped
    features = inputs["values"][:, :frames]
    features = (features - features.mean(1)) / (features.std(1) + 1e-5)
    wanted = model.hf_model(features).logits.log_softmax(-1)
    (found,) = run_graph("model", features.mT, frames)
    torch.testing.assert_close(found[:, : frames // 4, 1:-1], wanted[..., 1:-1], atol=1e-3, rtol=0)  # the text tokens


@pytest.mark.matrix
@torch.no_grad()
def test_whispers_graphs_have_the_adapters_and_put_silence_where_the_runtime_pads(tmp_path, tiny):
    with torch.enable_grad():
        family, model, inputs = export_lora_run(tmp_path, tiny, "whisper-lora")
    waves = F.pad(inputs["waves"], (0, family.window.full_samples - inputs["waves"].shape[1]))
    features, tokens = model.features(waves, inputs["speech_frames"]), inputs["tokens"]
    wanted = model.hf_model(features, decoder_input_ids=tokens).logits

    cross = run_graph("encoder", F.pad(features[..., : 2 * inputs["speech_frames"] + 2], (0, 1000)))
    first, *caches = run_graph("decoder", tokens[:, :-1], *torch.zeros(2, 2, 1, 448, 32), *cross, [0])
    last, *_ = run_graph("decoder", tokens[:, -1:], *caches, *cross, [tokens.shape[1] - 1])
    found = torch.cat([first, last], 1)
    torch.testing.assert_close(found[found.isfinite()], wanted[found.isfinite()], atol=1e-3, rtol=0)
    languages = family.vocabulary.language_tokens
    assert [code for code, token in languages.items() if found[0, 0, token].isfinite()] == ["en"]
    assert found[0, -1, family.text_settings.suppressed.anywhere].isinf().all()


@pytest.mark.matrix
def test_the_joiner_and_decoder_take_any_blank_and_any_durations(tmp_path):
    transducer(tmp_path / "base", "tdt", durations=[0, 1, 3])
    model = random_transducer("tdt", 12, durations=[0, 1, 3], blank_token_id=0, pad_token_id=10)
    model.joint.head.weight.data[:] = 0
    model.joint.head.bias.data[[2, 14]] = 9  # it writes "a", and moves on by three frames
    model.save_pretrained(tmp_path / "base")
    manifest = tones.write_corpus(tmp_path / "test.jsonl", ["abcde abcde"])
    command("export", "base", *EXPORT)
    assert (
        transcribe_by_the_card(tmp_path / "out", manifest)
        == [our_rows("base", manifest)[0]["hypothesis"]]
        == ["a" * 10]
    )


def test_an_export_that_is_wrong_in_the_runtime_is_not_kept(tmp_path, monkeypatch):
    write_easy_corpus(tmp_path)
    settings = {"data.valid": None, "data.hold_out": 0.1, "model.attention": False}
    command("train", write_job(tmp_path, LEARNT | EAGER_CONFORMER | settings))
    monkeypatch.setattr(sherpa, "to_symbol", lambda text: text and "x")
    result = command("export", "run", *EXPORT, expect=1)
    assert "transcribes the validation data clearly worse than accel-asr" in result.err
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.matrix
def test_two_ranks_share_the_check_and_one_writes(tmp_path):
    write_easy_corpus(tmp_path)
    command("train", write_job(tmp_path, LEARNT | EAGER_CONFORMER))
    (result,) = run_on_ranks(tmp_path, "ddp", {"export": task("export", "run", *EXPORT)}).values()
    assert result.code == 0, result.text
    assert "of 12 validation utterances" in (tmp_path / "out/README.md").read_text()


def test_a_runtime_that_ends_its_process_gives_an_error(tmp_path):
    (tmp_path / "tokens.txt").write_text("a b c\n")
    (tmp_path / "model.onnx").touch()
    deployment = sherpa.describe(tmp_path, "from_nemo_ctc", {})
    with pytest.raises(RunError, match=r"fails in its runtime, so nothing is written: .*Error: a b c"):
        transcribe_in_runtime(tmp_path, deployment, [np.zeros(99, np.float32)], 16_000, "Running")


def test_the_runtime_writes_every_token_as_we_do(tmp_path):
    texts = ("", "", " FOS", "SIL", " ", "ư", "7", "<blank>")
    path = [2, 1, 3, 4, 5, 6, 0, 6, 7]

    class Spelling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.text_only = sherpa.TextOnly(texts, blank=0)

        def forward(self, features, frames):
            log_probs = torch.eye(len(texts))[path][None] + 0 * features.sum()
            return self.text_only(log_probs), frames.clamp_max(len(path))

    examples = [(torch.zeros(1, 20, 80), torch.tensor([20]))]
    write_graph(Graph(Spelling(), {"x": (1,), "x_lens": ()}, ["y", "y_lens"], examples), tmp_path / "model.onnx")
    sherpa.write_ctc_tokens(tmp_path, texts, blank=0)
    deployment = sherpa.describe(tmp_path, "from_zipformer_ctc", {})
    wave = np.zeros(8000, np.float32)
    assert transcribe_in_runtime(tmp_path, deployment, [wave], 16_000, "Running") == ["FOSSIL ư77<blank>"]


def test_dropping_a_spare_frame_keeps_the_greedy_text():
    paths = torch.randint(3, (200, 9), generator=torch.Generator().manual_seed(0))
    frames = torch.arange(200) % 5 + 5
    read_frames = frames - torch.arange(200) % 2
    shortened = drop_a_spare_frame(torch.eye(3)[paths], frames, read_frames).argmax(-1)
    for path, short, count, read in zip(paths.tolist(), shortened.tolist(), frames, read_frames, strict=True):
        merged = [token for token, _ in itertools.groupby(path[:count])]
        assert [token for token, _ in itertools.groupby(short[:read])] == merged[:read]
        assert read < count or short == path


def test_models_that_the_runtime_cannot_take_are_refused(tmp_path, tiny):
    assert "only Parakeet exports to sherpa-onnx, and this is hubert" in refused("export", tiny["hubert"], *EXPORT)
    other = shutil.copytree(tiny["parakeet"], tmp_path / "other")
    settings = other / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"win_length": 320}))
    assert "win_length = 400, and this model has 320" in refused("export", other, *EXPORT)
    assert "does not take --int8. Those that do: sherpa-onnx" in refused("export", other, "--int8", "-o", "out")
    assert "--valid has no effect" in refused("export", other, "--valid", "valid.jsonl", "-o", "out")
    assert "absent.jsonl" in refused("export", tiny["parakeet"], *EXPORT, "--valid", "absent.jsonl")


def test_a_conformer_with_hamming_features_keeps_them_until_it_is_told_to_change(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1})
    command("train", job, "--set", "model.features=hamming")
    assert 'model.features = "sherpa-onnx"' in refused("export", "run", *EXPORT)
    for name, start, features in [
        ("kept", "run", "auto"),
        ("changed", "kept", "sherpa-onnx"),
        ("on", "changed", "auto"),
    ]:
        command("train", job, *sets({"output_dir": name, "model.init_from": start, "model.features": features}))
    windows = [trained(name)[0].feature_settings.fft_window for name in ("run", "kept", "changed", "on")]
    assert windows == ["hamming", "hamming", "povey", "povey"]
    back = {"output_dir": "back", "model.init_from": "on", "model.features": "hamming"}
    assert "model.init_from has the features of sherpa-onnx" in refused("train", job, *sets(back))


def test_a_graph_that_scores_the_likely_tokens_differently_is_refused(tmp_path):
    class WrongWhenTraced(torch.nn.Module):
        def forward(self, scores):
            shift = 0.0 if torch.compiler.is_exporting() else 0.5
            return (scores + torch.tensor([shift, 0.0, -1000.0]),)  # the error is small beside the last token's score

    examples = [(torch.zeros(2, 3),), (torch.zeros(5, 3),)]
    write_graph(Graph(WrongWhenTraced(), {"x": (0,)}, ["encoded"], examples), tmp_path / "encoder.onnx")
    with pytest.raises(RunError, match="other results than the model"):
        write_graph(Graph(WrongWhenTraced(), {"x": (0,)}, ["log_probs"], examples), tmp_path / "model.onnx")

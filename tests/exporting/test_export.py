import json
import os
import shutil
import subprocess
import sys

import pytest
import soundfile
import torch
import transformers

from accel_asr.data.manifests import read_manifest
from scripts import tones
from tests.models.support import by_the_card, inputs_of, trained, transcripts
from tests.support import EAGER_CONFORMER, LEARNT, ROOT, command, events, refused, tensors, write_easy_corpus, write_job

FILES = ["train/0.wav", "train/1.wav"]


@pytest.mark.usefixtures("uncut_loops")
def test_a_lora_whisper_with_128_bins_loads_in_transformers_and_in_faster_whisper(tmp_path, tiny):
    base = shutil.copytree(tiny["whisper-128"], tmp_path / "base")
    settings = {"model.pretrained": base, "model.language": "de", "data.valid": None, "train.epochs": 2}
    command("train", tiny.job(tmp_path, "whisper-lora", {**settings, "optim.lr": 0.02}))
    command("export", "run", "--format", "hf", "-o", "hf")
    command("export", "run", "--format", "CTranslate2", "-o", "ct2")
    # It fills the window, since faster-whisper pads the features, not the audio, which a random model would notice.
    wave = tones.speak("abc d" * 70)[: 30 * 16_000].astype("float32")
    soundfile.write("full.wav", wave, 16_000, "FLOAT")
    (ours,), (family, model) = transcripts("run", ["full.wav"]), trained("run")
    for folder in ("run", "base"):
        shutil.rmtree(folder)

    exported, first = tensors(tmp_path / "hf"), tensors(tiny["whisper-128"])
    assert exported.keys() == first.keys()
    assert not torch.equal(*(weights["model.decoder.layers.0.fc1.weight"] for weights in (exported, first)))
    plain = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("hf")
    processor = transformers.AutoProcessor.from_pretrained("hf")
    features = processor(wave, sampling_rate=16_000, return_tensors="pt").input_features
    assert features.shape[1] == 128 and plain.generation_config.language == "de"
    inputs = {**inputs_of(family, read_manifest(tmp_path / "train.jsonl")[:1]), **family.window.pad([wave], 1500)}
    logits = plain(features, decoder_input_ids=inputs["tokens"]).logits[0, inputs["places"]]
    loss = torch.nn.functional.cross_entropy(logits, inputs["targets"], reduction="sum")
    torch.testing.assert_close(loss, model(**inputs).loss, rtol=1e-4, atol=0)
    assert transcripts("hf", ["full.wav"]) == [ours]

    from faster_whisper import WhisperModel

    options = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "max_new_tokens": 8, "suppress_tokens": []}
    segments, _ = WhisperModel("ct2", local_files_only=True).transcribe(wave, "de", suppress_blank=False, **options)
    text = next(iter(segments)).text.strip()
    assert text and ours.startswith(text)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "options",
    [
        {"model.vocabulary": "bpe", "model.vocabulary_size": 12, "model.feature_mean": "utterance"},
        {"model.attention": False},
    ],
)
def test_onnx_follows_the_conformers_options(tmp_path, options):
    write_easy_corpus(tmp_path)
    command("train", write_job(tmp_path, LEARNT | EAGER_CONFORMER | options))
    command("export", "run", "--format", "onnx", "-o", "out")
    ours = transcripts("run", FILES)
    assert all(ours) and [by_the_card(tmp_path / "out", file) for file in FILES] == ours


def test_onnx_runtime_starts_no_telemetry(tmp_path):
    code = "import accel_asr, onnxruntime.datasets; "
    code += "onnxruntime.InferenceSession(onnxruntime.datasets.get_example('sigmoid.onnx'))"
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.iterdir())  # it would keep a device's id and a queue of events here


def test_the_card_has_only_scores_of_these_weights(tmp_path, tiny):
    sets = {"data.test": {"<b>|x": "valid.jsonl"}, "train.valid_every": 2}
    command("train", tiny.job(tmp_path, "ctc", sets))
    command("export", "run", "-o", "out")
    card, (test,) = (tmp_path / "out/README.md").read_text(), events(tmp_path / "run", "test")
    assert (
        rf"| these | test: \<b\>\|x | 7 utterances | {test['wer']:.2f} | {test['cer']:.2f} | greedy | basic |" in card
    )
    assert "| before training | valid |" in card
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())
    command("export", "run/checkpoints/step-00000002", "-o", "out")
    assert "| test" not in (tmp_path / "out/README.md").read_text()


def test_a_format_that_does_not_fit_is_refused_and_no_folder_is_harmed(finished, tiny):
    assert "Those that do: onnx" in refused("export", finished, "--format", "hf", "-o", "out")
    assert "Those that do: hf, peft, ctranslate2" in refused("export", tiny["whisper"], "--format", "onnx", "-o", "out")
    assert "hf, peft, sherpa-onnx." in refused("export", tiny["hubert"], "--format", "ctranslate2", "-o", "out")
    assert "not overwritten" in refused("export", finished, "-o", finished)
    command("export", tiny["hubert"], "-o", "out")
    assert json.loads((finished.parent / "out/accel-asr-export.json").read_text())["format"] == "hf"
    (finished.parent / "out/notes.txt").write_text("mine")
    assert "not overwritten: notes.txt" in refused("export", tiny["hubert"], "-o", "out")

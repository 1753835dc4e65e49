import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.formats.subtitles import read_subtitles
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.batches import TrainingBatches
from accel_asr.data.sampling.plan import MicroBatch
from accel_asr.reporting.transcripts import Format, format_subtitles
from scripts import tones
from tests.models.support import inputs_of, untrained
from tests.support import LEARNT, assert_identical, command, refused

OPTIONS = ManifestOptions(joining=Joining(seconds=2))
SETTINGS = {"model.pretrained": "whisper-timed", "data.train": "calls", "data.valid": None, "data.max_seconds": 2}


def write_calls(folder, count, size, name="calls"):
    for number in range(count):
        pauses = np.random.default_rng(number).uniform(0.1, 0.6, size).round(2)
        cues = tones.write_recording(folder / f"{name}/{number}.wav", tones.texts(size, number, 1), pauses)
        (folder / f"{name}/{number}.srt").write_text(format_subtitles(cues, Format.SRT))
    return cues


def draws(tmp_path, tiny, settings, speed=1.0, row=1):
    """Yields 40 draws of one utterance, each as its input tokens, its target tokens and its wave."""
    family, _ = untrained(tiny.job(tmp_path, "whisper", {**SETTINGS, "augment.no_speech_share": 0, **settings}))
    batches = TrainingBatches(Corpus.measured(read_manifest(tmp_path / "calls", OPTIONS)), family, 0)
    for index in range(40):
        inputs = batches[MicroBatch(epoch=0, index=index, rows=[row], speed=speed)].inputs
        tokenizer = family.vocabulary.tokenizer
        yield (
            *(tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in (inputs["tokens"][0], inputs["targets"])),
            inputs["waves"][0],
        )


@pytest.mark.parametrize("speed", [1.0, 1.25, 0.9, 0.5])
def test_the_times_are_those_of_the_audio_at_any_speed(tmp_path, tiny, speed):
    write_calls(tmp_path, 1, 12)
    cut = 0
    for _, targets, wave in draws(tmp_path, tiny, {"model.timestamp_share": 1.0}, speed):
        times = [float(token[2:-2]) for token in targets if token[2:3].isdigit()]
        loud = np.pad(wave[: len(wave) // 80 * 80].reshape(-1, 80).std(1).numpy() > 0.01, 1)
        edges = np.flatnonzero(np.diff(loud)) * 80 / 16_000
        assert times == pytest.approx(edges[: len(times)], abs=0.03) and len(edges) - len(times) == len(times) % 2
        cut += len(times) % 2
    assert 4 < cut < 20


def test_shares_of_the_draws_have_timestamps_and_a_prompt_which_is_not_scored(tmp_path, tiny):
    write_calls(tmp_path, 1, 12)
    found = list(draws(tmp_path, tiny, {"model.timestamp_share": 0.5, "model.prompt_share": 0.25}))
    assert 12 < sum("<|notimestamps|>" in inputs for inputs, _, _ in found) < 28
    prompted = [(inputs, targets) for inputs, targets, _ in found if inputs[0] == "<|startofprev|>"]
    before = read_manifest(tmp_path / "calls", OPTIONS)[0].target
    assert 4 < len(prompted) < 16
    for inputs, targets in prompted:
        start = inputs.index("<|startoftranscript|>")
        assert "".join(token for token in inputs[:start] if token.isalpha()).replace("Ġ", " ").strip() == before
        assert targets == [
            "<|en|>",
            *(token for token in inputs[start + 3 :] if token != "<|notimestamps|>"),
            "<|endoftext|>",
        ]


def test_an_empty_transcript_trains_as_no_speech_and_a_run_without_timings_says_so(tmp_path, tiny):
    job = tiny.job(tmp_path, "whisper")
    family, _ = untrained(job)
    inputs = inputs_of(family, read_manifest(tones.write_corpus(tmp_path / "quiet.jsonl", [""])))
    targets = family.vocabulary.tokenizer.convert_ids_to_tokens(inputs["targets"].tolist())
    assert targets == ["<|nospeech|>", "<|endoftext|>"]
    assert "timestamps are not trained" in command("train", job).text
    command("export", "run/average", "-o", "out")
    assert "Trained without timestamps" in Path("out/README.md").read_text()


@pytest.mark.matrix
def test_it_learns_the_times_resumes_exactly_and_writes_subtitles(tmp_path, tiny):
    write_calls(tmp_path, 10, 60)
    settings = {**SETTINGS, **LEARNT, "model.dropout": None, "optim.lr": 4e-3, "model.timestamp_share": 0.9}
    job = tiny.job(tmp_path, "whisper", {**settings, "train.epochs": 24, "checkpoint.every": 2000})
    assert "no timings" not in command("train", job).text
    short = ["--set", "train.steps=4", "--set", "augment.enabled=true"]
    command("train", job, *short, "--set", "output_dir=whole")
    command("train", job, *short, "--set", "output_dir=broken", stop_at=2)
    command("resume", "--ckpt", "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")

    cues = write_calls(tmp_path, 1, 14, "new")
    wave, rate = soundfile.read("new/0.wav")
    soundfile.write("stereo.wav", np.stack([wave[::-1], wave], 1), rate)
    found = json.loads(command("transcribe", "run", "stereo.wav", "--channel", 1, "--json").out)
    assert found["segments"] == json.loads(command("transcribe", "run", "new/0.wav", "--json").out)["segments"]
    errors = [min(abs(segment["start"] - cue[0]) for cue in cues) for segment in found["segments"]]
    assert len(errors) >= 7 and np.median(errors) < 0.1, (found, cues)
    for kind in ("srt", "vtt"):
        command("transcribe", "run", "new/0.wav", "--format", kind, "-o", "out")
        written = [
            {"start": cue.start, "end": cue.end, "text": cue.text} for cue in read_subtitles(Path(f"out/0.{kind}")).cues
        ]
        assert written == found["segments"]
    assert "is not overwritten" in refused("transcribe", "run", "new/0.wav", "--format", "srt", "-o", "new")
    assert "with -o" in refused("transcribe", "run", "new/0.wav", "stereo.wav", "--format", "srt")
    assert "no channel 2" in refused("transcribe", "run", "stereo.wav", "--channel", 2)

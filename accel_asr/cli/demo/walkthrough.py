"""The demo: speak a small corpus, train on it, average and transcribe."""

import itertools
import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.manifests import read_manifest
from accel_asr.engine import launcher
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import UserError, download_error, import_extra
from accel_asr.inference.recognizer import Recognizer
from accel_asr.job.source import JobSource
from accel_asr.run_dir import outputs
from accel_asr.training import start as commands
from accel_asr.utils import disk
from accel_asr.utils.terminal import show

# Speaks a text at a pace, and returns the samples with their rate.
Voice = Callable[[str, float], tuple[Wave, int]]

SIZES = {"train": 360, "valid": 30, "test": 30}
JOB = """\
# The speech is synthetic. To train on your own, point [data] at your manifests and choose another output_dir.
output_dir = "run"

[data]
train = "corpus/train.jsonl"
valid = "corpus/valid.jsonl"
test = "corpus/test.jsonl"
batch_seconds = 12

[model]
size = "tiny"

[train]
epochs = 20
valid_every = "2 epochs"
log_every = 100

[checkpoint]
average_best = 3
"""

_VOICES = ("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "en/en_US/john/medium/en_US-john-medium.onnx")
_PHRASES = (
    ("turn on the", "turn off the", "check the", "start the", "stop the"),
    ("kitchen", "garden", "bedroom", "office", "garage", "attic"),
    ("light", "fan", "heater", "radio", "alarm"),
    ("", "now", "please", "at six", "tonight"),
)
_SHOWN = 5


def piper_voices() -> list[Voice]:
    piper, hub = import_extra("piper", "demo"), import_extra("huggingface_hub", "demo")

    def load(name: str) -> Voice:
        try:
            model, config = (hub.hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
        except Exception as error:  # the errors of the hub's transports have no common base
            raise download_error("A voice of rhasspy/piper-voices", error) from None
        voice = piper.PiperVoice.load(model, config)

        def speak(text: str, pace: float) -> tuple[Wave, int]:
            chunks = list(voice.synthesize(text, piper.SynthesisConfig(length_scale=pace)))
            return np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate

        return speak

    return [load(name) for name in _VOICES]


def speak_corpus(corpus: Path, voices: Sequence[Voice]) -> None:
    """No sentence is in two sets."""
    random = np.random.default_rng(0)
    sentences = iter(random.permutation([" ".join(words).strip() for words in itertools.product(*_PHRASES)]).tolist())
    with disk.new_folder(corpus) as folder:
        for name, size in SIZES.items():
            rows = []
            for number, text in enumerate(itertools.islice(sentences, size)):
                key = f"{name}-{number:03}"
                soundfile.write(folder / f"{key}.flac", *voices[number % len(voices)](text, random.uniform(0.85, 1.1)))
                rows.append(json.dumps({"key": key, "source": f"{key}.flac", "target": text}) + "\n")
                if len(rows) % 90 == 0 or len(rows) == size:
                    show(f"  {name}: {len(rows)} of {size} sentences")
            (folder / f"{name}.jsonl").write_text("".join(rows))


def run_demo(folder: Path, stop_monitor: StopMonitor) -> int:
    """Run again, it goes on where it was."""
    if launcher.world_size() > 1:
        raise UserError("The demo runs as one process. Afterwards, its job.toml trains under any launcher.")
    job, corpus = folder / "job.toml", folder / "corpus"
    if not job.exists():
        outputs.claim_folder(folder, hint="Give the demo a new folder.")
        outputs.claim_file(job).write(JOB.encode())
    elif not job.read_bytes().startswith(JOB.encode().splitlines()[0]):
        raise UserError(f"{job} is not the demo's job. Give the demo a new folder.")
    if not corpus.exists():
        show(f"Making a corpus in {corpus}. The speech is synthetic: two Piper voices speak household commands.")
        disk.remove_temporary_files(folder)
        speak_corpus(corpus, piper_voices())

    show(f"\n$ accel-asr train {shlex.quote(str(job))}")
    if code := commands.train(JobSource(job), commands.StartFlags(), stop_monitor):
        return code

    samples = read_manifest(corpus / "test.jsonl")[:_SHOWN]
    files = [str(sample.path) for sample in samples]
    show(f"\n$ {shlex.join(['accel-asr', 'transcribe', str(folder / 'run'), files[0]])} ...")
    with closing(Ranks()) as ranks:
        texts = Recognizer.load(str(folder / "run"), [], None, ranks, with_loss=False).transcribe(files).hypotheses
    for sample, text in zip(samples, texts, strict=True):
        show(f"  said:  {sample.target}\n  heard: {text}")
    show(f"\nThis speech is synthetic and easy, so the scores say nothing of real speech. The job is {job}.")
    return 0

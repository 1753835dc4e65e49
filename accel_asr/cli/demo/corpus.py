"""Synthesizes the demo's corpus: short household commands, spoken by two voices of the Piper text-to-speech system."""

import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import soundfile

from accel_asr.data.audio.audio_io import Wave
from accel_asr.errors import download_error, import_extra
from accel_asr.utils import disk
from accel_asr.utils.terminal import show

# Takes a text and a factor on its duration, and returns the spoken samples with their sample rate.
Voice = Callable[[str, float], tuple[Wave, int]]

SET_SIZES = {"train": 360, "valid": 30, "test": 30}
VOICE_REPOSITORY = "rhasspy/piper-voices"
VOICE_FILES = ("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "en/en_US/john/medium/en_US-john-medium.onnx")

# A sentence is one phrase from each row.
_PHRASES = (
    ("turn on the", "turn off the", "check the", "start the", "stop the"),
    ("kitchen", "garden", "bedroom", "office", "garage", "attic"),
    ("light", "fan", "heater", "radio", "alarm"),
    ("", "now", "please", "at six", "tonight"),
)
_LENGTH_SCALE_RANGE = (0.85, 1.1)  # each sentence gets a random factor on its duration, to vary the speed
_SENTENCES_PER_PROGRESS_LINE = 90


def load_voices() -> list[Voice]:
    """Loads the demo's voices, and downloads them first if they are not cached."""
    return [_load_voice(file) for file in VOICE_FILES]


def _load_voice(file: str) -> Voice:
    piper = import_extra("piper", "demo")
    hub = import_extra("huggingface_hub", "demo")
    try:
        model_path = hub.hf_hub_download(VOICE_REPOSITORY, file)
        config_path = hub.hf_hub_download(VOICE_REPOSITORY, f"{file}.json")
    except Exception as error:  # the errors of the hub's transports have no common base
        raise download_error(f"A voice of {VOICE_REPOSITORY}", error) from None
    voice = piper.PiperVoice.load(model_path, config_path)

    def speak(text: str, length_scale: float) -> tuple[Wave, int]:
        chunks = list(voice.synthesize(text, piper.SynthesisConfig(length_scale=length_scale)))
        return np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate

    return speak


def write_corpus(corpus: Path, voices: Sequence[Voice]) -> None:
    """Writes the audio and one manifest for each set into a new folder. No sentence is in two sets."""
    rng = np.random.default_rng(0)
    all_sentences = [" ".join(phrases).strip() for phrases in itertools.product(*_PHRASES)]
    unused_sentences = iter(rng.permutation(all_sentences).tolist())
    with disk.new_folder(corpus) as folder:
        for name, size in SET_SIZES.items():
            lines = []
            for number, text in enumerate(itertools.islice(unused_sentences, size)):
                key = f"{name}-{number:03}"
                speak = voices[number % len(voices)]
                samples, sample_rate = speak(text, rng.uniform(*_LENGTH_SCALE_RANGE))
                soundfile.write(folder / f"{key}.flac", samples, sample_rate)
                lines.append(json.dumps({"key": key, "source": f"{key}.flac", "target": text}) + "\n")
                if len(lines) % _SENTENCES_PER_PROGRESS_LINE == 0 or len(lines) == size:
                    show(f"  {name}: {len(lines)} of {size} sentences")
            (folder / f"{name}.jsonl").write_text("".join(lines))

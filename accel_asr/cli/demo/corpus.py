"""Synthesizes a pharmacist's dictation, whose drug names a small pretrained model does not know.

The demo gets short clips with manifests. The tutorial gets long recordings, as a user would have them.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile

from accel_asr.cli.demo.voices import Voice
from accel_asr.utils import disk
from accel_asr.utils.terminal import show

SET_SIZES = {"train": 144, "valid": 12, "test": 20}
TRANSCRIBED_RECORDINGS = 8
SENTENCES_PER_RECORDING = 20

_DRUGS = (
    *("metoprolol", "lisinopril", "atorvastatin", "omeprazole", "sertraline", "gabapentin"),
    *("levothyroxine", "amlodipine", "furosemide", "clopidogrel", "salbutamol", "tamsulosin"),
)
_TEMPLATES = (
    "The patient takes {} every morning.",
    "Please renew the prescription for {}.",
    "We have run out of {} again.",
    "She stopped taking {} last week.",
    "Is it safe to drive after {}?",
    "Keep the {} in a dry place.",
    "His doctor has doubled the {}.",
    "Take {} with a glass of water.",
    "The {} arrives on Monday.",
    "Does {} make you feel dizzy?",
    "He is allergic to {}.",
    "Order more {} before the weekend.",
    "Never mix {} with alcohol.",
    "I could not find {} on her list.",
    "Check the label of the {}.",
    "They want a cheaper kind of {}.",
)
# The first recording's text has two faults, for the tutorial to find: a note at its end, and one wrong sentence.
_UNSPOKEN_NOTE = "Typed up on Tuesday, not yet checked."
_WRONG_SENTENCE = "Tell her to call the surgery about it."

_LENGTH_SCALE_RANGE = (0.9, 1.1)  # each sentence gets a random factor on its duration, to vary the speed
_PAUSE_SECONDS_RANGE = (0.4, 3.5)  # between the sentences of a recording
_SENTENCES_PER_PROGRESS_LINE = 48


def write_clips(corpus: Path, voices: Sequence[Voice]) -> None:
    """Writes the clips and one manifest for each set into a new folder. No sentence is in two sets."""
    rng = np.random.default_rng(0)
    unused_sentences = _shuffled_sentences(rng)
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


def write_recordings(folder: Path, voices: Sequence[Voice]) -> None:
    """Fills the folder with the tutorial's audio: `recordings` with untimed text, `untranscribed`, and `new.wav`."""
    rng = np.random.default_rng(0)
    unused_sentences = _shuffled_sentences(rng)
    (folder / "recordings").mkdir()
    for number in range(1, TRANSCRIBED_RECORDINGS + 1):
        path = folder / "recordings" / f"day-{number}.wav"
        sentences = list(itertools.islice(unused_sentences, SENTENCES_PER_RECORDING))
        _write_recording(path, sentences, voices[number % len(voices)], rng)
        if number == 1:
            sentences[2] = _WRONG_SENTENCE
            sentences.append(_UNSPOKEN_NOTE)
        path.with_suffix(".txt").write_text(" ".join(sentences) + "\n")
        show(f"  {number} of {TRANSCRIBED_RECORDINGS} recordings")

    (folder / "untranscribed").mkdir()
    sentences = list(itertools.islice(unused_sentences, SENTENCES_PER_RECORDING // 2))
    _write_recording(folder / "untranscribed" / "voicemail.wav", sentences, voices[0], rng)
    soundfile.write(folder / "new.wav", *voices[0](next(unused_sentences), 1.0))


def _shuffled_sentences(rng: np.random.Generator) -> Iterator[str]:
    sentences = [template.format(drug) for template, drug in itertools.product(_TEMPLATES, _DRUGS)]
    return iter(rng.permutation(sentences).tolist())


def _write_recording(path: Path, sentences: Sequence[str], speak: Voice, rng: np.random.Generator) -> None:
    pieces = []
    for text in sentences:
        samples, sample_rate = speak(text, rng.uniform(*_LENGTH_SCALE_RANGE))
        pause = np.zeros(round(rng.uniform(*_PAUSE_SECONDS_RANGE) * sample_rate), samples.dtype)
        pieces += [samples, pause]
    soundfile.write(path, np.concatenate(pieces), sample_rate)

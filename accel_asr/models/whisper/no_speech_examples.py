"""Adds examples of silence and noise, with empty transcripts, to Whisper's training micro-batches.

A Whisper that is fine-tuned on speech alone learns to write words for any sound. `augment.no_speech_share` says how
many such examples are added per utterance.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accel_asr.data.audio import no_speech
from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.manifests.cues import CUES
from accel_asr.data.utterance import Utterance

# The field that marks a training utterance. The NUL keeps any manifest from having such a field.
_TRAINING_FIELD = "\0training"


def mark_as_training(utterance: Utterance) -> Utterance:
    """Returns the utterance with the mark that `add_examples` looks for.

    Training and validation share one `collate`. The mark tells them apart, so that validation gets no added examples.
    """
    return replace(utterance, extra={**utterance.extra, _TRAINING_FIELD: True})


def add_examples(
    utterances: Sequence[Utterance], waves: Sequence[Wave], share: float, sample_rate: int
) -> tuple[list[Utterance], list[Wave]]:
    """Returns the micro-batch with about `share` times as many rows added, if its utterances are marked as training.

    Each added row is as long as one of the real rows, so the micro-batch needs no more padding.
    """
    all_utterances = list(utterances)
    all_waves = list(waves)
    if _TRAINING_FIELD not in utterances[0].extra:
        return all_utterances, all_waves
    # The loader seeds NumPy's global generator from the position in the run, so a resumed run draws the same examples.
    generator = np.random.default_rng(np.random.randint(2**32))
    count = math.floor(len(utterances) * share + generator.random())  # rounds up or down at random
    for row in generator.integers(0, len(utterances), count).tolist():
        all_utterances.append(_without_text(utterances[row]))
        all_waves.append(no_speech.synthesize(waves, len(waves[row]), sample_rate, generator))
    return all_utterances, all_waves


def add_most_examples(
    utterances: Sequence[Utterance], waves: Sequence[Wave], share: float
) -> tuple[list[Utterance], list[Wave]]:
    """Returns the micro-batch with the maximum number of rows that `add_examples` could add.

    This serves the dry run that probes the memory before training. Only sizes matter there, so real waves are reused.
    """
    count = math.ceil(len(utterances) * share)
    added_utterances = [_without_text(utterances[-1])] * count
    return [*utterances, *added_utterances], [*waves, *waves[:count]]


def _without_text(utterance: Utterance) -> Utterance:
    """Returns the utterance with an empty transcript. It keeps its language, its prompt and its use of timestamps."""
    fields = dict(utterance.extra)
    if CUES in fields:
        fields[CUES] = []  # cues are the timed lines. Having this field is what makes an example use timestamps.
    return replace(utterance, target="", extra=fields)

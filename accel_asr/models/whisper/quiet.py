"""Examples without speech. A Whisper that is tuned on speech alone learns to write words for any sound."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accel_asr.data.audio import no_speech
from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.manifests.cues import CUES
from accel_asr.data.utterance import Utterance

_IN_TRAINING = "\0training"  # a field that no manifest can hold


def in_training(utterance: Utterance) -> Utterance:
    """Validation collates too, and only utterances with this mark get company."""
    return replace(utterance, extra={**utterance.extra, _IN_TRAINING: True})


def most_examples(rows: int, share: float) -> int:
    return math.ceil(rows * share)


def without_text(utterance: Utterance) -> Utterance:
    """It keeps the language and the prompt, and has timestamps if the utterance has them."""
    no_cues: dict[str, list[object]] = {CUES: []} if CUES in utterance.extra else {}
    return replace(utterance, target="", extra={**utterance.extra, **no_cues})


def with_drawn_examples(
    utterances: Sequence[Utterance], waves: Sequence[Wave], share: float, rate: int
) -> tuple[list[Utterance], list[Wave]]:
    """A training micro-batch with about that share of rows added. None is longer than the others."""
    all_utterances, all_waves = list(utterances), list(waves)
    if _IN_TRAINING not in utterances[0].extra:
        return all_utterances, all_waves
    random = np.random.default_rng(np.random.randint(2**32))  # the global generator follows the position
    count = math.floor(len(utterances) * share + random.random())
    for row in random.integers(0, len(utterances), count).tolist():
        all_utterances.append(without_text(utterances[row]))
        all_waves.append(no_speech.synthesize(waves, len(waves[row]), rate, random))
    return all_utterances, all_waves

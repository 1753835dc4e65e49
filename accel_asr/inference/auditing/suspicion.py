"""Weighs the signs of a wrong transcript, and names what is wrong with it.

Each of three faults has a logistic regression against right transcripts, and a row's odds are the sum of the three.
The weights were fitted on corrupted training and validation rows of LibriSpeech and speechocean, as wav2vec2-base,
whisper-tiny and Parakeet TDT heard them. `docs/results.md` has the method, and the scores on other rows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from accel_asr.inference.auditing.evidence import Evidence
from accel_asr.inference.auditing.signs import measure_model_signs, measure_text_signs

# The reasons. The two in the middle describe the transcript: it lacks spoken words, or has words that were not spoken.
OTHER_SPEECH = "other speech"
MISSING_WORDS = "missing words"
EXTRA_WORDS = "extra words"
NO_SPEECH = "no speech"

_Weights = Mapping[str, float]  # by the name of a sign, and "bias"

_WEIGHTS: Sequence[_Weights] = (
    {
        "disagreement": 1.6,
        "missing": 1.8,
        "length_ratio": 2.8,
        "doubt": -1.3,
        "rejection": 2.2,
        "crowding": 2.3,
        "bias": -11.5,
    },
    {"extra": -2.3, "missing": 4.0, "length_ratio": 4.8, "length": -3.9, "bias": 3.1},
    {"disagreement": -4.4, "extra": 2.2, "length_ratio": 0.7, "rejection": 1.2, "crowding": 3.5, "bias": -7.7},
)
# For a row whose reference the model has not scored.
_TEXT_ONLY_WEIGHTS: Sequence[_Weights] = (
    {"disagreement": 2.1, "extra": 1.1, "missing": 1.4, "length_ratio": 2.7, "length": -0.8, "bias": -7.0},
    {"extra": -2.3, "missing": 4.0, "length_ratio": 4.8, "length": -3.9, "bias": 3.1},
    {"disagreement": -7.9, "extra": 3.7, "length_ratio": 4.0, "bias": -6.0},
)
# Real data has fewer wrong transcripts than the data that the weights were fitted on.
_PRIOR_LOG_ODDS = -1.0
_MIN_SUSPECT_SCORE = 0.5
# If less of the shorter text than this is in the longer one, the two are about different speech.
_MIN_SHARED = 0.5
_MIN_SURPLUS_DIFFERENCE = 0.3  # between `TextSigns.extra` and `missing`. With less, words were replaced.


class Verdict(NamedTuple):
    reason: str  # the likeliest fault. It is empty if nothing speaks against the transcript.
    score: float  # from 0 to 1: roughly the probability that the transcript is wrong

    @property
    def is_suspect(self) -> bool:
        return self.score > _MIN_SUSPECT_SCORE


def judge(evidence: Evidence) -> Verdict:
    comparison, speech, aligned = evidence
    if not len(comparison.reference):  # this stands for silence, in which some models make up words
        return Verdict(MISSING_WORDS, 1.0) if speech else Verdict("", 0.0)
    shared = sum(match.equal_letters for match in comparison.matches) / max(min(comparison.letter_counts), 1)
    if not speech and shared < _MIN_SHARED:
        return Verdict(NO_SPEECH, 1.0)

    text_signs = measure_text_signs(comparison)
    signs = {"bias": 1.0, **text_signs._asdict()}
    all_weights = _TEXT_ONLY_WEIGHTS
    if aligned is not None and aligned.words and comparison.heard.words:
        signs |= measure_model_signs(comparison, aligned)._asdict()
        all_weights = _WEIGHTS
    of_faults = [sum(weight * signs[name] for name, weight in weights.items()) for weights in all_weights]
    log_odds = np.logaddexp.reduce(of_faults) + _PRIOR_LOG_ODDS
    score = float(np.exp(-np.logaddexp(0, -log_odds)))

    surplus = text_signs.extra - text_signs.missing
    if shared < _MIN_SHARED or abs(surplus) < _MIN_SURPLUS_DIFFERENCE:
        return Verdict(OTHER_SPEECH, score)
    return Verdict(EXTRA_WORDS if surplus > 0 else MISSING_WORDS, score)

"""Weighs the signs of a wrong transcript, and names what is wrong with it.

Each kind of fault has a logistic regression against right transcripts, and a row's odds are the sum over the kinds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from accel_asr.inference.auditing import weights
from accel_asr.inference.auditing.evidence import Evidence
from accel_asr.inference.auditing.signs import ModelSigns, measure_signs

# The reasons. The two in the middle describe the transcript: it lacks spoken words, or has words that were not spoken.
OTHER_SPEECH = "other speech"
MISSING_WORDS = "missing words"
EXTRA_WORDS = "extra words"
NO_SPEECH = "no speech"

# The weights were fitted on as many wrong transcripts as right ones. This expects about one in eight to be wrong.
_PRIOR_LOG_ODDS = -2.0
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
    comparison, speech, _ = evidence
    if not len(comparison.reference):  # this stands for silence, in which some models make up words
        return Verdict(MISSING_WORDS, 1.0) if speech else Verdict("", 0.0)
    shared = sum(match.equal_letters for match in comparison.matches) / max(min(comparison.letter_counts), 1)
    if not speech and shared < _MIN_SHARED:
        return Verdict(NO_SPEECH, 1.0)

    signs = measure_signs(evidence)
    has_model_signs = signs.keys() >= set(ModelSigns._fields)
    score = weigh(signs, weights.WITH_MODEL_SIGNS if has_model_signs else weights.TEXT_ONLY)

    surplus = signs["extra"] - signs["missing"]
    if shared < _MIN_SHARED or abs(surplus) < _MIN_SURPLUS_DIFFERENCE:
        return Verdict(OTHER_SPEECH, score)
    return Verdict(EXTRA_WORDS if surplus > 0 else MISSING_WORDS, score)


def weigh(signs: Mapping[str, float], table: weights.Table) -> float:
    """Returns the score of a row with these signs."""
    values = {"bias": 1.0, **signs}
    of_faults = np.array([values[name] for name in table]) @ np.array(list(table.values()))
    log_odds = np.logaddexp.reduce(of_faults) + _PRIOR_LOG_ODDS
    return float(np.exp(-np.logaddexp(0, -log_odds)))

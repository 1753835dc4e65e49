"""Counts how many hotwords a set's hypotheses have found, and how many they have made up."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from accel_asr.scoring.breakdown import ScoredUtterance
from accel_asr.scoring.normalization import normalize, normalize_pair
from accel_asr.scoring.unspaced import split_mixed_units

Phrase = tuple[str, ...]  # its words, or its characters in a script without spaces

# The "english" normaliser rewrites numbers and titles by their context, so it could spell a phrase in two ways.
_NORMALIZER = "basic"


def score_hotwords(rows: Iterable[ScoredUtterance], hotwords: Iterable[str]) -> dict[str, Any]:
    """Returns fields of `evaluate --json`. The recall is in percent, or None if no reference has a hotword.

    A hotword is found if the same utterance's hypothesis has it. Any further one in that hypothesis is a false alarm.
    """
    phrases = {tuple(split_mixed_units(normalize(hotword, _NORMALIZER))) for hotword in hotwords} - {()}
    lengths = set(map(len, phrases))

    def count_phrases(text: str) -> Counter[Phrase]:
        units = tuple(split_mixed_units(text))
        spans = (units[start : start + length] for length in lengths for start in range(len(units) - length + 1))
        return Counter(span for span in spans if span in phrases)

    spoken = found = false_alarms = 0
    for row in rows:
        texts = normalize_pair(row.reference, row.hypothesis, _NORMALIZER, row.language)
        in_reference, in_hypothesis = map(count_phrases, texts)
        spoken += in_reference.total()
        found += (in_reference & in_hypothesis).total()
        false_alarms += (in_hypothesis - in_reference).total()
    return {
        "hotwords_spoken": spoken,
        "hotword_recall": round(100 * found / spoken, 4) if spoken else None,
        "hotword_false_alarms": false_alarms,
    }

"""Makes transcripts wrong, in the ways that real ones are."""

import random
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

from accel_asr.data.utterance import Utterance

_PHRASE_WORDS = (3, 5)


class Corruption(StrEnum):
    SWAPPED = "swapped"  # for another row's transcript
    HALVED = "halved"
    ADDED = "added"  # a phrase from another row
    DROPPED = "dropped"  # a phrase
    REPLACED = "replaced"  # a phrase, by one from another row


def can_corrupt(clip: Utterance) -> bool:
    return " " in clip.target


def corrupt(clip: Utterance, kind: Corruption, clips: Sequence[Utterance], generator: random.Random) -> Utterance:
    """Returns the clip with a wrong transcript. Any new words come from one of the other `clips`."""
    words = clip.target.split()
    other = generator.choice([other for other in clips if other.target != clip.target]).target.split()
    length = generator.randint(*_PHRASE_WORDS)
    if kind is Corruption.SWAPPED:
        words = other
    elif kind is Corruption.HALVED:
        words = words[: len(words) // 2]
    elif kind is Corruption.ADDED:
        position = generator.randint(0, len(words))
        words[position:position] = other[:length]
    else:
        length = min(length, len(words) - 1)
        position = generator.randint(0, len(words) - length)
        words[position : position + length] = other[:length] if kind is Corruption.REPLACED else []
    return replace(clip, target=" ".join(words))

"""Decides which of a model's transcripts are not fit to train on."""

import re
from collections.abc import Sequence
from enum import StrEnum

from accel_asr import scoring
from accel_asr.data.checks.text import has_too_much_text
from accel_asr.models.transcript import Transcript
from accel_asr.scoring.unspaced import split_mixed_units

# What Whisper writes for sounds, and around the words of a song: "[Music]", "(applause)", "*laughs*" or "♪ ... ♪".
_SOUND_NOTE = re.compile(r"\[[^\]]*\]|\([^)]*\)|（[^）]*）|\*[^*]*\*")
_MUSIC_MARK = re.compile("[♩♪♫♬🎵🎶]")
# A repetition is a loop only if it reaches both of these. They are rules of thumb, which spare "no, no, no".
_MIN_LOOP_REPEATS = 4
_MIN_LOOP_WORDS = 10


class Dropped(StrEnum):
    """Why some audio is in no utterance. The values are the keys of `LabelResult.dropped_seconds`."""

    SILENCE = "silence"
    MUSIC = "music_or_noise"
    LOOP = "repetition_loops"
    LOW_CONFIDENCE = "low_confidence"


def reason_to_drop(transcript: Transcript, seconds: float, min_confidence: float) -> Dropped | None:
    """Returns why a clip's transcript should not be learnt, or None if it may be."""
    words = split_mixed_units(scoring.normalize(_SOUND_NOTE.sub(" ", transcript.text), "basic"))
    if not words or _MUSIC_MARK.search(transcript.text):
        return Dropped.MUSIC
    if transcript.is_cut_off or has_loop(words) or has_too_much_text(transcript.text, seconds):
        return Dropped.LOOP
    if transcript.confidence is not None and transcript.confidence < min_confidence:
        return Dropped.LOW_CONFIDENCE
    return None


def has_loop(words: Sequence[str]) -> bool:
    """Returns whether some phrase is repeated many times in a row."""
    for period in range(1, len(words) // _MIN_LOOP_REPEATS + 1):
        length = period  # of the repeating stretch that ends at this word
        for word, earlier_word in zip(words[period:], words, strict=False):
            length = length + 1 if word == earlier_word else period
            if length >= max(_MIN_LOOP_REPEATS * period, _MIN_LOOP_WORDS):
                return True
    return False

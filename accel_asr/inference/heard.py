"""The words that a model heard, in the form in which they are matched with a text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from accel_asr import scoring
from accel_asr.inference.matching.words import SpelledText
from accel_asr.models.transcript import Transcript, Word


@dataclass(frozen=True)
class Heard:
    """A hypothesis, divided into the words that can be spoken."""

    spelled: SpelledText
    words: Sequence[Word]  # the times of those words. It is empty if the model gives none.

    @classmethod
    def of(cls, transcript: Transcript, language: str | None) -> "Heard":
        if not transcript.words:
            return cls(SpelledText.of(transcript.text, language), [])
        text = scoring.join(word.word for word in transcript.words)
        spans = []
        end = 0
        for word in transcript.words:
            start = text.index(word.word, end)
            end = start + len(word.word)
            spans.append((start, end))
        spelled = SpelledText.of(text, language, spans)
        return cls(spelled, [transcript.words[index] for index in spelled.indices])

    @property
    def gaps(self) -> list[float]:
        """The seconds between each word and the next."""
        if not self.words:
            return [0.0] * max(len(self.spelled) - 1, 0)
        return [max(after.start - before.end, 0.0) for before, after in itertools.pairwise(self.words)]

"""Compares one row's transcript, the reference, with what a model heard in its audio."""

from dataclasses import dataclass

from accel_asr import scoring
from accel_asr.inference.heard import Heard
from accel_asr.inference.matching.spelling import WILDCARD
from accel_asr.inference.matching.words import Match, SpelledText, match_words
from accel_asr.models.transcript import Transcript


@dataclass(frozen=True)
class Comparison:
    reference: SpelledText
    heard: Heard
    matches: list[Match]
    language: str | None

    @classmethod
    def of(cls, reference: str, hypothesis: Transcript, language: str | None) -> "Comparison":
        spelled = SpelledText.of(reference, language)
        heard = Heard.of(hypothesis, language)
        return cls(spelled, heard, match_words(spelled, heard.spelled, heard.gaps), language)

    @property
    def agrees(self) -> bool:
        """Whether the model heard just the reference's words."""
        return all(map(self._is_same, self.matches))

    @property
    def letter_counts(self) -> tuple[float, float]:
        """The lengths of the reference and the hypothesis. A numeral is as long as the other side's words for it."""
        reference_letters = 0.0
        heard_letters = 0.0
        for match in self.matches:
            counts = (self.reference.count_letters(match.text), self.heard.spelled.count_letters(match.heard))
            reference_letters += counts[0] if match.other_letters else max(counts)
            heard_letters += counts[1] if match.other_letters else max(counts)
        return reference_letters, heard_letters

    def _is_same(self, match: Match) -> bool:
        """Returns whether the two sides have the same words. A numeral of the reference may have been spelled out."""
        if not match.is_paired or match.other_letters:
            return False
        heard = self.heard.spelled.spellings[match.heard.start : match.heard.stop]
        # Where the model wrote a numeral, the letters cannot tell whether the reference means the same number.
        return WILDCARD not in "".join(heard) or heard == self.reference.spellings[match.text.start : match.text.stop]

    def reference_in_models_style(self) -> str:
        """Returns the reference as the model would write it, so that case and punctuation do not lower its score."""
        hypothesis = self.heard.spelled.text
        parts = []
        for match in self.matches:
            heard = self.heard.spelled.quote(match.heard)
            if self._is_same(match):
                parts.append(heard)
                continue
            words = self.reference.quote(match.text)
            if self.reference.text.isupper() or hypothesis.islower() or hypothesis.isupper():
                words = scoring.normalize(words, "basic", self.language)
            if hypothesis.isupper():
                words = words.upper()
            elif heard[:1].isupper() or (not any(parts) and hypothesis[:1].isupper()):
                words = words[:1].upper() + words[1:]
            parts.append(words)
        return scoring.join(parts)

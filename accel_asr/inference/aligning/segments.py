"""Cuts one recording into segments, given its text and the words that a model heard in it.

A phrase is the speech between two pauses. It is kept if it has no word that only one side has, apart from short ones
that the model may have missed or made up. Neighbouring phrases that are kept are then joined into segments.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accel_asr.data.audio.vad import TimeRange
from accel_asr.inference import cutting
from accel_asr.inference.aligning.pauses import find_pauses, length_of
from accel_asr.inference.heard import Heard
from accel_asr.inference.matching.words import Match, SpelledText, agreement, match_words
from accel_asr.run_dir.segment_manifest import Segment

# These are rules of thumb.
_MIN_PAUSE_SECONDS = 0.1
_MIN_STRAY_LETTERS = 5  # fewer letters on only one side are taken for the model's error
_MIN_AGREEMENT = 0.5  # unrelated sentences agree on about a quarter of their letters
_SENTENCE_END_SECONDS = 1.0  # a cut at the end of a sentence is as good as one at a pause that is this much longer
_MAX_WORD_OVERHANG_SECONDS = 0.8  # how far a segment may reach past the times of its words


class LeftOut(NamedTuple):
    """What lies between two segments. The times are seconds from the start of the audio file."""

    start: float
    end: float
    text: str  # the user's text that is in no segment
    heard: str  # what the model heard there
    text_words: int
    speech_seconds: float  # from the first heard word to the last


class Cutting(NamedTuple):
    """The outcome for one recording."""

    segments: list[Segment]
    left_out: list[LeftOut]
    text_words: int


def cut_recording(
    text: SpelledText, heard: Heard, speech: Sequence[TimeRange], recording: TimeRange, max_seconds: float
) -> Cutting:
    """`speech` is what the voice activity detector found, and `recording` has the times at which the audio lies."""
    pauses = find_pauses(heard.words, speech, recording)
    matches = match_words(text, heard.spelled, [length_of(pause) for pause in pauses[1:-1]])
    return _Cutter(text, heard, matches, pauses, recording, max_seconds).cut()


@dataclass(frozen=True)
class _Cutter:
    """A phrase and a segment are ranges of `matches`, which start and end with heard words."""

    text: SpelledText
    heard: Heard
    matches: Sequence[Match]
    pauses: Sequence[TimeRange]  # before each heard word, and after the last
    recording: TimeRange
    max_seconds: float

    def cut(self) -> Cutting:
        is_stray = self._find_strays()
        phrases = [phrase for phrase in self._split_into_phrases(is_stray) if self._is_usable(phrase, is_stray)]
        kept: list[range] = []
        for run in self._group_neighbours(phrases):
            kept += filter(self._agrees, self._join(run, min(cutting.PREFERRED_SECONDS, self.max_seconds)))
        segments = [
            Segment(*self._times(part), self.text.quote(self._text_words(part)), self._agreement(part)) for part in kept
        ]
        return Cutting(segments, list(self._list_left_out(kept, segments)), len(self.text))

    # ---- What a range of matches holds

    def _text_words(self, part: range) -> range:
        return range(self.matches[part[0]].text.start, self.matches[part[-1]].text.stop)

    def _heard_words(self, part: range) -> range:
        return range(self.matches[part[0]].heard.start, self.matches[part[-1]].heard.stop)

    def _agreement(self, part: range) -> float:
        return agreement(self.matches[part.start : part.stop])

    def _agrees(self, part: range) -> bool:
        return bool(self._text_words(part)) and self._agreement(part) >= _MIN_AGREEMENT

    def _times(self, part: range) -> TimeRange:
        """Returns the times of the part's words, with some of the pause at each end."""
        words = self._heard_words(part)
        before = self.pauses[words.start]
        after = self.pauses[words.stop]
        # Two neighbours share the pause between them, each up to its middle.
        earliest = sum(before) / 2 if words.start else self.recording[0]
        latest = sum(after) / 2 if words.stop < len(self.heard.words) else self.recording[1]
        first_word = self.heard.words[words[0]]
        last_word = self.heard.words[words[-1]]
        start = max(earliest, before[1] - cutting.MARGIN_SECONDS, first_word.start - _MAX_WORD_OVERHANG_SECONDS)
        end = min(latest, after[0] + cutting.MARGIN_SECONDS, last_word.end + _MAX_WORD_OVERHANG_SECONDS)
        return start, end

    def _gap_before(self, heard_word: int) -> float:
        words = self.heard.words
        return words[heard_word].start - words[heard_word - 1].end if 0 < heard_word < len(words) else float("inf")

    # ---- The steps

    def _find_strays(self) -> list[bool]:
        """Returns, for each match, whether it is text that was not spoken, or speech that is not in the text."""
        is_stray = []
        for is_paired, group in itertools.groupby(self.matches, lambda match: match.is_paired):
            run = list(group)
            is_stray += [not is_paired and self._is_stray(run)] * len(run)
        return is_stray

    def _is_stray(self, run: Sequence[Match]) -> bool:
        letters = sum(
            self.text.count_letters(match.text) + self.heard.spelled.count_letters(match.heard) for match in run
        )
        has_lone_numeral = any(match.other_letters == 0 for match in run)
        # Nothing tells on which side of a long pause a word belongs that the model did not hear.
        is_in_long_pause = any(
            match.text and self._gap_before(match.heard.start) > cutting.MAX_PAUSE_SECONDS for match in run
        )
        is_skipped = any(match.is_skipped for match in run)
        return is_skipped or has_lone_numeral or is_in_long_pause or letters >= _MIN_STRAY_LETTERS

    def _split_into_phrases(self, is_stray: Sequence[bool]) -> Iterator[range]:
        """Splits at each pause. A phrase that is still too long is split at the widest gaps between its words."""
        indices = [index for index, match in enumerate(self.matches) if match.heard]
        phrase: list[range] = []
        for index, next_index in itertools.zip_longest(indices, indices[1:]):
            phrase.append(range(index, index + 1))
            if next_index is None or self._can_cut(index, next_index, is_stray):
                yield from self._join(phrase, self.max_seconds)
                phrase = []

    def _can_cut(self, before: int, after: int, is_stray: Sequence[bool]) -> bool:
        """Returns whether there is a pause between two matches. A word that the model missed may lie in between."""
        has_missed_word = not all(is_stray[before + 1 : after])
        return not has_missed_word and length_of(self.pauses[self.matches[after].heard.start]) >= _MIN_PAUSE_SECONDS

    def _is_usable(self, phrase: range, is_stray: Sequence[bool]) -> bool:
        fits = 0 < length_of(self._times(phrase)) <= self.max_seconds
        return fits and bool(self._text_words(phrase)) and not any(is_stray[phrase.start : phrase.stop])

    def _group_neighbours(self, phrases: Sequence[range]) -> list[list[range]]:
        """Returns the runs of phrases between which nothing is left out, and no pause is too long."""
        runs: list[list[range]] = []
        for phrase in phrases:
            is_near = self._gap_before(self._heard_words(phrase).start) <= cutting.MAX_PAUSE_SECONDS
            if runs and runs[-1][-1].stop == phrase.start and is_near:
                runs[-1].append(phrase)
            else:
                runs.append([phrase])
        return runs

    def _join(self, parts: Sequence[range], max_seconds: float) -> list[range]:
        """Joins neighbouring parts into runs of up to `max_seconds`, which end at the best pauses."""
        cut_scores = []
        for part in parts[1:]:
            first = self.matches[part.start]
            score = self._gap_before(first.heard.start) + length_of(self.pauses[first.heard.start])
            cut_scores.append(score / 2 + (_SENTENCE_END_SECONDS if self.text.starts_sentence(first.text.start) else 0))
        runs = cutting.split_at_best_cuts([self._times(part) for part in parts], cut_scores, max_seconds)
        return [range(parts[run[0]].start, parts[run[-1]].stop) for run in runs]

    def _list_left_out(self, kept: Sequence[range], segments: Sequence[Segment]) -> Iterator[LeftOut]:
        starts = [0, *(part.stop for part in kept)]
        stops = [*(part.start for part in kept), len(self.matches)]
        start_times = [self.recording[0], *(segment.end for segment in segments)]
        end_times = [*(segment.start for segment in segments), self.recording[1]]
        for part, start, end in zip(map(range, starts, stops), start_times, end_times, strict=True):
            if not part:
                continue
            text_words = self._text_words(part)
            words = self._heard_words(part)
            speech_seconds = self.heard.words[words[-1]].end - self.heard.words[words[0]].start if words else 0.0
            heard = self.heard.spelled.quote(words)
            yield LeftOut(start, end, self.text.quote(text_words), heard, len(text_words), speech_seconds)

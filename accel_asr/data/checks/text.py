"""Searches a corpus's transcripts for garbled text, rare characters, digits, notes in brackets, and too little text.

A first pass goes through all rows (utterances). Which characters are rare is known only after that, so a second pass
finds the rows that have them. Both passes work on chunks of rows in several processes.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.checks.garbled import intended_text
from accel_asr.data.checks.observations import MAX_EXAMPLES, Example, Observations, Tally
from accel_asr.data.checks.rare_characters import CharacterCounts
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.untimed_rows import MAX_CHARACTERS_PER_SECOND
from accel_asr.data.manifests.cues import read_cues
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.utterance import Utterance
from accel_asr.utils.parallel import chunk_ranges, parallel_map

_BRACKETS = ("[]", "()", "<>", "{}", "［］", "（）", "＜＞", "｛｝", "【】", "〔〕", "〖〗", "〈〉", "⟨⟩")
# A note is any text between a pair of brackets, such as "[laughs]".
_NOTE = re.compile("|".join(f"{re.escape(pair[0])}[^{re.escape(pair)}]*{re.escape(pair[1])}" for pair in _BRACKETS))
_DIGITS = re.compile(r"\d+")
_EXCERPT_CONTEXT = 30  # characters that an example shows on each side of what was found

# The length of a text is counted in "letters". Every character is one, even a space, except that a kana, Han or Hangul
# character stands for a whole syllable and counts as several.
_SYLLABLE = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_LETTERS_PER_SYLLABLE = 3

# A transcript is too short if its audio lasts longer than one pause plus four times what its text needs at the usual
# pace. The usual pace is the corpus's median of letters per second. The numbers are rules of thumb: at 15 letters a
# second, a text of 30 letters is reported if its audio lasts over 10 s.
_GRACE_SECONDS = 0.2  # audio counts as this much longer, so that a very short clip can hold a word
_MAX_SLOWDOWN = 4
_PAUSE_SECONDS = 2.0
_MIN_LETTERS_PER_SECOND = 5.0  # a floor for the usual pace, in case most of the transcripts are too short

Result = TypeVar("Result")


@dataclass
class _ChunkFindings:
    """What the first pass found in one chunk of rows."""

    characters: CharacterCounts = field(default_factory=CharacterCounts)
    garbled: Tally = field(default_factory=Tally)
    digits: Tally = field(default_factory=Tally)
    notes: Tally = field(default_factory=Tally)
    letters: list[int] = field(default_factory=list)  # for each row, the length of its text without notes
    seconds: list[float] = field(default_factory=list)  # for each row, the length of the audio that the text covers


def observe_text(corpus: Corpus, encoding: str) -> Observations:
    """Returns the observations about the transcripts. `encoding` is the one that the manifests were read in."""
    observations = Observations()
    characters = CharacterCounts()
    letters = np.zeros(len(corpus), np.float32)
    seconds = np.zeros(len(corpus), np.float32)
    start = 0
    for chunk in _map_chunks(partial(_scan_chunk, encoding), corpus):
        characters.merge(chunk.characters)
        observations.garbled_text.merge(chunk.garbled)
        observations.digits.merge(chunk.digits)
        observations.bracketed_notes.merge(chunk.notes)
        end = start + len(chunk.letters)
        letters[start:end] = chunk.letters
        seconds[start:end] = chunk.seconds
        start = end
    observations.short_transcripts = _find_short_transcripts(corpus, letters, seconds)

    rare_characters = characters.rare()
    if rare_characters:
        for with_any, by_character in _map_chunks(partial(_find_rows_with, rare_characters), corpus):
            observations.rare_characters.merge(with_any)
            for character, tally in by_character.items():
                observations.by_character.setdefault(character, Tally()).merge(tally)
    return observations


def has_too_much_text(text: str, seconds: float) -> bool:
    """Returns whether nobody could say the text in that time."""
    return len(text) > MAX_CHARACTERS_PER_SECOND * (seconds + _GRACE_SECONDS)


def _map_chunks(function: Callable[[Corpus, range], Result], corpus: Corpus) -> Iterator[Result]:
    """Yields `function(corpus, rows)` for each chunk of rows in order, computed in several processes."""
    with closing(parallel_map(partial(function, corpus), chunk_ranges(len(corpus), PART_ROWS))) as results:
        yield from results


def _scan_chunk(encoding: str, corpus: Corpus, rows: range) -> _ChunkFindings:
    findings = _ChunkFindings()
    for row in rows:
        utterance = corpus.utterances[row]
        text = utterance.target
        intended = intended_text(text, encoding)
        if intended:
            # Up to their first non-ASCII character the two texts are equal, so one position serves for both.
            position = next(position for position, character in enumerate(text) if not character.isascii())
            findings.garbled.add(utterance, f"{_quote_around(text, position)} for {_quote_around(intended, position)}")
        note = _NOTE.search(text)
        if note:
            findings.notes.add(utterance, _quote_around(text, note.start()))
            text = _NOTE.sub("", text)  # a note is not spoken, and its characters are not reported a second time
        digits = _DIGITS.search(text)
        if digits:
            findings.digits.add(utterance, _quote_around(text, digits.start()))
        findings.characters.add(text)
        findings.letters.append(_count_letters(text))
        findings.seconds.append(_measure_transcribed_seconds(utterance, float(corpus.seconds[row])))
    return findings


def _count_letters(text: str) -> int:
    syllables = 0 if text.isascii() else len(_SYLLABLE.findall(text))
    other_characters = len(text) - syllables
    return other_characters + _LETTERS_PER_SYLLABLE * syllables


def _measure_transcribed_seconds(utterance: Utterance, seconds: float) -> float:
    """Returns the total length of the row's cues (pieces of text with their times), or `seconds` if it has none."""
    try:
        cues = read_cues(utterance)
    except ValueError:  # malformed cues matter only to a model that trains on them, and its own check reports the row
        return seconds
    return sum(end - start for start, end, _ in cues) if cues else seconds


def _find_short_transcripts(corpus: Corpus, letters: NDArray[np.float32], seconds: NDArray[np.float32]) -> Tally:
    """Counts the rows with far too little text for their audio. Empty transcripts mean silence, and do not count."""
    has_text = (letters > 0) & (seconds > 0)
    if not has_text.any():
        return Tally()
    median_pace = float(np.median(letters[has_text] / seconds[has_text]))
    letters_per_second = max(median_pace, _MIN_LETTERS_PER_SECOND)
    max_seconds = _PAUSE_SECONDS + _MAX_SLOWDOWN * letters / letters_per_second
    rows = np.flatnonzero(has_text & (seconds > max_seconds))
    examples = []
    for row in rows[:MAX_EXAMPLES].tolist():
        utterance = corpus.utterances[row]
        examples.append(Example.of(utterance, f"{seconds[row]:.1f} s for {_quote_around(utterance.target, 0)}"))
    return Tally(len(rows), examples)


def _find_rows_with(characters: set[str], corpus: Corpus, rows: range) -> tuple[Tally, dict[str, Tally]]:
    """Returns a tally of the rows that have any of the characters outside notes, and a tally for each character."""
    with_any = Tally()
    by_character: dict[str, Tally] = {}
    for row in rows:
        utterance = corpus.utterances[row]
        if characters.isdisjoint(utterance.target):
            continue
        text = _NOTE.sub("", utterance.target)
        positions = sorted(text.index(character) for character in characters.intersection(text))
        if positions:
            with_any.add(utterance, _quote_around(text, positions[0]))
        for position in positions:
            by_character.setdefault(text[position], Tally()).add(utterance, _quote_around(text, position))
    return with_any, by_character


def _quote_around(text: str, position: int) -> str:
    """Returns the part of the text around a position in quotation marks, with "..." where it is cut off."""
    start = max(position - _EXCERPT_CONTEXT, 0)
    end = position + _EXCERPT_CONTEXT
    before = "..." if start else ""
    after = "..." if end < len(text) else ""
    return f'"{before}{text[start:end]}{after}"'

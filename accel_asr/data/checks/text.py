"""Reads a corpus's transcripts for garbled or rare characters, digits, notes, and too little text for the audio."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from accel_asr.data.checks.garbled import intended_text
from accel_asr.data.checks.observations import MOST_EXAMPLES, Example, Observations, Tally
from accel_asr.data.checks.rare_characters import CharacterCounts
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.cues import cues_of
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.utterance import Utterance
from accel_asr.utils.parallel import chunk_ranges, parallel_map

_BRACKETS = ("[]", "()", "<>", "{}", "［］", "（）", "＜＞", "｛｝", "【】", "〔〕", "〖〗", "〈〉", "⟨⟩")
_NOTE = re.compile("|".join(f"{re.escape(pair[0])}[^{re.escape(pair)}]*{re.escape(pair[1])}" for pair in _BRACKETS))
_DIGITS = re.compile(r"\d+")
_SYLLABLE = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # kana, Han and Hangul
_LETTERS_PER_SYLLABLE = 3
_CONTEXT = 30  # characters on each side of a finding

# A transcript is far too short if its audio lasts several times as long as the corpus's usual pace needs.
_TIMES_AS_LONG, _PAUSE_SECONDS = 4, 2.0
_SLOWEST_PACE = 5.0  # letters a second. It holds where most transcripts are too short.

T = TypeVar("T")


@dataclass
class _FirstPass:
    characters: CharacterCounts = field(default_factory=CharacterCounts)
    garbled: Tally = field(default_factory=Tally)
    digits: Tally = field(default_factory=Tally)
    notes: Tally = field(default_factory=Tally)
    letters: list[int] = field(default_factory=list)  # of each row
    seconds: list[float] = field(default_factory=list)


def observe_text(corpus: Corpus, encoding: str) -> Observations:
    found, characters = Observations(), CharacterCounts()
    letters, seconds = np.zeros(len(corpus), np.float32), np.zeros(len(corpus), np.float32)
    start = 0
    for part in _in_parts(partial(_first_pass, encoding), corpus):
        characters.merge(part.characters)
        found.garbled_text.merge(part.garbled)
        found.digits.merge(part.digits)
        found.bracketed_notes.merge(part.notes)
        end = start + len(part.letters)
        letters[start:end] = part.letters
        seconds[start:end] = part.seconds
        start = end
    found.short_transcripts = _short_transcripts(corpus, letters, seconds)
    if rare := characters.rare():
        for rows, by_character in _in_parts(partial(_rows_with, rare), corpus):
            found.rare_characters.merge(rows)
            for character, tally in by_character.items():
                found.by_character.setdefault(character, Tally()).merge(tally)
    return found


def _in_parts(work: Callable[[Corpus, range], T], corpus: Corpus) -> Iterator[T]:
    with closing(parallel_map(partial(work, corpus), chunk_ranges(len(corpus), PART_ROWS))) as parts:
        yield from parts


def _first_pass(encoding: str, corpus: Corpus, rows: range) -> _FirstPass:
    part = _FirstPass()
    for row in rows:
        utterance = corpus.utterances[row]
        spoken = utterance.target
        if intended := intended_text(spoken, encoding):
            place = next(place for place, character in enumerate(spoken) if not character.isascii())
            part.garbled.add(utterance, f"{_excerpt(spoken, place)} for {_excerpt(intended, place)}")
        if note := _NOTE.search(spoken):
            part.notes.add(utterance, _excerpt(spoken, note.start()))
            spoken = _NOTE.sub("", spoken)
        if digits := _DIGITS.search(spoken):
            part.digits.add(utterance, _excerpt(spoken, digits.start()))
        part.characters.add(spoken)
        syllables = 0 if spoken.isascii() else len(_SYLLABLE.findall(spoken))
        part.letters.append(len(spoken) + (_LETTERS_PER_SYLLABLE - 1) * syllables)
        part.seconds.append(_spoken_seconds(utterance, float(corpus.seconds[row])))
    return part


def _spoken_seconds(utterance: Utterance, seconds: float) -> float:
    """The pauses between a window's cues do not count."""
    try:
        cues = cues_of(utterance)
    except ValueError:  # the family that reads cues names this row
        return seconds
    return sum(end - start for start, end, _ in cues) if cues else seconds


def _short_transcripts(corpus: Corpus, letters: np.ndarray, seconds: np.ndarray) -> Tally:
    """An empty transcript stands for silence, so it is not among them."""
    has_text = (letters > 0) & (seconds > 0)
    if not has_text.any():
        return Tally()
    pace = max(float(np.median(letters[has_text] / seconds[has_text])), _SLOWEST_PACE)
    rows = np.flatnonzero(has_text & (seconds > _PAUSE_SECONDS + _TIMES_AS_LONG * letters / pace))
    examples = []
    for row in rows[:MOST_EXAMPLES].tolist():
        utterance = corpus.utterances[row]
        examples.append(Example.of(utterance, f"{seconds[row]:.1f} s for {_excerpt(utterance.target, 0)}"))
    return Tally(len(rows), examples)


def _rows_with(rare: set[str], corpus: Corpus, rows: range) -> tuple[Tally, dict[str, Tally]]:
    """The rows that have any of the characters, and those that have each."""
    with_any, by_character = Tally(), dict[str, Tally]()
    for row in rows:
        utterance = corpus.utterances[row]
        if rare.isdisjoint(utterance.target):
            continue
        spoken = _NOTE.sub("", utterance.target)
        places = sorted(map(spoken.index, rare.intersection(spoken)))
        if places:
            with_any.add(utterance, _excerpt(spoken, places[0]))
        for place in places:
            by_character.setdefault(spoken[place], Tally()).add(utterance, _excerpt(spoken, place))
    return with_any, by_character


def _excerpt(text: str, place: int) -> str:
    start, end = max(place - _CONTEXT, 0), place + _CONTEXT
    before = "..." if start else ""
    after = "..." if end < len(text) else ""
    return f'"{before}{text[start:end]}{after}"'

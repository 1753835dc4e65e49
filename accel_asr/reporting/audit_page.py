"""Writes the page of `accel-asr audit`, which plays each suspect row beside its transcript and the model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from accel_asr import scoring
from accel_asr.data.utterance import Utterance
from accel_asr.reporting.pages import MAX_AUDIO_SECONDS, encode_mp3, render_page
from accel_asr.scoring.unspaced import find_words
from accel_asr.utils.text import format_count

MAX_SHOWN_SUSPECTS = 500  # their audio is embedded, which takes about 4 kB a second

_MAX_SHOWN_CHARACTERS = 2000

_MarkedText = list[tuple[str, bool]]  # the parts of a text, each with whether it differs from the other text


class Suspect(NamedTuple):
    """A row to show."""

    utterance: Utterance
    seconds: float
    reason: str
    hypothesis: str


@dataclass(frozen=True)
class _ShownSuspect:
    key: str
    place: str
    reason: str
    reference: _MarkedText
    hypothesis: _MarkedText
    audio: str  # an MP3 in base64, or empty
    note: str


def render_audit_page(model: str, suspects: Sequence[Suspect], suspect_count: int, row_count: int) -> bytes:
    """`suspects` are the first of all `suspect_count`, the most suspect first."""
    summary = f"Suspect: {suspect_count:,} of {format_count(row_count, 'row')}."
    if len(suspects) < suspect_count:
        summary += f" This page has {len(suspects):,} of them, and ranked.jsonl has all."
    return render_page("audit.html", model=model, summary=summary, suspects=list(map(_show, suspects)))


def _show(suspect: Suspect) -> _ShownSuspect:
    utterance = suspect.utterance
    texts = (utterance.target, suspect.hypothesis)
    audio = encode_mp3(utterance, suspect.seconds) if suspect.seconds else ""
    note = ""
    if not audio:
        note = "Its audio cannot be read."
    elif suspect.seconds > MAX_AUDIO_SECONDS or max(map(len, texts)) > _MAX_SHOWN_CHARACTERS:
        note = "Only its start is shown."
    reference, hypothesis = _mark_differences(*(text[:_MAX_SHOWN_CHARACTERS] for text in texts))
    return _ShownSuspect(utterance.key, utterance.place, suspect.reason, reference, hypothesis, audio, note)


def _mark_differences(reference: str, hypothesis: str) -> tuple[_MarkedText, _MarkedText]:
    """Returns both texts as they are written. Words that differ only in case or punctuation are not marked."""
    reference_words = _split_keeping_spaces(reference)
    hypothesis_words = _split_keeping_spaces(hypothesis)
    normalized = ([scoring.normalize(word, "basic") for word in words] for words in (reference_words, hypothesis_words))
    marked_reference = []
    marked_hypothesis = []
    for opcode in Levenshtein.opcodes(*normalized):
        differs = opcode.tag != "equal"
        marked_reference += _mark(reference_words[opcode.src_start : opcode.src_end], differs)
        marked_hypothesis += _mark(hypothesis_words[opcode.dest_start : opcode.dest_end], differs)
    return marked_reference, marked_hypothesis


def _split_keeping_spaces(text: str) -> list[str]:
    starts = [start for start, _ in find_words(text)]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=False)]


def _mark(words: Sequence[str], differs: bool) -> _MarkedText:
    text = "".join(words)
    stripped = text.rstrip()
    return [(stripped, differs), (text[len(stripped) :], False)] if text else []

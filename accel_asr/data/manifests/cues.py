"""Cues, the timed lines of a long recording: finding the faulty ones, and joining the others into windows."""

import bisect
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import gaps
from accel_asr.data.utterance import Fault, Utterance

# Fields of a window: lists of a start, an end and a text, timed from their own window's start.
CUES, PREVIOUS = "cues", "previous_cues"
SPLITS = "split_marks"  # a field of a whole recording whose rows are of several splits
OVERLAPPING, REVERSED = "with cues that overlap", "with a cue that ends before it starts"
OUT_OF_RANGE = "with a cue past the recording's end"

_LEAD_SECONDS, _TAIL_SECONDS = 2.0, 0.3  # of the pauses around a window's cues
_SHORTEST_GAP_SECONDS, _MOST_OF_A_GAP = 1.0, 2  # windows
_KEPT_APART = ("emo_target", "event_target", "with_or_wo_itn", "prompt")

Cue = tuple[float, float, str]


@dataclass(frozen=True)
class Joining:
    which: Literal["auto", "whole", True, False] = "auto"  # "whole" makes one utterance of each recording
    seconds: float = 30.0
    gap_seconds: float = 10.0
    gap_share: float = 0.0
    finds_speech: bool = False  # between the cues, and under empty transcripts


@dataclass(frozen=True)
class _Span:
    start: float
    end: float
    row: Utterance | None  # None for a faulty cue, and for speech with no cue. Neither must pass for a pause.


def cues_of(utterance: Utterance, name: str = CUES) -> list[Cue] | None:
    """Raises `ValueError` where a manifest has written the field wrongly."""
    if (cues := utterance.extra.get(name)) is None:
        return None
    try:
        found = [(float(start), float(end), " ".join(text.split())) for start, end, text in cues]
    except (TypeError, AttributeError):
        raise ValueError from None
    times = [0.0, *(time for cue in found for time in cue[:2])]
    if not all(earlier <= later < math.inf for earlier, later in itertools.pairwise(times)):
        raise ValueError
    return found


def by_recording(rows: Iterable[Utterance | Fault]) -> Iterator[list[Utterance] | Utterance | Fault]:
    """The cues of each channel of each recording, after all other rows. They may come in any order."""
    recordings: dict[object, list[Utterance]] = {}
    for row in rows:
        if isinstance(row, Utterance) and row.offset is not None and CUES not in row.extra:
            recordings.setdefault((row.root, row.source, row.span, row.channel), []).append(row)
        else:
            yield row
    yield from recordings.values()


def joined(rows: Sequence[Utterance], joining: Joining) -> Iterator[Utterance | Fault]:
    """For one recording's cues. A negative duration marks a reversed one."""
    whole = replace(rows[0], offset=None, duration=None)
    try:
        length = audio_io.measure(whole)[0]
    except audio_io.AudioError:
        # Indexing names each of them, and tries them again later.
        yield from (one if (one.duration or 0) > 0 else replace(one, duration=None) for one in rows)
        return
    spans, faults = _checked(sorted(rows, key=lambda one: one.offset or 0.0), length, joining.which == "whole")
    yield from faults
    if joining.which == "whole":
        text = scoring.join(one.row.target for one in spans if one.row)
        merged = replace(_merged(rows), key=_name(whole), target=text, offset=None, duration=None)
        marks = sorted({" ".join(one.split_marks) or "train" for one in rows})
        yield replace(merged, extra=merged.extra | {SPLITS: marks}) if len(marks) > 1 else merged
    elif joining.which is False:
        yield from (one.row for one in spans if one.row)
    else:
        if joining.finds_speech:
            spans, faults = _with_uncovered_speech(spans, whole, length)
            yield from faults
        yield from _windows(spans, whole, length, joining)


def _with_uncovered_speech(spans: list[_Span], whole: Utterance, length: float) -> tuple[list[_Span], list[Fault]]:
    """Each gap that holds speech becomes a span that no window takes in. A cue with no text counts as a gap."""
    covered = [span for span in spans if span.row is None or span.row.target]
    (found,) = gaps.with_speech([gaps.Subtitled(whole, [(span.start, span.end) for span in covered], length)])
    if not found:
        return spans, []
    rows = [span.row for span in spans if span.row]
    starts = [row.offset or 0.0 for row in rows]
    faults = [gap.fault(rows[max(bisect.bisect(starts, gap.suspect[0]) - 1, 0)] if rows else whole) for gap in found]
    blank = [span for span in spans if span.row and not span.row.target]
    silent = [span for span in blank if not any(gap.start < span.end and span.start < gap.end for gap in found)]
    blocked = [_Span(*gap.without_margins, None) for gap in found]
    return sorted([*covered, *silent, *blocked], key=lambda span: span.start), faults


def _checked(rows: Sequence[Utterance], length: float, may_overlap: bool) -> tuple[list[_Span], list[Fault]]:
    spans, faults, latest = list[_Span](), dict[int, Fault](), None
    for number, one in enumerate(rows):
        start = one.offset or 0.0
        end = length if one.duration is None else start + one.duration
        times = f"has a cue from {start:.2f} to {end:.2f} s,"
        if end <= start and one.duration is not None:
            faults[number] = one.fault(f"{times} which does not end after it starts.", REVERSED)
            # Its speech follows its start or, if the times are swapped, lies between them.
            earliest = min(max(end, spans[-1].end if spans else 0.0), start, length)
            spans.append(_Span(earliest, start + _LEAD_SECONDS, None))
            continue
        if start >= length or end > length + audio_io.TOLERANCE_SECONDS:
            faults[number] = one.fault(f"{times} but lasts {length:.2f} s.", OUT_OF_RANGE)
        elif latest is not None and not may_overlap and _overlap(spans[latest], start, end):
            faults[number] = one.fault(f"{times} which overlaps that of line {rows[latest].line}.", OVERLAPPING)
            other = rows[latest].fault(f"has a cue that overlaps that of line {one.line}.", OVERLAPPING)
            faults.setdefault(latest, other)
        elif latest is not None:
            start = max(start, spans[latest].end)  # editors round their times
        spans.append(_Span(min(start, length), min(end, length), one))
        is_later = latest is None or end > spans[latest].end
        latest = number if is_later and (number not in faults or faults[number].kind == OVERLAPPING) else latest
    spans = [replace(one, row=None) if number in faults else one for number, one in enumerate(spans)]
    return spans, [faults[number] for number in sorted(faults)]


def _overlap(earlier: _Span, start: float, end: float) -> bool:
    return earlier.end - start > audio_io.TOLERANCE_SECONDS or end <= earlier.end


def _belong_together(one: Utterance, other: Utterance) -> bool:
    is_alike = (one.language, one.split_marks) == (other.language, other.split_marks)
    return is_alike and all(one.extra.get(name) == other.extra.get(name) for name in _KEPT_APART)


def _groups(spans: Sequence[_Span], joining: Joining) -> list[list[_Span]]:
    groups: list[list[_Span]] = []
    for one in spans:
        first, last = (groups[-1][0], groups[-1][-1]) if groups else (None, None)
        fits = (
            first and last and one.end - first.start <= joining.seconds and one.start - last.end <= joining.gap_seconds
        )
        if fits and one.row and last and last.row and _belong_together(one.row, last.row):
            groups[-1].append(one)
        else:
            groups.append([one])
    return groups


def _windows(spans: Sequence[_Span], whole: Utterance, length: float, joining: Joining) -> Iterator[Utterance]:
    groups, covered, previous = _groups(spans, joining), 0.0, list[Cue]()
    for group, following in zip(groups, [*(one[0].start for one in groups[1:]), length], strict=True):
        start, end = group[0].start, group[-1].end
        spare = max(joining.seconds - (end - start) - 0.002, 0)  # rounding must not make it too long
        tail = min(max(following - end, 0) / 2, _TAIL_SECONDS, spare / 2)
        start, end = start - min(max(start - covered, 0), _LEAD_SECONDS, spare - tail), end + tail
        yield from _gaps(whole, covered, start, previous, joining)
        covered = max(covered, end)
        if rows := [one.row for one in group if one.row]:
            cues = [(one.start - start, one.end - start, one.row.target) for one in group if one.row and one.row.target]
            yield (window := _window(_merged(rows), start, end, cues, previous))
            previous = window.extra[CUES] or previous
        else:
            previous = []
    yield from _gaps(whole, covered, length, previous, joining)


def _gaps(whole: Utterance, start: float, end: float, previous: list[Cue], joining: Joining) -> Iterator[Utterance]:
    for at in (start + number * joining.seconds for number in range(_MOST_OF_A_GAP)):
        is_drawn = zlib.crc32(f"{whole.path.name} {at:.2f}".encode(errors="replace")) / 2**32 < joining.gap_share
        if is_drawn and end - at >= _SHORTEST_GAP_SECONDS:
            yield _window(whole, at, min(at + joining.seconds - 0.002, end), [], previous)


def _window(model: Utterance, start: float, end: float, cues: list[Cue], previous: list[Cue]) -> Utterance:
    times: dict[str, Any] = {CUES: [[round(first, 3), round(last, 3), text] for first, last, text in cues]}
    return replace(
        model,
        key=f"{_name(model)}@{start:.2f}",
        target=scoring.join(text for *_, text in cues),
        offset=round(start, 3),
        duration=round(end - start, 3),
        extra={**model.extra, **times, **({PREVIOUS: previous} if previous else {})},
        has_own_key=False,
        is_joined=True,
    )


def _name(one: Utterance) -> str:
    return one.source if one.channel is None else f"{one.source}:{one.channel}"


def _merged(rows: Sequence[Utterance]) -> Utterance:
    """The first row, with the fields that all agree on."""
    extra = {name: one for name, one in rows[0].extra.items() if all(row.extra.get(name) == one for row in rows)}
    speaker = rows[0].speaker if all(row.speaker == rows[0].speaker for row in rows) else None
    marks = functools.reduce(operator.or_, (row.marks for row in rows))
    return replace(rows[0], extra=extra, speaker=speaker, has_own_key=False, marks=marks)

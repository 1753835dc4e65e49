"""Joins the cues of long recordings into segments to train on.

A cue is one timed line of a transcript, such as a subtitle. It arrives here as an `Utterance` with an offset. A segment
is an utterance made of neighbouring cues and the pauses between them, up to the model's maximum length. The user
documentation calls a segment a window.

A model learns that the audio outside a segment's cues is silence. So no segment may include a faulty cue's audio, or
speech that has no cue. Such audio is marked as blocked, and the segments are built around it.
"""

import bisect
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import gaps
from accel_asr.data.manifests.cues import (
    CUES,
    MIXED_SPLITS,
    OUT_OF_RANGE,
    OVERLAPPING,
    PREVIOUS_CUES,
    REVERSED,
    Cue,
    Joining,
)
from accel_asr.data.manifests.reading import RECORDING_WEIGHT, Part, ReadContext, Row, make_parts
from accel_asr.data.utterance import Fault, Utterance

# How much of the pause before its first cue, and after its last, a segment may include. Both are rules of thumb. With
# a lead, a segment's first cue does not always start at time 0.
_MAX_LEAD_SECONDS = 2.0
_MAX_TAIL_SECONDS = 0.3
# A segment's times are rounded to milliseconds. It stays this far below the maximum length, so that it still fits.
_ROUNDING_MARGIN_SECONDS = 0.002
# Segments with an empty transcript are cut from the gaps between the others, to teach a model what silence is. These
# limits are rules of thumb. The second keeps one long gap from giving many such segments.
_MIN_SILENT_SEGMENT_SECONDS = 1.0
_MAX_SILENT_SEGMENTS_PER_GAP = 2
# Extra fields that a model reads once for a whole utterance, such as SenseVoice's emotion and event tags. Cues that
# differ in one of them are not joined.
_FIELDS_THAT_MUST_MATCH = ("emo_target", "event_target", "with_or_wo_itn", "prompt")


@dataclass(frozen=True)
class _Interval:
    """A time range of a recording, in seconds: either a usable cue, or blocked audio."""

    start: float
    end: float
    row: Utterance | None  # The cue. None means blocked audio: a faulty cue, or speech that has no cue.


@dataclass(frozen=True)
class _Recording:
    """One channel of a long recording, and its length."""

    utterance: Utterance  # The first cue's row without its times, which therefore covers all the audio.
    seconds: float


def join_timed_rows(manifest_parts: Iterable[Part], context: ReadContext) -> Iterator[Part]:
    """Returns a manifest's parts with the timed rows of each recording joined into segments.

    A part is a chunk of rows that a worker process parses, and a timed row is one with an offset, which makes it a cue.
    A recording's rows may be anywhere in the manifest, so all rows are parsed here, in this process, to group them.
    """
    context.stamp_joining_options()
    groups = _group_by_recording(row for part in manifest_parts for row in part.rows())
    return make_parts(groups, partial(_join_group, context.options.joining), _weigh_group)


def _group_by_recording(rows: Iterable[Row]) -> Iterator[list[Utterance] | Row]:
    """Yields each row that is no cue as it comes, and then a list of cues for each channel of each recording."""
    cues_by_recording: dict[object, list[Utterance]] = {}
    for row in rows:
        # A row that lists its own cues is a segment already.
        if isinstance(row, Utterance) and row.offset is not None and CUES not in row.extra:
            cues_by_recording.setdefault((row.root, row.source, row.span, row.channel), []).append(row)
        else:
            yield row
    yield from cues_by_recording.values()


def _weigh_group(group: list[Utterance] | Row) -> int:
    """Returns how many rows the group counts as when parts are cut. A recording is far more work than one row."""
    return RECORDING_WEIGHT if isinstance(group, list) else 1


def _join_group(options: Joining, group: list[Utterance] | Row) -> Iterable[Row]:
    return join_cues(group, options) if isinstance(group, list) else [group]


def join_cues(rows: Sequence[Utterance], options: Joining) -> Iterator[Row]:
    """Yields the faults of one recording's cues, and then the segments that the other cues make.

    The rows may be in any order. One whose end is before its start has a negative duration. This opens the audio to
    measure it, and with `options.finds_speech` it also runs a voice activity detector on the gaps between the cues.
    """
    whole = replace(rows[0], offset=None, duration=None)
    try:
        recording = _Recording(whole, audio_io.measure(whole).seconds)
    except audio_io.AudioError:
        # Pass the cues on unjoined. Indexing then reports each one's audio, and tries it again in later runs.
        for row in rows:
            has_valid_duration = row.duration is not None and row.duration > 0
            yield row if has_valid_duration else replace(row, duration=None)
        return

    rows_by_start = sorted(rows, key=lambda row: row.offset or 0.0)
    # A whole recording is not cut at its cues, so an overlap does it no harm.
    intervals, faults = _check_cues(rows_by_start, recording.seconds, may_overlap=options.which == "whole")
    yield from faults
    if options.which == "whole":  # One utterance for the whole recording, to score it.
        yield _make_whole_utterance(rows, intervals)
    elif options.which is False:  # Joining is off, so each cue is an utterance.
        yield from _list_usable_cues(intervals)
    else:
        if options.finds_speech:
            intervals, faults = _block_uncovered_speech(intervals, recording)
            yield from faults
        yield from _make_segments(intervals, recording, options)


def _list_usable_cues(intervals: Iterable[_Interval]) -> list[Utterance]:
    return [interval.row for interval in intervals if interval.row is not None]


def _check_cues(
    rows: Sequence[Utterance], recording_seconds: float, may_overlap: bool
) -> tuple[list[_Interval], list[Fault]]:
    """Finds the cues that are reversed, lie past the recording's end, or overlap. `rows` are sorted by their start.

    Returns the intervals, one for each row, and the faults. The interval of a faulty row is blocked.
    """
    intervals: list[_Interval] = []
    faults: dict[int, Fault] = {}  # by the index of the row
    # The index of the cue that ends last so far, ignoring reversed ones and those past the recording's end. A new cue
    # is compared with this one and not with the previous one, since a long cue may overlap several that follow it.
    furthest: int | None = None
    for index, row in enumerate(rows):
        start = row.offset or 0.0
        end = recording_seconds if row.duration is None else start + row.duration
        message_start = f"has a cue from {start:.2f} to {end:.2f} s,"

        if row.duration is not None and end <= start:
            faults[index] = row.fault(f"{message_start} which does not end after it starts.", REVERSED)
            # Either the two times are swapped, and the speech lies between them, or the end is wrong, and the speech
            # follows the start. Block both places: from the stated end (but not inside the previous cue) until after
            # the stated start. The speech's length is unknown, so `_MAX_LEAD_SECONDS` is only a guess at it.
            previous_end = intervals[-1].end if intervals else 0.0
            blocked_start = min(max(end, previous_end), start, recording_seconds)
            intervals.append(_Interval(blocked_start, start + _MAX_LEAD_SECONDS, None))
            continue

        if start >= recording_seconds or end > recording_seconds + audio_io.TOLERANCE_SECONDS:
            faults[index] = row.fault(f"{message_start} but lasts {recording_seconds:.2f} s.", OUT_OF_RANGE)
        elif furthest is None:
            furthest = index
        else:
            earlier = intervals[furthest]
            if not may_overlap and _overlaps(earlier, start, end):
                faults[index] = row.fault(
                    f"{message_start} which overlaps that of line {rows[furthest].line}.", OVERLAPPING
                )
                earlier_fault = rows[furthest].fault(f"has a cue that overlaps that of line {row.line}.", OVERLAPPING)
                faults.setdefault(furthest, earlier_fault)
            else:
                start = max(start, earlier.end)  # Subtitle editors round their times, so cues overlap a little.
            if end > earlier.end:
                furthest = index
        intervals.append(_Interval(min(start, recording_seconds), min(end, recording_seconds), row))

    for index in faults:
        intervals[index] = replace(intervals[index], row=None)
    return intervals, [faults[index] for index in sorted(faults)]


def _overlaps(earlier: _Interval, start: float, end: float) -> bool:
    """Returns whether a cue overlaps an earlier one by more than rounding explains, or lies inside it."""
    return earlier.end - start > audio_io.TOLERANCE_SECONDS or end <= earlier.end


def _make_whole_utterance(rows: Sequence[Utterance], intervals: Sequence[_Interval]) -> Utterance:
    """Returns one utterance for the whole recording, whose transcript is that of all usable cues."""
    text = scoring.join(row.target for row in _list_usable_cues(intervals))
    utterance = replace(
        _merge_fields(rows), key=_format_recording_name(rows[0]), target=text, offset=None, duration=None
    )
    # If the cues belong to several splits (train, valid, test), record that, so that selecting.py can refuse the row.
    splits = sorted({" ".join(row.split_marks) or "train" for row in rows})
    if len(splits) > 1:
        return replace(utterance, extra=utterance.extra | {MIXED_SPLITS: splits})
    return utterance


def _block_uncovered_speech(intervals: list[_Interval], recording: _Recording) -> tuple[list[_Interval], list[Fault]]:
    """Searches the gaps between cues for speech, and blocks each gap that has some.

    A cue with no text counts as a gap, and is dropped if that gap has speech. Returns the new intervals, and a fault
    for each blocked gap.
    """
    # Audio that is blocked already needs no search, so it counts as covered.
    covered = [interval for interval in intervals if interval.row is None or interval.row.target]
    covered_times = [(interval.start, interval.end) for interval in covered]
    (speech_gaps,) = gaps.find_gaps_with_speech(
        [gaps.SubtitledRecording(recording.utterance, covered_times, recording.seconds)]
    )
    if not speech_gaps:
        return intervals, []

    # Each fault points at the line of the last cue that starts before the speech, or else at the first cue.
    rows = _list_usable_cues(intervals)
    starts = [row.offset or 0.0 for row in rows]
    faults = []
    for gap in speech_gaps:
        speech_start, _ = gap.possible_speech
        index = max(bisect.bisect(starts, speech_start) - 1, 0)
        faults.append(gap.fault(rows[index] if rows else recording.utterance))

    empty_cues = [interval for interval in intervals if interval.row is not None and not interval.row.target]
    silent_cues = [cue for cue in empty_cues if not any(gap.overlaps(cue.start, cue.end) for gap in speech_gaps)]
    blocked = [_Interval(*gap.blocked_range, row=None) for gap in speech_gaps]
    return sorted([*covered, *silent_cues, *blocked], key=lambda interval: interval.start), faults


def _make_segments(intervals: Sequence[_Interval], recording: _Recording, options: Joining) -> Iterator[Utterance]:
    """Yields a recording's segments in order of time, including the silent ones that are cut from gaps."""
    groups = _group_intervals(intervals, options)
    next_starts = [group[0].start for group in groups[1:]] + [recording.seconds]
    used_until = 0.0  # The end of the audio that is already in a segment, or blocked.
    previous_cues: list[Cue] = []  # The cues of the latest segment with text. A model may use them as its context.
    for group, next_start in zip(groups, next_starts, strict=True):
        start, end = _pad_with_pauses(group, used_until, next_start, options.seconds)
        yield from _sample_silent_segments(recording, used_until, start, previous_cues, options)
        used_until = max(used_until, end)

        rows = _list_usable_cues(group)
        if not rows:  # Blocked audio. The text before it is no context for the text after it.
            previous_cues = []
            continue
        cues = [
            (interval.start - start, interval.end - start, interval.row.target)
            for interval in group
            if interval.row is not None and interval.row.target
        ]
        segment = _make_segment(_merge_fields(rows), start, end, cues, previous_cues)
        yield segment
        if cues:
            previous_cues = segment.extra[CUES]
    yield from _sample_silent_segments(recording, used_until, recording.seconds, previous_cues, options)


def _group_intervals(intervals: Sequence[_Interval], options: Joining) -> list[list[_Interval]]:
    """Groups neighbouring cues greedily, one group for each segment. A blocked interval is a group by itself."""
    groups: list[list[_Interval]] = []
    for interval in intervals:
        if groups and _can_extend(groups[-1], interval, options):
            groups[-1].append(interval)
        else:
            groups.append([interval])
    return groups


def _can_extend(group: Sequence[_Interval], interval: _Interval, options: Joining) -> bool:
    """Returns whether the interval is a cue that fits in the group's segment, and has the same labels as its cues."""
    last = group[-1]
    if interval.row is None or last.row is None:
        return False
    if interval.end - group[0].start > options.seconds or interval.start - last.end > options.gap_seconds:
        return False
    if interval.row.language != last.row.language or interval.row.split_marks != last.row.split_marks:
        return False
    return all(interval.row.extra.get(name) == last.row.extra.get(name) for name in _FIELDS_THAT_MUST_MATCH)


def _pad_with_pauses(
    group: Sequence[_Interval], used_until: float, next_start: float, max_seconds: float
) -> tuple[float, float]:
    """Returns the start and the end of a group's segment, with as much of the pauses around it as fits.

    The lead is the part that is taken from the pause before the group, and the tail is from the pause after it.
    """
    start = group[0].start
    end = group[-1].end
    spare_seconds = max(max_seconds - (end - start) - _ROUNDING_MARGIN_SECONDS, 0)
    pause_before = max(start - used_until, 0)
    pause_after = max(next_start - end, 0)
    # The tail leaves half of the pause to the next segment, and half of the spare length to this segment's lead.
    tail = min(pause_after / 2, _MAX_TAIL_SECONDS, spare_seconds / 2)
    lead = min(pause_before, _MAX_LEAD_SECONDS, spare_seconds - tail)
    return start - lead, end + tail


def _sample_silent_segments(
    recording: _Recording, gap_start: float, gap_end: float, previous_cues: list[Cue], options: Joining
) -> Iterator[Utterance]:
    """Yields segments with an empty transcript from one gap, each with the probability `options.gap_share`."""
    for index in range(_MAX_SILENT_SEGMENTS_PER_GAP):
        start = gap_start + index * options.seconds
        # A hash takes the place of a random number from 0 to 1, so that every reading gives the same segments.
        draw = zlib.crc32(f"{recording.utterance.path.name} {start:.2f}".encode(errors="replace")) / 2**32
        if draw < options.gap_share and gap_end - start >= _MIN_SILENT_SEGMENT_SECONDS:
            end = min(start + options.seconds - _ROUNDING_MARGIN_SECONDS, gap_end)
            yield _make_segment(recording.utterance, start, end, [], previous_cues)


def _make_segment(
    template: Utterance, start: float, end: float, cues: list[Cue], previous_cues: list[Cue]
) -> Utterance:
    """Returns the segment with these times and cues. All its other fields are those of `template`."""
    extra = dict(template.extra)
    extra[CUES] = [[round(cue_start, 3), round(cue_end, 3), text] for cue_start, cue_end, text in cues]
    if previous_cues:
        extra[PREVIOUS_CUES] = previous_cues
    return replace(
        template,
        key=f"{_format_recording_name(template)}@{start:.2f}",
        target=scoring.join(text for _, _, text in cues),
        offset=round(start, 3),
        duration=round(end - start, 3),
        extra=extra,
        has_own_key=False,
        is_joined=True,
    )


def _format_recording_name(row: Utterance) -> str:
    return row.source if row.channel is None else f"{row.source}:{row.channel}"


def _merge_fields(rows: Sequence[Utterance]) -> Utterance:
    """Returns the first row, keeping its speaker and each extra field only if all the rows agree on it."""
    first = rows[0]
    extra = {name: value for name, value in first.extra.items() if all(row.extra.get(name) == value for row in rows)}
    speaker = first.speaker if all(row.speaker == first.speaker for row in rows) else None
    marks = 0  # The result has every `ReadFlag` bit that any of the rows has.
    for row in rows:
        marks |= row.marks
    return replace(first, extra=extra, speaker=speaker, has_own_key=False, marks=marks)

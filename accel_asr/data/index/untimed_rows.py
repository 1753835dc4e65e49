"""Rows that are parts of one recording, but whose times were not read. Each would get the whole of the recording."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from accel_asr import scoring
from accel_asr.data.index.manifest_index import Flag, Index
from accel_asr.data.manifests.columns import normalized_name
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.text import format_list

_FASTEST = 40  # characters a second. Fast speech has 25.
_SHORTEST_PART_SECONDS = 0.2
_USUAL_PART_SECONDS = 2.0  # a shorter clip with several texts is more likely listed twice than cut in parts
_NO_TIMES = ("sourcelen", "targetlen")  # FunASR's
_TASK_FIELDS = ("with_or_wo_itn", "prompt", "messages", "taskname", "target_lang", "pnc")


def untimed_rows(index: Index) -> Iterator[tuple[int, Fault]]:
    """Each row without times that shares its file with other texts, which the file is long enough to hold in turn."""
    for numbers in _suspect_groups(index):
        group = {number: index.row(number) for number in numbers.tolist()}
        has_unread = bool(_unread_fields(list(group.values())))
        by_task: dict[str, dict[int, Utterance]] = {}
        for number, row in group.items():
            # A clip may be listed once for each language or prompt, unless other fields look like its times.
            task = [] if has_unread else [row.language, *(row.extra.get(name) for name in _TASK_FIELDS)]
            by_task.setdefault(repr([row.channel, task]), {})[number] = row
        for rows in by_task.values():
            untimed = [number for number, row in rows.items() if row.offset is None]
            if untimed and (message := _problem(list(rows.values()), index.columns["seconds"].item(untimed[0]))):
                yield from ((number, rows[number].fault(message)) for number in untimed)


def _suspect_groups(index: Index) -> Iterator[NDArray[np.int64]]:
    """The rows of each file that a manifest names with several texts, and at least once without times."""
    columns = index.columns
    numbers = np.flatnonzero(columns["flags"] & (Flag.EMPTY | Flag.PART_OF_A_FILE) == 0)
    is_untimed = columns["flags"][numbers] & Flag.UNTIMED > 0
    if not is_untimed.any():
        return
    files = columns["recording"][numbers] + columns["origin"][numbers]
    order = np.argsort(files, kind="stable")
    numbers, files, is_untimed = numbers[order], files[order], is_untimed[order]
    starts = np.flatnonzero(np.concatenate([[True], files[1:] != files[:-1]]))
    sizes = np.diff(starts, append=len(numbers))
    texts = columns["text"][numbers]
    has_other_texts = np.minimum.reduceat(texts, starts) != np.maximum.reduceat(texts, starts)
    seconds = np.maximum.reduceat(np.where(is_untimed, columns["seconds"][numbers], 0), starts)
    suspects = np.flatnonzero(has_other_texts & (seconds >= _SHORTEST_PART_SECONDS * sizes))
    for group in suspects[np.argsort(numbers[starts[suspects]])]:
        yield numbers[starts[group] : starts[group] + sizes[group]]


def _problem(rows: list[Utterance], seconds: float) -> str | None:
    texts = {scoring.normalize(row.target, "basic") for row in rows}
    whole = scoring.normalize(max((row.target for row in rows if row.offset is None), key=len), "basic")
    if len(texts) == 1 or sum(map(len, texts)) > _FASTEST * seconds:
        return None
    if sum(row.offset is None for row in rows) == 1 and all(text in whole for text in texts):
        return None  # the recording with its whole transcript, beside its segments
    unread = _unread_fields(rows)
    if not unread and seconds < _USUAL_PART_SECONDS * len(rows):
        return None
    lines = format_list(dict.fromkeys(row.line for row in rows))
    cause = f"has other transcripts on the lines {lines}, but this row has no times, so it would get all of the audio."
    hint = 'Give "offset" and "duration" in seconds, or "offset": 0 where a row does mean the whole file.'
    return " ".join(
        [cause, f"These columns are not read: {format_list(unread, 10)}.", hint] if unread else [cause, hint]
    )


def _unread_fields(rows: list[Utterance]) -> list[str]:
    """Those that could hold times: they have digits, and differ between the rows."""
    names = dict.fromkeys(
        name
        for row in rows
        for name in row.extra
        if normalized_name(name) not in _NO_TIMES and name not in _TASK_FIELDS
    )
    values = {name: {str(row.extra.get(name)) for row in rows} for name in names}
    return [name for name, found in values.items() if len(found) > 1 and any(map(str.isdigit, "".join(found)))]

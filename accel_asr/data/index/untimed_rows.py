"""Finds rows that describe parts of one long recording, but whose start and end times were not read.

That happens when a manifest has its times in columns with unknown names. Each such row would be trained on the whole
recording with only a part of its text. The sign is a file that has several different transcripts, and is long enough
to hold them one after another.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from accel_asr import scoring
from accel_asr.data.index.manifest_index import Flag, Index
from accel_asr.data.manifests.columns import normalize_name
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.text import format_list

MAX_CHARACTERS_PER_SECOND = 40  # no speech is faster. Fast speech has 25.

_MIN_PART_SECONDS = 0.2
# A file with less audio than this for each transcript is more likely listed several times than divided into parts.
_USUAL_PART_SECONDS = 2.0
_MAX_LISTED_COLUMNS = 10

_FUNASR_LENGTH_FIELDS = ("sourcelen", "targetlen")  # normalized names of fields that hold numbers, but no times
# Fields that say what the model is to do with the audio. A file may rightly have another transcript for each task.
_TASK_FIELDS = ("with_or_wo_itn", "prompt", "messages", "taskname", "target_lang", "pnc")


def untimed_rows(index: Index) -> Iterator[tuple[int, Fault]]:
    """Yields the number of each row that seems to be a part of its file but has no times, with a fault that says so."""
    for numbers in _find_candidate_files(index):
        rows_of_file = {number: index.row(number) for number in numbers.tolist()}
        for rows in _group_by_task(rows_of_file):
            untimed = [number for number, row in rows.items() if row.offset is None]
            if not untimed:
                continue
            utterances = list(rows.values())
            file_seconds = index.columns["seconds"].item(untimed[0])
            if _look_like_parts(utterances, file_seconds):
                message = _format_message(utterances)
                for number in untimed:
                    yield number, rows[number].fault(message)


def _find_candidate_files(index: Index) -> Iterator[NDArray[np.int64]]:
    """Yields the row numbers of each file that has several transcripts and at least one row without times.

    It uses only the index's columns, so that no other row is read. The files come in the order of their first rows.
    """
    columns = index.columns
    numbers = np.flatnonzero((columns["flags"] & (Flag.EMPTY | Flag.PART_OF_A_FILE)) == 0)
    is_untimed = (columns["flags"][numbers] & Flag.UNTIMED) > 0
    if not is_untimed.any():
        return

    # Sort the rows by file. Adding the origin keeps apart the rows of different manifests that name the same file.
    files = columns["recording"][numbers] + columns["origin"][numbers]
    order = np.argsort(files, kind="stable")
    numbers = numbers[order]
    files = files[order]
    is_untimed = is_untimed[order]

    # The arrays from `starts` on have one entry for each file.
    texts = columns["text"][numbers]
    starts = np.flatnonzero(np.concatenate([[True], files[1:] != files[:-1]]))
    row_counts = np.diff(starts, append=len(numbers))
    has_several_texts = np.minimum.reduceat(texts, starts) != np.maximum.reduceat(texts, starts)
    # A row without times is as long as its file. This is 0 for a file that has no such row.
    file_seconds = np.maximum.reduceat(np.where(is_untimed, columns["seconds"][numbers], 0), starts)
    candidates = np.flatnonzero(has_several_texts & (file_seconds >= _MIN_PART_SECONDS * row_counts))
    first_rows = numbers[starts[candidates]]
    for file in candidates[np.argsort(first_rows)]:
        yield numbers[starts[file] : starts[file] + row_counts[file]]


def _group_by_task(rows: dict[int, Utterance]) -> list[dict[int, Utterance]]:
    """Divides the rows of one file into groups that should have the same transcript, if each row is the whole file.

    A file may be listed once for each channel, language or prompt. But if the rows have fields that look like times,
    only the channel keeps them apart.
    """
    may_have_times = bool(_find_possible_time_fields(list(rows.values())))
    groups: dict[str, dict[int, Utterance]] = {}
    for number, row in rows.items():
        task = [] if may_have_times else [row.language, *(row.extra.get(name) for name in _TASK_FIELDS)]
        group_key = repr([row.channel, task])  # a field's value may be a list, which cannot be a key
        groups.setdefault(group_key, {})[number] = row
    return list(groups.values())


def _look_like_parts(rows: list[Utterance], file_seconds: float) -> bool:
    """Returns whether rows of one file, of which at least one has no times, seem to be different parts of it."""
    texts = {scoring.normalize(row.target, "basic") for row in rows}
    if len(texts) == 1:
        return False
    if sum(map(len, texts)) > MAX_CHARACTERS_PER_SECOND * file_seconds:
        return False  # the file is too short to hold all of the texts
    untimed = [row for row in rows if row.offset is None]
    if len(untimed) == 1:
        whole_text = scoring.normalize(untimed[0].target, "basic")
        if all(text in whole_text for text in texts):
            return False  # one row is the whole recording with its whole transcript, and the others are its segments
    if _find_possible_time_fields(rows):
        return True
    return file_seconds >= _USUAL_PART_SECONDS * len(rows)


def _find_possible_time_fields(rows: list[Utterance]) -> list[str]:
    """Returns the names of the unread fields that could hold times: they have digits, and differ between the rows."""
    possible_fields = []
    for name in dict.fromkeys(name for row in rows for name in row.extra):
        if name in _TASK_FIELDS or normalize_name(name) in _FUNASR_LENGTH_FIELDS:
            continue
        values = {str(row.extra.get(name)) for row in rows}
        has_digits = any(character.isdigit() for character in "".join(values))
        if len(values) > 1 and has_digits:
            possible_fields.append(name)
    return possible_fields


def _format_message(rows: list[Utterance]) -> str:
    """Returns the message for each of these rows that has no times. It follows the name of the audio file."""
    lines = format_list(dict.fromkeys(row.line for row in rows))
    sentences = [
        f"has other transcripts on the lines {lines}, but this row has no times, so it would get all of the audio."
    ]
    time_fields = _find_possible_time_fields(rows)
    if time_fields:
        sentences.append(f"These columns are not read: {format_list(time_fields, _MAX_LISTED_COLUMNS)}.")
    sentences.append('Give "offset" and "duration" in seconds, or "offset": 0 where a row does mean the whole file.')
    return " ".join(sentences)

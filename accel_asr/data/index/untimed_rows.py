"""Finds rows that describe segments of one long recording, but whose start and end times were not read.

A row is one utterance of an index, which is a parsed manifest on disk. Its times are not read if the manifest has them
in fields with unknown names, such as "debut" and "fin". Such *unread fields* end up in `Utterance.extra`. Each of these
rows would be trained on the whole recording with the text of only one segment. The sign is a file that has several
different transcripts, and is long enough to hold them one after another.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from accel_asr import scoring
from accel_asr.data.index.manifest_index import Flag, Index
from accel_asr.data.manifests.columns import normalize_name
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.text import format_list

MAX_CHARACTERS_PER_SECOND = 40  # a generous bound on the pace of speech. Fast speech has about 25.

# Two rules of thumb for a file's length divided by its number of rows. Below the first, the rows are never taken for
# segments. Between the two, the file is more likely one clip that is listed several times, so its rows are taken for
# segments only if they also have fields that look like times. From the second on, no such fields are needed.
_MIN_SEGMENT_SECONDS = 0.2
_USUAL_SEGMENT_SECONDS = 2.0
_MAX_LISTED_COLUMNS = 10

# FunASR's "source_len" and "target_len", as `normalize_name` writes them. They hold numbers, but no times.
_FUNASR_LENGTH_FIELDS = ("sourcelen", "targetlen")
# Fields that say what the model is to do with the audio. A file may rightly have another transcript for each task.
_TASK_FIELDS = (
    "with_or_wo_itn",  # FunASR's SenseVoice: with or without inverse text normalization (numerals and punctuation)
    "prompt",  # FunASR's Nano
    "messages",  # FunASR's Nano: a chat that includes the prompt
    "taskname",  # NeMo's Canary: transcription or translation
    "target_lang",  # NeMo's Canary: the language of the text
    "pnc",  # NeMo's Canary: with or without punctuation and capitalization
)


def untimed_rows(index: Index) -> Iterator[tuple[int, Fault]]:
    """Yields each row that seems to be a segment of its file but has no times, with a fault that says so."""
    for rows_of_file in _find_candidate_files(index):
        utterances_of_file = {row: index.row(row) for row in rows_of_file.tolist()}
        for utterance_by_row in _group_by_task(utterances_of_file):
            untimed = [row for row, utterance in utterance_by_row.items() if utterance.offset is None]
            if not untimed:
                continue
            utterances = list(utterance_by_row.values())
            file_seconds = index.columns["seconds"].item(untimed[0])  # a row without times is as long as its file
            if _look_like_segments(utterances, file_seconds):
                message = _format_message(utterances)
                for row in untimed:
                    yield row, utterance_by_row[row].fault(message)


def _find_candidate_files(index: Index) -> Iterator[NDArray[np.int64]]:
    """Yields the positions of the rows of each file that has several transcripts and at least one row without times.

    It uses only the index's columns (arrays with one value for each row), so that no utterance is read from disk. The
    files come in the order of their first rows.
    """
    columns = index.columns
    # Two types of row are skipped. An empty transcript does not count as another text. The rows in a container, such
    # as a tar file, share its path although each has an audio file of its own.
    rows = np.flatnonzero((columns["flags"] & (Flag.EMPTY | Flag.IN_CONTAINER)) == 0)
    is_untimed = (columns["flags"][rows] & Flag.UNTIMED) > 0
    if not is_untimed.any():
        return

    # Sort the rows by file. "recording" is a hash of the audio file's path, and "origin" numbers the manifest files.
    # Adding them keeps apart the rows of different manifests that name the same audio file.
    file_ids = columns["recording"][rows] + columns["origin"][rows]
    order = np.argsort(file_ids, kind="stable")
    rows = rows[order]
    file_ids = file_ids[order]
    is_untimed = is_untimed[order]
    text_hashes = columns["text"][rows]

    # The next arrays have one entry for each file. For the file IDs [7, 7, 7, 9, 9], `starts` is [0, 3] and
    # `row_counts` is [3, 2]. `reduceat` then reduces over the rows of each file.
    starts = np.flatnonzero(np.concatenate([[True], file_ids[1:] != file_ids[:-1]]))
    row_counts = np.diff(starts, append=len(rows))
    has_several_texts = np.minimum.reduceat(text_hashes, starts) != np.maximum.reduceat(text_hashes, starts)
    # A row without times is as long as its file. A file that has no such row gets 0, and so is no candidate.
    file_seconds = np.maximum.reduceat(np.where(is_untimed, columns["seconds"][rows], 0), starts)
    candidates = np.flatnonzero(has_several_texts & (file_seconds >= _MIN_SEGMENT_SECONDS * row_counts))
    first_rows = rows[starts[candidates]]
    for file in candidates[np.argsort(first_rows)]:
        yield rows[starts[file] : starts[file] + row_counts[file]]


def _group_by_task(utterance_by_row: dict[int, Utterance]) -> list[dict[int, Utterance]]:
    """Divides the rows of one file into groups that should have the same transcript, if each row is the whole file.

    A whole file may rightly be listed once for each channel, language or task, each time with another transcript.

    If the rows have unread fields that look like times, they are probably segments, and segments of one recording may
    differ in language or task too. Grouping by those could put each segment in a group of its own, where it would pass
    unnoticed. So such rows are grouped by channel alone.
    """
    may_have_times = bool(_find_possible_time_fields(list(utterance_by_row.values())))
    groups: dict[str, dict[int, Utterance]] = {}
    for row, utterance in utterance_by_row.items():
        task = [] if may_have_times else [utterance.language, *(utterance.extra.get(name) for name in _TASK_FIELDS)]
        group_key = repr([utterance.channel, task])  # a field's value may be a list, which cannot be a key
        groups.setdefault(group_key, {})[row] = utterance
    return list(groups.values())


def _look_like_segments(utterances: list[Utterance], file_seconds: float) -> bool:
    """Returns whether utterances of one file, of which at least one has no times, seem to be segments of it."""
    # After the "basic" normalizer, texts that differ only in case or punctuation are the same.
    texts = {scoring.normalize(utterance.target, "basic") for utterance in utterances}
    if len(texts) == 1:
        return False
    if sum(map(len, texts)) > MAX_CHARACTERS_PER_SECOND * file_seconds:
        return False  # the file is too short to hold all of the texts
    untimed = [utterance for utterance in utterances if utterance.offset is None]
    if len(untimed) == 1:
        whole_text = scoring.normalize(untimed[0].target, "basic")
        if all(text in whole_text for text in texts):
            return False  # one row is the whole recording with its whole transcript, and the others are its segments
    if _find_possible_time_fields(utterances):
        return True
    return file_seconds >= _USUAL_SEGMENT_SECONDS * len(utterances)


def _find_possible_time_fields(utterances: list[Utterance]) -> list[str]:
    """Returns the names of the unread fields that could hold times: they have digits, and differ between the rows."""
    possible_fields = []
    for name in dict.fromkeys(name for utterance in utterances for name in utterance.extra):
        if name in _TASK_FIELDS or normalize_name(name) in _FUNASR_LENGTH_FIELDS:
            continue
        values = {str(utterance.extra.get(name)) for utterance in utterances}
        has_digits = any(character.isdigit() for character in "".join(values))
        if len(values) > 1 and has_digits:
            possible_fields.append(name)
    return possible_fields


def _format_message(utterances: list[Utterance]) -> str:
    """Returns the message for each of these rows that has no times. It follows the name of the audio file."""
    lines = format_list(dict.fromkeys(utterance.line for utterance in utterances))
    sentences = [
        f"has other transcripts on the lines {lines}, but this row has no times, so it would get all of the audio."
    ]
    time_fields = _find_possible_time_fields(utterances)
    if time_fields:
        sentences.append(f"These columns are not read: {format_list(time_fields, _MAX_LISTED_COLUMNS)}.")
    sentences.append('Give "offset" and "duration" in seconds, or "offset": 0 where a row does mean the whole file.')
    return " ".join(sentences)

"""Kaldi's data folders, and the like files of WeNet and FunASR."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.manifests.fields import row_of
from accel_asr.data.manifests.reading import Origin, Part, Reading, Row, in_parts
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, DataError, Fault

AUDIO_LIST = "wav.scp"

_MEMBER = re.compile(r"(.*)(wav\.scp|text|text\.txt|segments)", re.IGNORECASE)
_MORE_FIELDS = {
    "utt2spk": "speaker",
    "utt2lang": "language",
    "utt2dur": "duration",
    "text_language.txt": "text_language",
    "emo.txt": "emo_target",
    "event.txt": "event_target",
}


@dataclass(frozen=True)
class _Table:
    path: Path
    rows: dict[str, tuple[int, str]]  # each key's line and value

    @classmethod
    def read(cls, path: Path, reading: Reading) -> "_Table":
        rows: dict[str, tuple[int, str]] = {}
        for number, line in reading.lines(path):
            key, *value = line.split(maxsplit=1)
            if (first := rows.setdefault(key, (number, "".join(value).strip()))[0]) != number:
                reading.add_fault(Fault(path, number, f'the key "{key}" is also on line {first}. Keys must differ.'))
        return cls(path, rows)


def audio_list_of(path: Path) -> Path | None:
    """For one of a folder's files, its wav.scp. FunASR gives them all a prefix, as in train_wav.scp."""
    if not (member := _MEMBER.fullmatch(path.name)):
        return None
    audio_list = path if member[2].lower() == AUDIO_LIST else path.with_name(member[1] + AUDIO_LIST)
    return audio_list if audio_list.exists() else None


def read(path: Path, reading: Reading) -> Iterator[Part]:
    def beside(*names: str) -> _Table | None:
        paths = (path.with_name(path.name[: -len(AUDIO_LIST)] + name) for name in names)
        return next((_Table.read(one, reading) for one in paths if reading.has(one)), None)

    recordings, segments = _Table.read(path, reading), beside("segments")
    if (texts := beside("text", "text.txt")) is None:
        raise DataError(Fault(path, 0, f"there is no file {path.name[: -len(AUDIO_LIST)]}text beside it."))
    more = {field: table for name, field in _MORE_FIELDS.items() if (table := beside(name))}
    if segments:
        more.pop("duration", None)
    utterances = segments or recordings
    origin = reading.origin(utterances.path)
    return in_parts(_joined(utterances, recordings, texts, more, reading), partial(_rows, origin))


def _joined(
    utterances: _Table, recordings: _Table, texts: _Table, more: dict[str, _Table], reading: Reading
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each utterance's line and fields."""
    for key, (line, value) in utterances.rows.items():
        audio = {"source": value}
        if utterances is not recordings:
            if len(words := value.split()) not in (3, 4):
                reading.faults.append(
                    Fault(utterances.path, line, "a segment is a key, a recording, a start and an end.")
                )
                continue
            if words[0] not in recordings.rows:
                message = f'the recording "{words[0]}" is not in {recordings.path.name}.'
                reading.faults.append(Fault(utterances.path, line, message, NO_AUDIO))
                continue
            audio = dict(zip(("source", "start", "end", "channel"), words, strict=False))
            audio["source"] = recordings.rows[words[0]][1]
        if key in texts.rows:
            fields = {field: table.rows[key][1] for field, table in more.items() if key in table.rows}
            yield line, {"key": key, **audio, "target": texts.rows[key][1], **fields}
        else:
            reading.faults.append(Fault(utterances.path, line, f'"{key}" is not in {texts.path.name}.', NO_TEXT))
    for key, (line, _) in texts.rows.items():
        if key not in utterances.rows:
            reading.faults.append(Fault(texts.path, line, f'"{key}" is not in {utterances.path.name}.', NO_AUDIO))


def _rows(origin: Origin, entry: tuple[int, dict[str, Any]]) -> Iterable[Row]:
    return [row_of(entry[1], origin, entry[0])]

"""Reads Kaldi's data folders, and the similar files of WeNet and FunASR.

Each file of such a folder has a key and a value on every line. wav.scp gives the audio of each recording, and `text`
the transcript of each utterance. If there is a `segments` file, it cuts the recordings into utterances. Otherwise each
recording is one utterance. FunASR gives all the files a prefix, as in train_wav.scp and train_text.txt.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel_asr.data.manifests.fields import parse_row
from accel_asr.data.manifests.reading import NumberedLine, Origin, Part, ReadContext, Row, make_parts
from accel_asr.data.utterance import LABEL_HINT, NO_AUDIO, NO_TEXT, DataError, Fault

_WAV_SCP = "wav.scp"
# The files that may be given as the manifest. The groups are the prefix and the standard name.
_MAIN_FILE = re.compile(r"(.*)(wav\.scp|text|text\.txt|segments)", re.IGNORECASE)
# Optional files with a value for each utterance, and the field that each one fills.
_OPTIONAL_FILES = {
    "utt2spk": "speaker",
    "utt2lang": "language",
    "utt2dur": "duration",
    "text_language.txt": "text_language",
    "emo.txt": "emo_target",
    "event.txt": "event_target",
}
# The words after the key in a line of `segments`. The source is a recording's key, and the channel is optional.
_SEGMENT_FIELDS = ("source", "start", "end", "channel")

_NumberedValues = tuple[int, dict[str, str]]  # An utterance's line number, and its values by field.


@dataclass(frozen=True)
class _KeyedFile:
    """The content of one file of the folder."""

    path: Path
    entries: dict[str, NumberedLine]  # The line number and the value of each key.


@dataclass(frozen=True)
class _DataFolder:
    """The content of all files of the folder."""

    recordings: _KeyedFile
    segments: _KeyedFile | None
    texts: _KeyedFile
    optional_fields: dict[str, _KeyedFile]  # The `_OPTIONAL_FILES` that exist, by their field, such as "speaker".

    @property
    def utterances(self) -> _KeyedFile:
        """The file that has one line for each utterance."""
        return self.recordings if self.segments is None else self.segments


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of the data folder that the file belongs to, or None if it belongs to none."""
    wav_scp = find_wav_scp(path)
    if wav_scp is None:
        return None
    folder = _read_data_folder(wav_scp, context)
    origin = context.make_origin(folder.utterances.path)
    return make_parts(_merge_files(folder, context), partial(_parse_values, origin))


def find_wav_scp(path: Path) -> Path | None:
    """Returns the wav.scp that goes with a wav.scp, text or segments file. Returns None if there is none."""
    match = _MAIN_FILE.fullmatch(path.name)
    if match is None:
        return None
    prefix, standard_name = match.groups()
    wav_scp = path if standard_name.lower() == _WAV_SCP else path.with_name(prefix + _WAV_SCP)
    return wav_scp if wav_scp.exists() else None


def _read_data_folder(wav_scp: Path, context: ReadContext) -> _DataFolder:
    """Reads wav.scp and the files beside it that have the same prefix."""
    prefix = wav_scp.name[: -len(_WAV_SCP)]

    def read_first_existing(*names: str) -> _KeyedFile | None:
        path = context.find_existing(wav_scp.with_name(prefix + name) for name in names)
        return None if path is None else _read_keyed_file(path, context)

    recordings = _read_keyed_file(wav_scp, context)
    segments = read_first_existing("segments")
    texts = read_first_existing("text", "text.txt")
    if texts is None and context.options.needs_text:
        raise DataError(Fault(wav_scp, 0, f"there is no file {prefix}text beside it. {LABEL_HINT}"))
    texts = texts or _KeyedFile(wav_scp, {})
    optional_fields = {}
    for name, field in _OPTIONAL_FILES.items():
        file = read_first_existing(name)
        if file is not None:
            optional_fields[field] = file
    if segments is not None:
        optional_fields.pop("duration", None)  # A segment's start and end decide its duration.
    return _DataFolder(recordings, segments, texts, optional_fields)


def _read_keyed_file(path: Path, context: ReadContext) -> _KeyedFile:
    """Reads one file. A key that repeats becomes a fault."""
    entries: dict[str, NumberedLine] = {}
    for number, line in context.read_lines(path):
        key, *rest = line.split(maxsplit=1)
        if key in entries:
            first_number, _ = entries[key]
            context.add_fault(Fault(path, number, f'the key "{key}" is also on line {first_number}. Keys must differ.'))
        else:
            entries[key] = (number, rest[0].strip() if rest else "")
    return _KeyedFile(path, entries)


def _merge_files(folder: _DataFolder, context: ReadContext) -> Iterator[_NumberedValues]:
    """Yields each utterance's values from all the files, with its audio as "source" and its transcript as "target".

    A key that lacks its audio or its text is skipped, and a fault for it is added to `context.faults`.
    """
    utterances = folder.utterances
    recordings = folder.recordings
    texts = folder.texts
    for key, (line, value) in utterances.entries.items():
        values = {"key": key, "source": value}
        if folder.segments is not None:
            words = value.split()
            if len(words) not in (3, 4):
                message = "a segment is a key, a recording, a start and an end."
                context.faults.append(Fault(utterances.path, line, message))
                continue
            recording_key = words[0]
            if recording_key not in recordings.entries:
                message = f'the recording "{recording_key}" is not in {recordings.path.name}.'
                context.faults.append(Fault(utterances.path, line, message, NO_AUDIO))
                continue
            values.update(zip(_SEGMENT_FIELDS, words, strict=False))
            _, values["source"] = recordings.entries[recording_key]  # The recording's path replaces its key.
        if key not in texts.entries and context.options.needs_text:
            context.faults.append(Fault(utterances.path, line, f'"{key}" is not in {texts.path.name}.', NO_TEXT))
            continue
        _, values["target"] = texts.entries.get(key, (0, ""))
        for field, file in folder.optional_fields.items():
            if key in file.entries:
                _, values[field] = file.entries[key]
        yield line, values

    for key, (line, _) in texts.entries.items():
        if key not in utterances.entries:
            context.faults.append(Fault(texts.path, line, f'"{key}" is not in {utterances.path.name}.', NO_AUDIO))


def _parse_values(origin: Origin, numbered_values: _NumberedValues) -> Iterable[Row]:
    line, values = numbered_values
    return [parse_row(values, origin, line)]

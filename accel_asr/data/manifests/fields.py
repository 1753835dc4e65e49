"""Turns a row's named values into an `Utterance`, and checks each value. The readers of all formats end here.

A column is a name as the manifest spells it, such as "audio_filepath". A field is what it means, such as "source".
The field "source" is the audio, and "target" is the transcript. columns.py matches columns to fields. The helpers below
raise `ValueError` with a message for the user, which `parse_row` turns into a `Fault`.

This code runs for each of millions of rows, so the usual row passes through as few calls as possible.
"""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from accel_asr.data.audio.audio_io import TOLERANCE_SECONDS
from accel_asr.data.audio.lengths import measure_or_fault
from accel_asr.data.file_search import path_exists
from accel_asr.data.manifests.columns import SPAN_FIELD, ColumnMap, map_columns
from accel_asr.data.manifests.missing_columns import format_missing_columns
from accel_asr.data.manifests.reading import INVALID_CHARACTER, Origin, Row
from accel_asr.data.utterance import Fault, ReadFlag, Utterance
from accel_asr.utils.clock import clock_seconds
from accel_asr.utils.text import format_list

MAX_TRANSCRIPT_CHARACTERS = 500_000
URL = re.compile(r"\w\w+://")  # As in "s3://". One letter before the colon would be a Windows drive.

# These two are only sanity limits, far above any real value.
_MAX_NUMBER = 1e9  # for a time in seconds, or a channel
_MAX_BYTE_POSITION = 2**62
_MAX_DURATION_MISMATCH_SECONDS = 0.1  # between a row's duration and its end minus its start
_MAX_QUOTED_VALUE_CHARACTERS = 60
_MAX_QUOTED_COMMAND_CHARACTERS = 80
_MAX_LISTED_COLUMNS = 10

_CHANNEL_NAME = re.compile(r"left|right|ch(\d{1,3})")
_WORD = re.compile(r"[^\W\d].{2,}")  # three or more characters that start with a letter
# Matches the audio's path in a FunASR prompt, as in "<|startofspeech|>!a.wav<|endofspeech|>".
_CHAT_AUDIO = re.compile(r"<\|startofspeech\|>!?(.*?)<\|endofspeech\|>", re.DOTALL)
_MINUS_ONE = re.compile(r"\s*-1(\.0*)?\s*")
# Matches seconds such as 12, 12.5 or 03.25, but no date and no telephone number.
_PLAIN_SECONDS = re.compile(r"(0|[1-9]\d{0,5})(\.\d+)?|0\d\.\d+")
_SPEECHBRAIN_ROOT = re.compile(r"(\{data_(root|folder)\}|\$data_(root|folder))[/\\]+")  # as in {data_root}/a.wav
# The keys of an audio object, as in {"audio": {"path": "a.wav"}}, that only describe the file itself.
_AUDIO_FILE_KEYS = ("path", "bytes", "array", "sampling_rate", "sample_rate", "duration")

Values = Mapping[str, Any]  # A row's values, by column.
Span = tuple[int, int]  # The first byte and the size of some audio inside a larger file.


def parse_row(values: Values, origin: Origin, line: int, container: str = "", span: Span | None = None) -> Row:
    """Returns the row as an utterance, or a fault that says what is wrong with it.

    A row normally names its audio file. For a format that embeds the audio, such as a tar shard, give the name of the
    file that holds it as `container`, and the audio's byte range in that file as `span`.
    """
    try:
        # A conversation that `pack` or `check --clean` wrote still has "messages", but its "source" and "target" rule.
        if "messages" in values and "target" not in values:
            values = _flatten_chat(values)
        if SPAN_FIELD in values:
            return _make_packed_utterance(values, origin, line)
        return _make_utterance(values, origin, line, container, span)
    except ValueError as error:
        return Fault(origin.manifest, line, str(error))


def _make_packed_utterance(values: Values, origin: Origin, line: int) -> Utterance:
    """Reads a row that names a tar shard and a byte range in it, as `pack` and `check --clean` write them."""
    shard_name = _read_text(values, "source") or ""
    span = _parse_span(values[SPAN_FIELD])
    # `pack` puts the shards beside the manifest, so `data.audio_root` does not apply to them.
    if origin.root != origin.manifest.parent:
        origin = replace(origin, root=origin.manifest.parent)
    utterance = _make_utterance(values, origin, line, shard_name, span)
    # Given a span, `_make_utterance` ignores the "source" column and keeps it as an extra field. Here that column was
    # used, as the shard's name, so it is no extra field.
    utterance.extra.pop("source", None)
    return utterance


def _make_utterance(values: Values, origin: Origin, line: int, container: str, span: Span | None) -> Utterance:
    """Reads each field of the row from its column. A relative audio path or `container` starts at `origin.root`."""
    flat_values, column_map, marks = _find_columns(values, origin, has_embedded_audio=span is not None)
    columns = column_map.by_field
    target = _read_transcript(flat_values, column_map, origin.options.needs_text)
    offset, duration = _read_times(flat_values, columns)
    if span is None:
        source, is_command = _read_source(flat_values, columns["source"], origin)
    else:
        source = container
        is_command = False
    extra = {column: flat_values[column] for column in column_map.extra}
    channel = None
    if "channel" in columns:
        channel = _read_channel(flat_values, columns["channel"], origin, extra)
    stated_key = _read_id(flat_values, columns.get("key"))
    if stated_key:
        key = stated_key
    elif offset is None:
        key = source
    else:
        key = f"{source}@{offset:g}"
    return Utterance(
        key=key,
        source=source,
        target=target,
        root=origin.root,
        offset=offset,
        duration=duration,
        channel=channel,
        language=_read_text(flat_values, columns.get("language")),
        speaker=_read_id(flat_values, columns.get("speaker")),
        extra=extra,
        manifest=origin.manifest,
        line=line,
        span=span,
        is_command=is_command,
        # This flag makes a repeated key an error. Rows with embedded audio (a `span`) are exempt, since in Hugging Face
        # data sets an id often names the sentence, and so repeats.
        has_own_key=bool(stated_key) and span is None,
        marks=marks,
    )


def _find_columns(values: Values, origin: Origin, has_embedded_audio: bool) -> tuple[Values, ColumnMap, int]:
    """Finds the column of each field. Raises `ValueError` if there is none for the audio or for the transcript.

    Returns the row with any audio object flattened, the meaning of that row's columns, and its `ReadFlag` bits.

    `map_columns` sees only the columns' names, and for most rows one call is enough. In two cases the row's values
    change the answer, and it is called again.
    """
    chosen = origin.options.chosen_columns  # The job's `data.audio_column` and `data.text_column`.
    column_map = map_columns(tuple(values), chosen, has_embedded_audio, origin.is_json)
    marks = 0

    # Case 1: the audio is an object, as in {"audio": {"path": "a.wav", "start_time": 2}}. Flattening it can add
    # columns to the row, here "start_time", and those must be mapped too.
    if not has_embedded_audio and type(values.get(column_map.by_field.get("source", ""))) is dict:
        values, has_new_columns = _flatten_audio_object(values, column_map.by_field["source"])
        if has_new_columns:
            # `is_json` is left False on purpose. If it were True, a row with "source" and "target" would count as
            # accel-asr's own format. That format has no "start_time", so the new column would be ignored.
            column_map = map_columns(tuple(values), chosen)
            marks = ReadFlag.REVISED.value  # Version 0.1.0 read such a row differently.

    # Case 2: columns with rare names, such as "from" and "to", were taken for the start and the end, but their values
    # show that they should not cut the audio. Mapping without the rare names makes those columns extra fields.
    if column_map.has_rare_time_names and not _probe_for_segment(values, column_map, origin):
        # `has_embedded_audio` and `is_json` are not needed: a row that either would affect never gets here.
        column_map = map_columns(tuple(values), chosen, use_rare_time_names=False)

    columns = column_map.by_field
    lacks_text = "target" not in columns and origin.options.needs_text
    if lacks_text or (not has_embedded_audio and "source" not in columns):
        # Embedded audio needs no column, so the message must not ask for one.
        known_columns = {**columns, "source": ""} if has_embedded_audio else columns
        raise ValueError(format_missing_columns(values, known_columns, origin, "field"))
    return values, column_map, column_map.marks | marks


def _flatten_chat(values: Values) -> dict[str, Any]:
    """Adds "source" and "target" to a FunASR conversation: the user's turn has the audio, the assistant's the text."""
    try:
        turns = [(str(turn["role"]).lower(), turn["content"]) for turn in values["messages"]]
        prompts = [content for role, content in turns if role == "user"]
        answers = [content for role, content in turns if role == "assistant"]
        sources = [source for prompt in prompts for source in _CHAT_AUDIO.findall(prompt)]
    except (TypeError, KeyError):
        raise ValueError('"messages" should be a list of turns, each with a "role" and a "content".') from None
    if len(sources) != 1 or len(answers) != 1:
        raise ValueError(
            '"messages" should hold one <|startofspeech|>!PATH<|endofspeech|> and one turn of the assistant, '
            f"not {len(sources)} and {len(answers)}."
        )
    return {**values, "source": sources[0], "target": answers[0]}


def _flatten_audio_object(values: Values, audio_column: str) -> tuple[dict[str, Any], bool]:
    """Flattens a row whose audio is an object, as in {"audio": {"path": "a.wav", "start_time": 2}}.

    The path replaces the object, and the object's times and channel become columns of the row. Returns the new row,
    and whether it gained any column.
    """
    audio = values[audio_column]
    inner_columns = map_columns(tuple(audio)).by_field
    if audio.get(inner_columns.get("source")) is None and "array" in audio:
        raise ValueError(f'"{audio_column}" holds samples, which are read only from Parquet. Give the audio files.')

    # To lift a value is to move it from the object up to the row. Times are lifted only if the object has a start,
    # since a duration without one is just the file's length.
    fields_to_lift = ["channel", "offset", "end", "duration"] if "offset" in inner_columns else ["channel"]
    outer_columns = map_columns(tuple(values)).by_field
    lifted = {}
    for field in fields_to_lift:
        inner_column = inner_columns.get(field)
        if inner_column is None or audio[inner_column] is None:
            continue
        outer_column = outer_columns.get(field)
        if outer_column is not None and values[outer_column] not in (None, audio[inner_column]):
            raise ValueError(f'"{outer_column}" differs from "{inner_column}" inside "{audio_column}". Keep one.')
        lifted[inner_column] = audio[inner_column]

    path = audio["path"] if "path" in audio else audio.get(inner_columns.get("source"))
    remaining = {name: value for name, value in audio.items() if name not in lifted}
    lifted |= collect_unread_numbers(audio_column, remaining)
    return {**values, **lifted, audio_column: path}, bool(lifted)


def collect_unread_numbers(audio_column: str, audio: Values) -> dict[str, Any]:
    """Returns the numbers and clock times inside an audio object, under names such as "audio.t0".

    They could be times under an unknown name. The row keeps them as extra fields, so that a check can point them out.
    """
    return {
        f"{audio_column}.{name}": value
        for name, value in audio.items()
        if name not in _AUDIO_FILE_KEYS and (type(value) in (int, float) or clock_seconds(str(value)) is not None)
    }


def _probe_for_segment(values: Values, column_map: ColumnMap, origin: Origin) -> bool:
    """Returns whether columns with rare names, such as "from" and "to", should cut the row's audio.

    The answer is False in two cases:

    - The columns hold something other than times, such as dates or languages.
    - The file is as long as the segment. It is then a clip that is already cut, and the times only say where it came
      from. To tell, this opens the audio file. If that fails, the answer is True, and indexing reports the file later.
    """
    columns = column_map.by_field
    if column_map.has_ambiguous_start:
        for field in ("offset", "end"):
            value = values.get(columns.get(field, ""))
            if value and not _is_time(str(value).strip()):
                return False
    _, duration = _read_times(values, columns)
    if duration is None or "source" not in columns:
        return True
    source, is_command = _read_source(values, columns["source"], origin)
    # The empty string is the key, which is not needed. `limit=False` lets a recording of any length be measured.
    whole_file = measure_or_fault(Utterance("", source, root=origin.root, is_command=is_command), limit=False)
    return isinstance(whole_file, Fault) or abs(whole_file.seconds - duration) > TOLERANCE_SECONDS


def _is_time(text: str) -> bool:
    return _PLAIN_SECONDS.fullmatch(text) is not None or clock_seconds(text) is not None


def _parse_span(value: Any) -> Span:
    """Checks that a packed row's byte range is a list of two whole numbers, and returns them."""
    is_pair = type(value) is list and len(value) == 2
    if not is_pair or not all(type(number) is int and 0 <= number < _MAX_BYTE_POSITION for number in value):
        raise ValueError(f'"{SPAN_FIELD}" should be a first byte and a size, not {_format_value(value)}.')
    return value[0], value[1]


def _read_transcript(values: Values, column_map: ColumnMap, is_needed: bool) -> str:
    """Returns the transcript, with each run of whitespace made one space.

    Any other column that could be the transcript must be empty or hold the same words.
    """
    column = column_map.by_field.get("target")
    text = _read_text(values, column)
    if not is_needed:
        return text or ""
    if text is None:
        raise _make_no_value_error(values, str(column))
    if len(text) > MAX_TRANSCRIPT_CHARACTERS:
        raise ValueError(f"the transcript is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long.")
    words = text.split()
    for other_column in column_map.other_transcripts:
        other_text = values[other_column]
        if isinstance(other_text, str) and other_text.split() not in ([], words):
            raise ValueError(
                f'"{column}" and "{other_column}" could both be the transcript. Name one with data.text_column.'
            )
    return " ".join(words)


def _read_source(values: Values, column: str, origin: Origin) -> tuple[str, bool]:
    """Returns the audio's path or shell command, and whether it is a command. As in Kaldi, a command ends with `|`."""
    source = _read_text(values, column)
    if not source:
        raise _make_no_value_error(values, column)
    # SpeechBrain starts its paths with a placeholder. Without it, the path starts at the root like any relative one.
    if source[0] in "{$":
        placeholder = _SPEECHBRAIN_ROOT.match(source)
        if placeholder:
            source = source[placeholder.end() :] or source  # A placeholder alone is kept, to leave no empty path.
    if source.endswith("|"):
        if not origin.options.allow_pipes:
            raise ValueError(
                f'the audio is the shell command "{source[:_MAX_QUOTED_COMMAND_CHARACTERS]}". '
                "If you trust this file, set data.allow_pipes = true."
            )
        return source[:-1].strip(), True
    if URL.match(source):
        raise ValueError(f"{source} is a URL, and nothing is fetched. Download the audio and give its path.")
    if ".ark:" in source:  # as in "wav.ark:1234"
        raise ValueError(f"{source} is a place in a Kaldi archive, which is not read. Give the audio files.")
    # A backslash is Windows' separator and "~" is the home folder, unless a file really has such a name.
    if ("\\" in source or source[0] == "~") and not path_exists(origin.root / source):
        source = os.path.expanduser(source.replace("\\", "/"))  # noqa: PTH111 - pathlib's raises on "~unknown"
    return source, False


def _read_times(values: Values, columns: Mapping[str, str]) -> tuple[float | None, float | None]:
    """Returns the offset and the duration in seconds. If the row gives an end, the duration is computed from that."""
    offset = _read_number(values, columns.get("offset"))
    stated_duration = _read_number(values, columns.get("duration"))
    if "end" not in columns or values[columns["end"]] in (None, ""):
        return offset, stated_duration
    if offset is None:
        raise _make_no_value_error(values, columns["offset"])
    end_column = columns["end"]
    if _MINUS_ONE.fullmatch(str(values[end_column])):  # As in Kaldi, -1 means the end of the recording.
        return offset, None
    end = _read_number(values, end_column) or 0.0
    duration = round(end - offset, 9)  # Removes float noise: 0.3 - 0.1 is 0.19999999999999998.
    if duration < 0:
        raise ValueError(f'"{end_column}" is {values[end_column]}, which is before the start, {offset:g}.')
    if stated_duration is not None and abs(stated_duration - duration) > _MAX_DURATION_MISMATCH_SECONDS:
        raise ValueError(
            f'"{columns["duration"]}" is {stated_duration:g}, but the start and the end are {duration:g} s apart. '
            "Give them all in seconds, not in samples."
        )
    return offset, duration


def _read_channel(values: Values, column: str, origin: Origin, extra: dict[str, Any]) -> int | None:
    """Returns the index of the audio channel to read, if the column gives one.

    A spreadsheet often has a "channel" column that names a broadcaster, such as "BBC". Such a word is no error: this
    adds it to `extra`, in place. JSON manifests come from speech toolkits, where "channel" always means the audio
    channel. There a word is a mistake, and reading on would silently mix all channels. One or two letters, such as
    "A" or "L", are an error in any format, since they may well mean an audio channel.
    """
    text = str(values[column])
    named_channel = parse_channel_name(text)
    if named_channel is not None:
        return named_channel
    if not origin.is_json and _WORD.fullmatch(text):
        extra[column] = values[column]
        return None
    number = _read_number(values, column)
    if number is None:
        return None
    if not number.is_integer():
        raise ValueError(f'"channel" should be a whole number, counted from 0, not {number}.')
    return int(number)


def parse_channel_name(word: str) -> int | None:
    """Returns 0 for "left", 1 for "right", N for "chN", and None for any other word."""
    match = _CHANNEL_NAME.fullmatch(word.lower())
    if match is None:
        return None
    if match[1]:
        return int(match[1])
    return 1 if match[0] == "right" else 0


def _read_text(values: Values, column: str | None) -> str | None:
    """Returns a column's text or whole number as a stripped string. Returns None if there is no column or no value."""
    if column is None:
        return None
    value = values.get(column)
    if value is None:
        return None
    if type(value) not in (str, int):
        raise ValueError(f'"{column}" should be text in quotes, not {_format_value(value)}.')
    text = str(value)
    # JSON can spell NUL or half a surrogate pair with an escape such as \ud800, though neither is valid text.
    if "\0" in text or (not text.isascii() and INVALID_CHARACTER.search(text)):
        raise ValueError(f'"{column}" holds an escape that is no character: {_format_value(value)}.')
    return text.strip()


def _read_id(values: Values, column: str | None) -> str | None:
    """Returns a key or a speaker as text. Spreadsheets and data frames turn the id 17 into 17.0, which is undone."""
    if column is None:
        return None
    if type(values[column]) is float:
        return str(values[column]).removesuffix(".0")
    return _read_text(values, column)


def _read_number(values: Values, column: str | None) -> float | None:
    """Returns a column's number, or the seconds of a clock time. Returns None if there is no column or no value."""
    if column is None:
        return None
    value = values[column]
    if value is None or value == "":
        return None
    try:
        if type(value) is str:
            seconds = clock_seconds(value.strip())
            if seconds is not None:
                return seconds
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < _MAX_NUMBER:  # NaN fails this too.
        raise ValueError(f'"{column}" should be a number from 0 up, such as 2.5, not {_format_value(value)}.')
    return number


def _make_no_value_error(values: Values, column: str) -> ValueError:
    return ValueError(f'"{column}" has no value. The line has the fields {format_list(values, _MAX_LISTED_COLUMNS)}.')


def _format_value(value: Any) -> str:
    """Returns the start of a value as JSON, for a message."""
    return json.dumps(value, default=str)[:_MAX_QUOTED_VALUE_CHARACTERS]

"""From a row of named values to an utterance."""

import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from accel_asr.data.audio.audio_io import TOLERANCE_SECONDS
from accel_asr.data.audio.lengths import measured
from accel_asr.data.manifests.columns import SPAN, Layout, layout_of
from accel_asr.data.manifests.missing_columns import needed_keys
from accel_asr.data.manifests.reading import NOT_TEXT, Origin, Row
from accel_asr.data.utterance import Fault, ReadFlag, Utterance
from accel_asr.utils.clock import clock_seconds
from accel_asr.utils.text import format_list

MAX_TRANSCRIPT_CHARACTERS = 500_000

_TRACK = re.compile(r"left|right|ch(\d{1,3})")
_URL = re.compile(r"\w\w+://")
_SPEECH = re.compile(r"<\|startofspeech\|>!?(.*?)<\|endofspeech\|>", re.DOTALL)
_TO_THE_END = re.compile(r"\s*-1(\.0*)?\s*")
_NO_NUMBER = re.compile(r"[^\W\d].{2,}")
_PLAIN_SECONDS = re.compile(r"(0|[1-9]\d{0,5})(\.\d+)?|0\d\.\d+")  # no date, and no telephone number
_SAID_BY_THE_FILE = ("path", "bytes", "array", "sampling_rate", "sample_rate", "duration")
_ROOT_PLACEHOLDER = re.compile(r"(\{data_(root|folder)\}|\$data_(root|folder))[/\\]+")  # SpeechBrain's


def named_channel(word: str) -> int | None:
    """Of `left`, `right`, `ch0` and so on."""
    found = _TRACK.fullmatch(word.lower())
    return None if found is None else int(found[1] or found[0] == "right")


def row_of(values: Mapping[str, Any], origin: Origin, line: int, audio: tuple[str, int, int] | None = None) -> Row:
    """`audio` is a file, a first byte and a size, where the row does not name its own."""
    try:
        return _utterance(values, origin, line, audio)
    except ValueError as error:
        return Fault(origin.manifest, line, str(error))


def _utterance(values: Mapping[str, Any], origin: Origin, line: int, audio: tuple[str, int, int] | None) -> Utterance:
    if "messages" in values and "target" not in values:
        values = _from_chat(values)
    root, is_command = origin.root, False
    if SPAN in values:
        audio, root = (_text(values, "source") or "", *_span(values[SPAN])), origin.manifest.parent
    layout = layout_of(tuple(values), origin.options.columns, audio is not None, origin.is_json)
    marks = 0
    if audio is None and type(values.get(layout.names.get("source", ""))) is dict:
        values, marks = _unnested(values, layout.names["source"])
        layout = layout_of(tuple(values), origin.options.columns) if marks else layout
    if layout.has_time_pair and not _cuts_the_audio(values, layout, origin):
        layout = layout_of(tuple(values), origin.options.columns, with_time_pairs=False)
    names = layout.names
    if "target" not in names or (audio is None and "source" not in names):
        found = names if audio is None else {**names, "source": ""}
        raise ValueError(needed_keys(values, found, origin, "field"))
    target = _transcript(values, layout)
    offset, duration = _times(values, names)
    if audio is None:
        source, is_command = _source(values, names["source"], origin)
    else:
        source = audio[0]
    extra = {name: values[name] for name in layout.extra if name != "source" or SPAN not in values}
    channel: float | None
    if (track := named_channel(word := str(values.get(names.get("channel", ""), "")))) is not None:
        channel = float(track)
    elif not origin.is_json and _NO_NUMBER.fullmatch(word):
        channel, extra[names["channel"]] = None, values[names["channel"]]  # a broadcaster, not a track
    else:
        channel = _number(values, names.get("channel"))
    if channel is not None and not channel.is_integer():
        raise ValueError(f'"channel" should be a whole number, counted from 0, not {channel}.')
    key, language = _name(values, names.get("key")), _text(values, names.get("language"))
    return Utterance(
        key=key or (source if offset is None else f"{source}@{offset:g}"),
        source=source,
        target=target,
        root=root,
        offset=offset,
        duration=duration,
        channel=None if channel is None else int(channel),
        language=language,
        speaker=_name(values, names.get("speaker")),
        extra=extra,
        manifest=origin.manifest,
        line=line,
        span=audio and audio[1:],
        is_command=is_command,
        has_own_key=bool(key) and audio is None,  # on the Hub, an id often names the sentence
        marks=layout.marks | marks,
    )


def _cuts_the_audio(values: Mapping[str, Any], layout: Layout, origin: Origin) -> bool:
    """Times under rarer names may be something else, or say where a clip that is already cut came from."""
    names = layout.names
    written = [str(value).strip() for field in ("offset", "end") if (value := values.get(names.get(field, "")))]
    are_times = all(_PLAIN_SECONDS.fullmatch(text) or clock_seconds(text) is not None for text in written)
    if layout.start_may_be_no_time and not are_times:
        return False
    _, duration = _times(values, names)
    if duration is None or "source" not in names:
        return True
    source, is_command = _source(values, names["source"], origin)
    whole = measured(Utterance("", source, root=origin.root, is_command=is_command), limit=False)
    return isinstance(whole, Fault) or abs(whole.seconds - duration) > TOLERANCE_SECONDS


def unread_numbers(name: str, nested: Mapping[str, Any]) -> dict[str, Any]:
    """Of an audio field that is an object. They could be times, so the row keeps them as fields that are not read."""
    return {
        f"{name}.{inner}": value
        for inner, value in nested.items()
        if inner not in _SAID_BY_THE_FILE and (type(value) in (int, float) or clock_seconds(str(value)) is not None)
    }


def _unnested(values: Mapping[str, Any], name: str) -> tuple[dict[str, Any], int]:
    """For audio that is an object, as in {"path": "a.wav", "start_time": 2}: its path, times and channel move up.

    Returns the row, and its marks.
    """
    nested = values[name]
    inner = layout_of(tuple(nested)).names
    if nested.get(inner.get("source")) is None and "array" in nested:
        raise ValueError(f'"{name}" holds samples, which are read only from Parquet. Give the audio files.')
    fields = ["channel", "offset", "end", "duration"] if "offset" in inner else ["channel"]
    moved = {inner[field]: nested[inner[field]] for field in fields if field in inner}
    moved = {inner_name: value for inner_name, value in moved.items() if value is not None}
    outer = layout_of(tuple(values)).names
    for field in (field for field in fields if inner.get(field) in moved and field in outer):
        if values[outer[field]] not in (None, moved[inner[field]]):
            raise ValueError(f'"{outer[field]}" differs from "{inner[field]}" inside "{name}". Keep one.')
    path = nested["path"] if "path" in nested else nested.get(inner.get("source"))
    moved |= unread_numbers(
        name, {inner_name: value for inner_name, value in nested.items() if inner_name not in moved}
    )
    return {**values, **moved, name: path}, ReadFlag.REVISED.value if moved else 0


def _from_chat(values: Mapping[str, Any]) -> dict[str, Any]:
    """FunASR's conversations: the audio is in the user's turn, and the transcript is the assistant's."""
    try:
        turns = [(str(turn["role"]).lower(), turn["content"]) for turn in values["messages"]]
        asked, answers = ([text for role, text in turns if role == wanted] for wanted in ("user", "assistant"))
        sources = [source for text in asked for source in _SPEECH.findall(text)]
    except (TypeError, KeyError):
        raise ValueError('"messages" should be a list of turns, each with a "role" and a "content".') from None
    if len(sources) != 1 or len(answers) != 1:
        raise ValueError(
            '"messages" should hold one <|startofspeech|>!PATH<|endofspeech|> and one turn of the assistant, '
            f"not {len(sources)} and {len(answers)}."
        )
    return {**values, "source": sources[0], "target": answers[0]}


def _span(value: Any) -> tuple[int, int]:
    if type(value) is not list or len(value) != 2 or not all(type(one) is int and 0 <= one < 2**62 for one in value):
        raise ValueError(f'"{SPAN}" should be a first byte and a size, not {_shown(value)}.')
    return value[0], value[1]


def _has_no_value(values: Mapping[str, Any], name: str) -> ValueError:
    return ValueError(f'"{name}" has no value. The line has the fields {format_list(values, 10)}.')


def _transcript(values: Mapping[str, Any], layout: Layout) -> str:
    name = layout.names["target"]
    if (text := _text(values, name)) is None:
        raise _has_no_value(values, name)
    if len(text) > MAX_TRANSCRIPT_CHARACTERS:
        raise ValueError(f"the transcript is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long.")
    for rival in layout.rivals:
        if isinstance(values[rival], str) and values[rival].split() not in ([], text.split()):
            raise ValueError(f'"{name}" and "{rival}" could both be the transcript. Name one with data.text_column.')
    return " ".join(text.split())


def _source(values: Mapping[str, Any], name: str, origin: Origin) -> tuple[str, bool]:
    """The path or the command, and whether it is a command."""
    if not (source := _text(values, name)):
        raise _has_no_value(values, name)
    if source[0] in "{$" and (placeholder := _ROOT_PLACEHOLDER.match(source)):
        source = source[placeholder.end() :] or source
    if source.endswith("|"):
        if not origin.options.allow_pipes:
            raise ValueError(
                f'the audio is the shell command "{source[:80]}". If you trust this file, set data.allow_pipes = true.'
            )
        return source[:-1].strip(), True
    if _URL.match(source):
        raise ValueError(f"{source} is a URL, and nothing is fetched. Download the audio and give its path.")
    if ".ark:" in source:
        raise ValueError(f"{source} is a place in a Kaldi archive, which is not read. Give the audio files.")
    if ("\\" in source or source[0] == "~") and not os.path.exists(origin.root / source):  # noqa: PTH110
        source = os.path.expanduser(source.replace("\\", "/"))  # noqa: PTH111 - pathlib's raises on "~unknown"
    return source, False


def _times(values: Mapping[str, Any], names: Mapping[str, str]) -> tuple[float | None, float | None]:
    """The offset and the duration. As in Kaldi, an end of -1 is the recording's."""
    offset, duration = _number(values, names.get("offset")), _number(values, names.get("duration"))
    if "end" not in names or values[names["end"]] in (None, ""):
        return offset, duration
    if offset is None:
        raise _has_no_value(values, names["offset"])
    if _TO_THE_END.fullmatch(str(values[names["end"]])):
        return offset, None
    length = round((_number(values, names["end"]) or 0.0) - offset, 9)
    if length < 0:
        raise ValueError(f'"{names["end"]}" is {values[names["end"]]}, which is before the start, {offset:g}.')
    if duration is not None and abs(duration - length) > 0.1:
        cause = f'"{names["duration"]}" is {duration:g}, but the start and the end are {length:g} s apart.'
        raise ValueError(f"{cause} Give them all in seconds, not in samples.")
    return offset, length


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]


def _text(values: Mapping[str, Any], name: str | None) -> str | None:
    if name is None or (value := values.get(name)) is None:
        return None
    if type(value) not in (str, int):
        raise ValueError(f'"{name}" should be text in quotes, not {_shown(value)}.')
    if "\0" in (text := str(value)) or (not text.isascii() and NOT_TEXT.search(text)):
        raise ValueError(f'"{name}" holds an escape that is no character: {_shown(value)}.')
    return text.strip()


def _name(values: Mapping[str, Any], name: str | None) -> str | None:
    """Spreadsheets and data frames turn the key 17 into 17.0."""
    if name is not None and type(value := values[name]) is float:
        return str(value).removesuffix(".0")
    return _text(values, name)


def _number(values: Mapping[str, Any], name: str | None) -> float | None:
    if name is None or (value := values[name]) is None or value == "":
        return None
    try:
        if type(value) is str and (seconds := clock_seconds(value.strip())) is not None:
            return seconds
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < 1e9:
        raise ValueError(f'"{name}" should be a number from 0 up, such as 2.5, not {_shown(value)}.')
    return number

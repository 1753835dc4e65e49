"""From a row of named values to an utterance, whatever its toolkit calls the fields."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from accel_asr.data.formats.reading import NOT_TEXT, Origin, Row
from accel_asr.data.manifest import Fault, Utterance
from accel_asr.errors import listed

MAX_TRANSCRIPT_CHARACTERS = 500_000
SPAN = "tar_span"

# Each field's names, without spaces, dashes and underscores. The first that a row has is read.
_NATIVE = {
    "source": "source",
    "target": "target",
    "key": "key",
    "duration": "duration",
    "offset": "offset",
    "channel": "channel",
    "language": "language textlanguage",
    "speaker": "speaker",
}
_FOREIGN = {
    **_NATIVE,
    "source": "audiofilepath wav filename audio audiopath audiofile wavpath wavfilename wavfile path filepath file "
    "audiofilename clip recording source",
    "target": "target text txt sentence transcription transcript",
    "key": "key id uttid utteranceid utt",
    "offset": "offset start starttime begin begintime start(s) begin(s)",
    "end": "end endtime stop stoptime end(s) stop(s)",
    "language": "language lang locale textlanguage",
    "speaker": "speaker speakerid spk spkid clientid",
}
_OTHER_TEXTS = re.compile(r"(raw|normali[sz]ed|original|clean|english)?(text|transcript(ion)?s?)|caption|words|wrd")
_OTHER_ENDS = re.compile(r"^(end|stop|dur|length)")
_IN_SECONDS = re.compile(r"(start|begin|end|stop)(?:[\s_-]?time)?(?:[\s_(\[-]+s|[\s_(\[-]*(?:secs?|seconds))[)\]]?")
_OTHER_STARTS = re.compile(r"(start|begin|offset)(time)?([(\[].*|ms|msecs?|milli\w+|samples?|frames?)")
_TRACK = re.compile(r"left|right|ch(\d{1,3})")
_URL = re.compile(r"\w\w+://")
_SPEECH = re.compile(r"<\|startofspeech\|>!?(.*?)<\|endofspeech\|>", re.DOTALL)
_TO_THE_END = re.compile(r"\s*-1(\.0*)?\s*")
_NO_NUMBER = re.compile(r"[^\W\d].{2,}")
_CLOCK = re.compile(r"(?:(\d+):)?(\d\d?):(\d\d(?:[.,]\d+)?)")


def squashed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def named_channel(word: str) -> int | None:
    """Of `left`, `right`, `ch0` and so on."""
    found = _TRACK.fullmatch(word.lower())
    return None if found is None else int(found[1] or found[0] == "right")


@dataclass(frozen=True)
class Layout:
    names: dict[str, str]  # of the fields that the row has
    rivals: tuple[str, ...]  # other names that could be the transcript's
    extra: tuple[str, ...]


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...], text_column: str | None, embedded: bool = False, is_json: bool = False) -> Layout:
    """`embedded` audio is already cut out, so a path or times beside it only say where it came from."""
    spelled: dict[str, list[str]] = {}
    for name in names:
        spelled.setdefault(squashed(name), []).append(name)
    for name in names:
        if timed := _IN_SECONDS.fullmatch(name.lower()):
            spelled.setdefault(f"{timed[1]}(s)", [name])
    is_native = is_json and {"source", "target"} <= spelled.keys()
    known = dict(_NATIVE if is_native else _FOREIGN)
    if embedded:
        known = {field: choices for field, choices in known.items() if field not in ("source", "offset", "end")}
    if text_column is not None and (squashed(text_column) in spelled or "target" not in spelled):
        known["target"] = squashed(text_column)
    elif spelled.keys().isdisjoint(known["target"].split()):
        known["target"] = " ".join(filter(_OTHER_TEXTS.fullmatch, spelled))
    found, rivals = {}, tuple[str, ...]()
    for field, choices in known.items():
        if present := [choice for choice in choices.split() if choice in spelled]:
            if len(spelled[present[0]]) > 1:
                raise ValueError(f'"{present[0]}" is given twice.')
            found[field] = spelled[present[0]][0]
            if field == "target" and not (embedded and present[0] == "target"):
                rivals = tuple(spelled[choice][0] for choice in present[1:])
    if "source" in found and not is_native:
        _require_whole_times(found, spelled)
    # SenseVoice's models read their language tag as it is written.
    read = {name for name in found.values() if squashed(name) != "textlanguage"} | {SPAN}
    return Layout(found, rivals, tuple(name for name in names if name not in read))


def _require_whole_times(found: Mapping[str, str], spelled: Mapping[str, list[str]]) -> None:
    """With only one of its two times understood, a segment would be other audio than was meant."""
    if "offset" not in found:
        for name in filter(_OTHER_STARTS.fullmatch, spelled):
            way_out = 'Give a "start" in seconds or, if the audio is already cut, rename this.'
            raise ValueError(f'"{spelled[name][0]}" may start a segment. {way_out}')
    if "end" in found and "offset" not in found:
        raise ValueError(f'"{found["end"]}" has no start to go with it. Name that "start".')
    if "offset" in found and not {"end", "duration"} & found.keys():
        for name in filter(_OTHER_ENDS.search, spelled):
            raise ValueError(f'"{spelled[name][0]}" may end the segment. Name it "end" or "duration", in seconds.')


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
    layout = layout_of(tuple(values), origin.options.text_column, audio is not None, origin.is_json)
    names = layout.names
    target = _transcript(values, layout, origin.options.text_column)
    offset, duration = _times(values, names)
    if audio is None:
        source, is_command = _source(values, names.get("source"), origin)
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
    )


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


def _has_no_value(values: Mapping[str, Any], name: str, way_out: str = "") -> ValueError:
    return ValueError(f'"{name}" has no value. The line has the fields {listed(values, 10) or "(none)"}.{way_out}')


def _transcript(values: Mapping[str, Any], layout: Layout, text_column: str | None) -> str:
    name = layout.names.get("target")
    if (text := _text(values, name)) is None:
        hint = "" if name or text_column else " If one of them is the transcript, name it with data.text_column."
        raise _has_no_value(values, name or text_column or "target", hint)
    if len(text) > MAX_TRANSCRIPT_CHARACTERS:
        raise ValueError(f"the transcript is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long.")
    for rival in layout.rivals:
        if isinstance(values[rival], str) and values[rival].split() not in ([], text.split()):
            raise ValueError(f'"{name}" and "{rival}" could both be the transcript. Name one with data.text_column.')
    return " ".join(text.split())


def _source(values: Mapping[str, Any], name: str | None, origin: Origin) -> tuple[str, bool]:
    """The path or the command, and whether it is a command."""
    nested = values.get(name or "")
    if not (source := _text(nested, "path") if isinstance(nested, dict) else _text(values, name)):
        raise _has_no_value(values, name or "source")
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
        raise ValueError(f'"{names["duration"]}" is {duration:g}, but the start and the end are {length:g} s apart.')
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
        if type(value) is str and (clock := _CLOCK.fullmatch(value.strip())):
            return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < 1e9:
        raise ValueError(f'"{name}" should be a number from 0 up, such as 2.5, not {_shown(value)}.')
    return number

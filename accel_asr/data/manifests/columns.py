"""Which of a row's names stands for which field, whatever its toolkit calls them."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from accel_asr.data.utterance import ReadFlag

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
# Rarer names of a start, each with the names of its end. Beside "onset", the word "offset" means the end.
_TIME_PAIRS = {
    "onset": "offset",
    "onset(s)": "offset(s)",
    "onsettime": "offsettime",
    "tmin": "tmax",
    "xmin": "xmax",
    "tstart": "tend tstop",
    "timestart": "timeend timestop",
    "startts": "endts stopts",
    "tsstart": "tsend",
    "starttimestamp": "endtimestamp",
    "begints": "endts",
    "startoffset": "endoffset",
    "segmentstart": "segmentend",
    "segstart": "segend",
    "audiostartsec": "audioendsec",
    "begintimess.msec": "endtimess.msec",  # ELAN's
    "from(s)": "to(s)",
    "from": "to until",
}
# These may hold a date, a sender or a language.
_MAY_BE_NO_TIME = ("startts", "begints", "tsstart", "starttimestamp", "from")
_OTHER_TEXTS = re.compile(r"(raw|normali[sz]ed|original|clean|english)?(text|transcript(ion)?s?)|caption|words|wrd")
_OTHER_ENDS = re.compile(r"^(end|stop|dur|length)")
_IN_SECONDS = re.compile(
    r"(start|begin|end|stop|onset|offset|from|to)(?:[\s_-]?time)?(?:[\s_(\[-]+s|[\s_(\[-]*(?:secs?|seconds))[)\]]?"
)
_OTHER_STARTS = re.compile(r"(start|begin|offset)(time)?([(\[].*|ms|msecs?|milli\w+|samples?|frames?)")


class Chosen(NamedTuple):
    """The columns that the job names, as `data.audio_column` and `data.text_column`."""

    audio: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Layout:
    names: dict[str, str]  # of the fields that the row has
    rivals: tuple[str, ...]  # other names that could be the transcript's
    extra: tuple[str, ...]
    marks: int = 0
    has_time_pair: bool = False  # its times have some of the rarer names
    start_may_be_no_time: bool = False


def normalized_name(name: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"[\s_-]", "", name).lower())


@lru_cache(maxsize=256)
def layout_of(
    names: tuple[str, ...],
    chosen: Chosen = Chosen(),  # noqa: B008 - a tuple
    embedded: bool = False,
    is_json: bool = False,
    with_time_pairs: bool = True,
) -> Layout:
    """`embedded` audio is already cut out, so a path or times beside it only say where it came from.

    Raises `ValueError` where the names are ambiguous.
    """
    spelled = _spellings(names)
    is_native = is_json and {"source", "target"} <= spelled.keys()
    known = {field: choices.split() for field, choices in (_NATIVE if is_native else _FOREIGN).items()}
    if spelled.keys().isdisjoint(known["target"]):
        known["target"] = list(filter(_OTHER_TEXTS.fullmatch, spelled))
    marks = 0
    for field, column, mark in (
        ("source", chosen.audio, ReadFlag.AUDIO_COLUMN),
        ("target", chosen.text, ReadFlag.TEXT_COLUMN),
    ):
        if column is not None and normalized_name(column) in spelled:
            known[field] = [normalized_name(column)]
            marks |= mark.value
        elif column is not None:
            known[field] = [field]  # a job's other manifests may be in our own format
    start = None
    if embedded:
        known = {field: choices for field, choices in known.items() if field not in ("source", "offset", "end")}
    elif with_time_pairs and not is_native and (start := _paired_start(spelled)):
        known["offset"] = [start]
        known["end"] = _TIME_PAIRS[start].split() + known["end"]
        marks |= ReadFlag.REVISED.value

    found, rivals = {}, tuple[str, ...]()
    for field, choices in known.items():
        if present := [choice for choice in choices if choice in spelled]:
            if len(spelled[present[0]]) > 1:
                raise ValueError(f'"{present[0]}" is given twice.')
            found[field] = spelled[present[0]][0]
            if field == "target" and not (embedded and present[0] == "target"):
                rivals = tuple(spelled[choice][0] for choice in present[1:])
    if "source" in found and not is_native:
        _require_whole_times(found, spelled)
    # SenseVoice's models read their language tag as it is written.
    read = {name for name in found.values() if normalized_name(name) != "textlanguage"} | {SPAN}
    extra = tuple(name for name in names if name not in read)
    return Layout(found, rivals, extra, marks, start is not None, start in _MAY_BE_NO_TIME)


def _spellings(names: tuple[str, ...]) -> dict[str, list[str]]:
    """The names, by their squashed form. One that says that it is in seconds is also there as "start(s)"."""
    spelled: dict[str, list[str]] = {}
    for name in names:
        spelled.setdefault(normalized_name(name), []).append(name)
    for name in names:
        if timed := _IN_SECONDS.fullmatch(name.lower()):
            spelled.setdefault(f"{timed[1]}(s)", [name])
    return spelled


def _paired_start(spelled: Mapping[str, list[str]]) -> str | None:
    """One of the rarer names of a start, if the row has no usual one, and has an end or a duration to go with it."""
    usual_starts = spelled.keys() & _FOREIGN["offset"].split()
    for start, ends in _TIME_PAIRS.items():
        has_end = not spelled.keys().isdisjoint([*ends.split(), *_FOREIGN["end"].split(), "duration"])
        if start in spelled and has_end and usual_starts <= set(ends.split()):
            return start
    return None


def _require_whole_times(found: Mapping[str, str], spelled: Mapping[str, list[str]]) -> None:
    """With only one of its two times understood, a segment would be other audio than was meant."""
    if "offset" not in found:
        for name in filter(_OTHER_STARTS.fullmatch, spelled):
            hint = 'Give a "start" in seconds or, if the audio is already cut, rename this.'
            raise ValueError(f'"{spelled[name][0]}" may start a segment. {hint}')
    if "end" in found and "offset" not in found:
        raise ValueError(f'"{found["end"]}" has no start to go with it. Name that "start".')
    if "offset" in found and not {"end", "duration"} & found.keys():
        paired_ends = " ".join(_TIME_PAIRS.values()).split()
        for name in spelled:
            if _OTHER_ENDS.search(name) or (name in paired_ends and spelled[name][0] != found["offset"]):
                raise ValueError(f'"{spelled[name][0]}" may end the segment. Name it "end" or "duration", in seconds.')

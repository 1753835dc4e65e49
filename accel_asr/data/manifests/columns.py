"""Works out which of a row's columns holds the audio, the transcript, the times and so on.

Each toolkit has its own names: the audio is "audio_filepath" to NeMo and "wav" to WeNet. Here a column is a name as the
manifest spells it (a table's column, or a key of a JSON row). A field is what the column means: "source" (the audio),
"target" (the transcript), "key", "duration", "offset", "end", "channel", "language" or "speaker". Names are compared in
a normalized form, in lower case and without spaces, dashes and underscores.
"""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from accel_asr.data.utterance import ReadFlag

# The column in which a manifest that `pack` wrote gives the audio's first byte and size inside a tar shard.
SPAN_FIELD = "tar_span"

# The next two tables give, for each field, the normalized names that mean it, separated by spaces. If a row has
# several names of one field, the leftmost in the table is read.
# This table is for accel-asr's own format: a JSON row that has both "source" and "target".
_NATIVE_NAMES = {
    "source": "source",
    "target": "target",
    "key": "key",
    "duration": "duration",
    "offset": "offset",
    "channel": "channel",
    "language": "language textlanguage",
    "speaker": "speaker",
}
# This table is for all other rows. A name that ends in "(s)" is no plural: it stands for any spelling of "in seconds",
# so "start(s)" covers "Start [sec]" too. `_group_spellings` makes those names.
_FOREIGN_NAMES = {
    **_NATIVE_NAMES,
    "source": "audiofilepath wav filename audio audiopath audiofile wavpath wavfilename wavfile path filepath file "
    "audiofilename clip recording source",
    "target": "target text txt sentence transcription transcript",
    "key": "key id uttid utteranceid utt",
    "offset": "offset start starttime begin begintime start(s) begin(s)",
    "end": "end endtime stop stoptime end(s) stop(s)",
    "language": "language lang locale textlanguage",
    "speaker": "speaker speakerid spk spkid clientid",
}
# Rarer names for a segment's start, each with the names for its end. Beside "onset", the word "offset" means the end.
_RARE_TIME_NAMES = {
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
# These rare names may hold a date, a sender or a language instead of a time.
_AMBIGUOUS_START_NAMES = ("startts", "begints", "tsstart", "starttimestamp", "from")
# Matches names such as "normalizedtext" and "words". One is the transcript only if the row has none of the usual names.
_FALLBACK_TEXT_NAME = re.compile(
    r"(raw|normali[sz]ed|original|clean|english)?(text|transcript(ion)?s?)|caption|words|wrd"
)
# A time whose name says that it is in seconds, such as "start_s" or "End Time (sec)". It is matched before normalizing.
_TIME_IN_SECONDS = re.compile(
    r"(start|begin|end|stop|onset|offset|from|to)(?:[\s_-]?time)?(?:[\s_(\[-]+s|[\s_(\[-]*(?:secs?|seconds))[)\]]?"
)
# Names that look like a start or an end but are not read, such as "start_ms". Ignoring one would read the wrong audio.
_UNREAD_START_NAME = re.compile(r"(start|begin|offset)(time)?([(\[].*|ms|msecs?|milli\w+|samples?|frames?)")
_UNREAD_END_NAME = re.compile(r"^(end|stop|dur|length)")  # as in "end_ms" or "duration_frames"

# For each normalized name, the columns that have it, as the manifest spells them: {"audiopath": ["Audio Path"]}.
# A name with more than one column is ambiguous.
_Spellings = Mapping[str, list[str]]
# For each field, the normalized names to look for, best first.
_Candidates = dict[str, list[str]]


class ChosenColumns(NamedTuple):
    """The columns that the job names with `data.audio_column` and `data.text_column`."""

    audio: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class ColumnMap:
    """What each of a row's columns means."""

    by_field: dict[str, str]  # The column of each field that the row has.
    other_transcripts: tuple[str, ...]  # Columns that could also be the transcript. They must not contradict it.
    extra: tuple[str, ...]  # The columns that go into `Utterance.extra`.
    marks: int  # The `ReadFlag` bits of a row that is read this way.
    has_rare_time_names: bool  # Whether the start has one of the `_RARE_TIME_NAMES`.
    has_ambiguous_start: bool  # Whether that name is also used for things other than times.


_NO_CHOSEN_COLUMNS = ChosenColumns()


def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, without spaces, dashes and underscores."""
    return unicodedata.normalize("NFC", re.sub(r"[\s_-]", "", name).lower())


@lru_cache(maxsize=256)  # Every row asks, and most rows of a manifest have the same columns.
def map_columns(
    columns: tuple[str, ...],
    chosen: ChosenColumns = _NO_CHOSEN_COLUMNS,
    has_embedded_audio: bool = False,
    is_json: bool = False,
    use_rare_time_names: bool = True,
) -> ColumnMap:
    """Returns what each column means. Raises `ValueError` if the names are ambiguous.

    `has_embedded_audio` is for a row whose audio is stored with it, as in a tar shard. That audio is already cut out,
    so a path or times beside it only say where it came from, and are not read.

    `is_json` lets a row with "source" and "target" count as accel-asr's own format, in which only the `_NATIVE_NAMES`
    are read. With `use_rare_time_names` off, columns such as "from" and "to" are extra fields instead of times.
    """
    spellings = _group_spellings(columns)
    is_native = is_json and {"source", "target"} <= spellings.keys()
    candidates = _list_candidates(spellings, is_native)
    marks = _apply_chosen_columns(candidates, spellings, chosen)

    rare_start = None
    if has_embedded_audio:
        for field in ("source", "offset", "end"):
            candidates.pop(field, None)
    elif use_rare_time_names and not is_native:
        rare_start = _find_rare_start(spellings)
    if rare_start is not None:
        candidates["offset"] = [rare_start]
        candidates["end"] = _RARE_TIME_NAMES[rare_start].split() + candidates["end"]
        marks |= ReadFlag.REVISED.value  # Version 0.1.0 read such a row differently.

    by_field = _pick_columns(candidates, spellings)
    # Only a row that names an audio file can be cut wrongly. In the native format, unknown names are just extra fields.
    if "source" in by_field and not is_native:
        _check_time_columns(by_field, spellings)
    # "text_language" gives the field "language", but also stays an extra field: SenseVoice's models read it from there.
    consumed = {column for column in by_field.values() if normalize_name(column) != "textlanguage"} | {SPAN_FIELD}
    return ColumnMap(
        by_field=by_field,
        other_transcripts=_find_other_transcripts(candidates["target"], spellings, has_embedded_audio),
        extra=tuple(column for column in columns if column not in consumed),
        marks=marks,
        has_rare_time_names=rare_start is not None,
        has_ambiguous_start=rare_start in _AMBIGUOUS_START_NAMES,
    )


def _group_spellings(columns: tuple[str, ...]) -> _Spellings:
    """Groups the columns by normalized name. A column such as "End [sec]" is also listed as "end(s)"."""
    spellings: dict[str, list[str]] = {}
    for column in columns:
        spellings.setdefault(normalize_name(column), []).append(column)
    for column in columns:
        match = _TIME_IN_SECONDS.fullmatch(column.lower())
        if match:
            spellings.setdefault(f"{match[1]}(s)", [column])
    return spellings


def _list_candidates(spellings: _Spellings, is_native: bool) -> _Candidates:
    """Returns the names to look for in a row for which the job has chosen no columns."""
    names_by_field = _NATIVE_NAMES if is_native else _FOREIGN_NAMES
    candidates = {field: names.split() for field, names in names_by_field.items()}
    if spellings.keys().isdisjoint(candidates["target"]):
        candidates["target"] = [name for name in spellings if _FALLBACK_TEXT_NAME.fullmatch(name)]
    return candidates


def _apply_chosen_columns(candidates: _Candidates, spellings: _Spellings, chosen: ChosenColumns) -> int:
    """Narrows `candidates` in place to the columns that the job names. Returns the `ReadFlag` bits of those used."""
    marks = 0
    for field, column, flag in (
        ("source", chosen.audio, ReadFlag.AUDIO_COLUMN),
        ("target", chosen.text, ReadFlag.TEXT_COLUMN),
    ):
        if column is None:
            continue
        if normalize_name(column) in spellings:
            candidates[field] = [normalize_name(column)]
            marks |= flag.value
        else:
            # This row lacks the chosen column. The setting holds for all manifests of the job, and some may be in
            # accel-asr's own format, so "source" or "target" is still accepted. No other name is.
            candidates[field] = [field]
    return marks


def _find_rare_start(spellings: _Spellings) -> str | None:
    """Returns the rare name of the row's start, if the row has no usual one, and has an end or a duration too."""
    usual_starts = spellings.keys() & _FOREIGN_NAMES["offset"].split()
    for start, end_names in _RARE_TIME_NAMES.items():
        ends = end_names.split()
        has_end = not spellings.keys().isdisjoint([*ends, *_FOREIGN_NAMES["end"].split(), "duration"])
        # "offset" is usually a start, but beside "onset" it is the end.
        has_usual_start = bool(usual_starts - set(ends))
        if start in spellings and has_end and not has_usual_start:
            return start
    return None


def _pick_columns(candidates: _Candidates, spellings: _Spellings) -> dict[str, str]:
    """Returns the best column for each field that has one. Raises `ValueError` if two tie, as "Text" and "text" do."""
    by_field = {}
    for field, names in candidates.items():
        best_name = next((name for name in names if name in spellings), None)
        if best_name is None:
            continue
        if len(spellings[best_name]) > 1:
            raise ValueError(f'"{best_name}" is given twice.')
        by_field[field] = spellings[best_name][0]
    return by_field


def _find_other_transcripts(names: list[str], spellings: _Spellings, has_embedded_audio: bool) -> tuple[str, ...]:
    """Returns the columns that have one of the transcript's `names`, except the first, which is the one read."""
    present = [name for name in names if name in spellings]
    # In a tar shard, "target" is the content of the .txt file. That overrules any text in the .json file.
    if has_embedded_audio and present[:1] == ["target"]:
        return ()
    return tuple(spellings[name][0] for name in present[1:])


def _check_time_columns(by_field: Mapping[str, str], spellings: _Spellings) -> None:
    """Raises `ValueError` if a segment's start or end seems to be in a column that is not read.

    If that column were ignored, the transcript would silently be paired with the wrong stretch of audio.
    """
    if "offset" not in by_field:
        for name, columns in spellings.items():
            if _UNREAD_START_NAME.fullmatch(name):
                hint = 'Give a "start" in seconds or, if the audio is already cut, rename this.'
                raise ValueError(f'"{columns[0]}" may start a segment. {hint}')
        if "end" in by_field:
            raise ValueError(f'"{by_field["end"]}" has no start to go with it. Name that "start".')
    elif "end" not in by_field and "duration" not in by_field:
        rare_ends = " ".join(_RARE_TIME_NAMES.values()).split()
        for name, columns in spellings.items():
            # A column named "offset" can mean the end. It does not if it was already taken as the start.
            is_rare_end = name in rare_ends and columns[0] != by_field["offset"]
            if is_rare_end or _UNREAD_END_NAME.search(name):
                raise ValueError(f'"{columns[0]}" may end the segment. Name it "end" or "duration", in seconds.')

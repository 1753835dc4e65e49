"""The native manifest: JSON Lines with `key`, `source` and `target`."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel_asr.errors import UserError, listed

MAX_LINE_CHARACTERS = 1_000_000

_FIELDS = ("key", "source", "target", "duration", "offset", "channel", "language", "speaker")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Utterance:
    key: str
    source: str  # as the manifest spells it
    target: str = ""
    root: Path = Path()  # where a relative source starts
    offset: float | None = None
    duration: float | None = None
    channel: int | None = None
    language: str | None = None
    speaker: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # the row's other fields, for the family
    manifest: Path | None = None
    line: int = 0

    @property
    def path(self) -> Path:
        return self.root / self.source

    @property
    def place(self) -> str:
        """The start of a message about this utterance."""
        return f"{self.manifest}:{self.line}: {self.source}" if self.manifest else self.source


def read_manifest(path: Path, audio_root: Path | None = None) -> list[Utterance]:
    utterances: list[Utterance] = []
    key_lines: dict[str, int] = {}
    root = audio_root or path.parent
    for number, line in _lines(path):
        try:
            row = _parse(line)
            utterances.append(_utterance(row, root, path, number))
        except ValueError as error:
            raise UserError(f"{path}:{number}: {error}") from None
        key = utterances[-1].key
        if row.get("key") is not None and key_lines.setdefault(key, number) != number:
            raise UserError(f'{path}:{number}: the key "{key}" is also on line {key_lines[key]}. Keys must differ.')
    if not utterances:
        raise UserError(f"{path}: the manifest has no utterances.")
    return utterances


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        # Bad bytes become surrogates, so that the message can give their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if _SURROGATE.search(line) or "\0" in line:
                    raise UserError(f"{path}:{number}: this is not UTF-8 text. Save the manifest as UTF-8.")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(f"{path}:{number}: the line is over {MAX_LINE_CHARACTERS:,} characters long.")
                # Files joined with `cat` carry a byte-order mark in the middle.
                if line := line.removeprefix("\ufeff").strip():
                    yield number, line
    except OSError as error:
        raise UserError(f"{path}: cannot read the manifest: {error.strerror}.") from None


class _Pairs(dict[str, Any]):
    """A JSON object that remembers repeated names, of which `json` would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_DECODER = json.JSONDecoder(object_pairs_hook=_Pairs)


def _parse(line: str) -> dict[str, Any]:
    shape = 'Each line is one object, like {"key": "a1", "source": "a1.wav", "target": "hello"}.'
    try:
        parsed = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). {shape}"
        ) from None
    except RecursionError:
        raise ValueError(f"this is nested too deeply. {shape}") from None
    if not isinstance(parsed, _Pairs):
        raise ValueError(f"this is not a JSON object. {shape}")
    row: dict[str, Any] = {}
    for name, value in parsed.pairs:
        name = name.strip().lower() if name.strip().lower() in _FIELDS else name
        if name in row:
            raise ValueError(f'"{name}" is given twice.')
        row[name] = value
    return row


def _utterance(row: dict[str, Any], root: Path, manifest: Path, line: int) -> Utterance:
    source, target = _text(row, "source"), _text(row, "target")
    if not source or target is None:
        missing = "target" if source else "source"
        raise ValueError(f'"{missing}" has no value. The line has the fields {listed(row, 10) or "(none)"}.')
    if re.match(r"\w\w+://", source):
        raise ValueError(f"{source} is a URL. Download the audio and give its path.")
    offset, channel = _number(row, "offset"), _number(row, "channel")
    if channel is not None and not channel.is_integer():
        raise ValueError(f'"channel" should be a whole number, counted from 0, not {channel}.')
    return Utterance(
        key=_text(row, "key") or (source if offset is None else f"{source}@{offset:g}"),
        source=source,
        target=" ".join(target.split()),
        root=root,
        offset=offset,
        duration=_number(row, "duration"),
        channel=None if channel is None else int(channel),
        language=_text(row, "language"),
        speaker=_text(row, "speaker"),
        extra={name: value for name, value in row.items() if name not in _FIELDS},
        manifest=manifest,
        line=line,
    )


def _text(row: dict[str, Any], name: str) -> str | None:
    value = row.get(name)
    if value is None:
        return None
    if type(value) not in (str, int):
        raise ValueError(f'"{name}" should be text in quotes, not {json.dumps(value)[:60]}.')
    if _SURROGATE.search(text := str(value)) or "\0" in text:
        raise ValueError(f'"{name}" holds an escape that is no character: {json.dumps(value)[:60]}.')
    return text.strip()


def _number(row: dict[str, Any], name: str) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < 1e9:
        raise ValueError(f'"{name}" should be a number from 0 up, such as 2.5, not {json.dumps(value)[:60]}.')
    return number

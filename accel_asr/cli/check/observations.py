"""The observations of `check`, in words and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from accel_asr.data.checks.observations import Example, Observations, Tally
from accel_asr.data.checks.rare_characters import described
from accel_asr.utils.text import format_count

_SHOWN_EXAMPLES, _SHOWN_CHARACTERS = 3, 20

# For each kind: what is counted, and the words that follow the count.
_KINDS = {
    "garbled_text": ("transcript", "garbled by a wrong encoding"),
    "rare_characters": ("transcript", "with rare characters"),
    "digits": ("transcript", "with digits"),
    "bracketed_notes": ("transcript", "with bracketed notes"),
    "short_transcripts": ("transcript", "far too short for the audio"),
    "copied_audio": ("utterance", "with a copy of the audio of an earlier one"),
    "unnamed_audio": ("audio file", "that no row names"),
}


def _found(observations: Observations) -> dict[str, Tally]:
    return {kind: tally for kind in _KINDS if (tally := getattr(observations, kind)).count}


def _rarest_first(observations: Observations) -> list[tuple[str, Tally]]:
    return sorted(observations.by_character.items(), key=lambda entry: (entry[1].count, entry[0]))


def fields(observations: Observations) -> dict[str, Any]:
    found = {kind: asdict(tally) for kind, tally in _found(observations).items()}
    for character, tally in _rarest_first(observations):
        code_point, _, name = described(character).partition(" ")
        entry = {"character": character, "code_point": code_point, "name": name, **asdict(tally)}
        found["rare_characters"].setdefault("characters", []).append(entry)
    return found


def lines(observations: Observations) -> Iterator[str]:
    if not (found := _found(observations)):
        return
    yield "Worth a look, though training goes on with them:"
    for kind, tally in found.items():
        noun, words = _KINDS[kind]
        yield f"  {format_count(tally.count, noun)} {words}"
        if kind == "rare_characters":
            yield from _character_lines(observations)
        else:
            yield from (f"    {_in_words(example)}" for example in tally.first[:_SHOWN_EXAMPLES])
    yield ""


def _character_lines(observations: Observations) -> Iterator[str]:
    characters = _rarest_first(observations)
    for character, tally in characters[:_SHOWN_CHARACTERS]:
        shown = f' "{character}"' if character.isprintable() else ""
        yield f"    {described(character)}{shown}, in {tally.count:,}"
        yield from (f"      {_in_words(example)}" for example in tally.first[:_SHOWN_EXAMPLES])
    if more := len(characters[_SHOWN_CHARACTERS:]):
        yield f"    and {more:,} more, which --json lists"


def _in_words(example: Example) -> str:
    place = f"{example.file}:{example.line}" if example.line else example.file
    return f"{place}: {example.detail}" if example.detail else place

"""Formats the observations of `check` as text or as JSON.

An observation is something odd in the data that does not keep it from being trained on, such as digits in a
transcript. Each kind has a tally, which is a count and the first few examples.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from accel_asr.data.checks.observations import Example, Observations, Tally
from accel_asr.data.checks.rare_characters import format_character
from accel_asr.utils.text import format_count

_MAX_PRINTED_EXAMPLES = 3
_MAX_PRINTED_CHARACTERS = 20

# For each field of `Observations`: the counted noun and the rest of its line, as in "3 transcripts with digits".
_KINDS = {
    "garbled_text": ("transcript", "garbled by a wrong encoding"),
    "rare_characters": ("transcript", "with rare characters"),
    "digits": ("transcript", "with digits"),
    "bracketed_notes": ("transcript", "with bracketed notes"),
    "short_transcripts": ("transcript", "far too short for the audio"),
    "copied_audio": ("utterance", "with a copy of the audio of an earlier one"),
    "unnamed_audio": ("audio file", "that no row names"),
}


def observations_to_json(observations: Observations) -> dict[str, Any]:
    """Returns the `observations` object of `check --json`, which has only the kinds that occurred."""
    by_kind = {kind: asdict(tally) for kind, tally in _nonempty_tallies(observations).items()}
    # The entry for rare characters also lists each character with a tally of its own.
    for character, tally in _rarest_first(observations):
        code_point, _, name = format_character(character).partition(" ")
        entry = {"character": character, "code_point": code_point, "name": name, **asdict(tally)}
        by_kind["rare_characters"].setdefault("characters", []).append(entry)
    return by_kind


def format_observations(observations: Observations) -> Iterator[str]:
    """Yields the report's paragraph on the observations, or nothing if there are none."""
    tallies = _nonempty_tallies(observations)
    if not tallies:
        return
    yield "Worth a look, though training goes on with them:"
    for kind, tally in tallies.items():
        noun, description = _KINDS[kind]
        yield f"  {format_count(tally.count, noun)} {description}"
        if kind == "rare_characters":
            yield from _format_rare_characters(observations)
        else:
            for example in tally.first[:_MAX_PRINTED_EXAMPLES]:
                yield f"    {_format_example(example)}"
    yield ""


def _nonempty_tallies(observations: Observations) -> dict[str, Tally]:
    tallies = {kind: getattr(observations, kind) for kind in _KINDS}
    return {kind: tally for kind, tally in tallies.items() if tally.count > 0}


def _rarest_first(observations: Observations) -> list[tuple[str, Tally]]:
    """Returns each rare character with the tally of its rows, sorted by the number of rows."""
    return sorted(observations.by_character.items(), key=lambda entry: (entry[1].count, entry[0]))


def _format_rare_characters(observations: Observations) -> Iterator[str]:
    characters = _rarest_first(observations)
    for character, tally in characters[:_MAX_PRINTED_CHARACTERS]:
        glyph = f' "{character}"' if character.isprintable() else ""
        yield f"    {format_character(character)}{glyph}, in {tally.count:,}"
        for example in tally.first[:_MAX_PRINTED_EXAMPLES]:
            yield f"      {_format_example(example)}"
    if len(characters) > _MAX_PRINTED_CHARACTERS:
        yield f"    and {len(characters) - _MAX_PRINTED_CHARACTERS:,} more, which --json lists"


def _format_example(example: Example) -> str:
    place = f"{example.file}:{example.line}" if example.line else example.file
    return f"{place}: {example.detail}" if example.detail else place

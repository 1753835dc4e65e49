"""A set's hypotheses for the report: the worst with their audio, and the commonest confusions."""

import base64
import contextlib
import io
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import soundfile

from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance
from accel_asr.run_dir.hypotheses import Hypothesis
from accel_asr.scoring.alignment import Pair, align
from accel_asr.utils.text import format_count

_WORST, _COMMONEST = 20, 10
_MOST_SECONDS, _MOST_UNITS, _RATE = 60, 400, 16_000


Find = Callable[[Collection[str]], Sequence[Utterance]]


def mistakes(rows: Sequence[Hypothesis], normalizer: str, find: Find | None) -> dict[str, Any]:
    """`find` gives the utterances of some keys. Without it there is no audio."""
    aligned = [(row, align(row.reference, row.hypothesis, normalizer, row.language)) for row in rows]
    every = Counter(pair for _, pairs in aligned for pair in pairs)
    kinds = Counter[str](kind for kind, *_ in every.elements())
    wrong = [(row, pairs) for row, pairs in aligned if _errors(pairs)]
    wrong.sort(key=lambda one: (-_errors(one[1]), len(one[1])))
    wrong_keys = {row.key for row, _ in wrong[:_WORST]}
    found = {(one.key, one.target): one for one in find(wrong_keys)} if find and wrong_keys else {}
    titles = {"replace": "Substituted", "delete": "Deleted", "insert": "Inserted"}
    errors = (
        format_count(kinds[kind], name)
        for kind, name in zip(titles, ("substitution", "deletion", "insertion"), strict=True)
    )
    return {
        "summary": f"At step {rows[0].step:,}, {len(wrong):,} of {format_count(len(rows), 'utterance')} had an error: "
        f"{', '.join(errors)}.",
        "confusions": [(title, _commonest(every, kind)) for kind, title in titles.items()],
        "worst": [_shown(row, pairs, found if find else None) for row, pairs in wrong[:_WORST]],
    }


def _errors(pairs: Sequence[Pair]) -> int:
    return sum(kind != "equal" for kind, *_ in pairs)


def _commonest(every: Counter[Pair], wanted: str) -> list[tuple[str, int]]:
    found = [
        (" → ".join(filter(None, units)), count) for (kind, *units), count in every.most_common() if kind == wanted
    ]
    return found[:_COMMONEST]


def _shown(row: Hypothesis, pairs: list[Pair], found: dict[tuple[str, str], Utterance] | None) -> dict[str, Any]:
    shown = {"key": row.key, "errors": format_count(_errors(pairs), "error"), "pairs": pairs[:_MOST_UNITS], "audio": ""}
    notes = ["Only its start is shown."] * (len(pairs) > _MOST_UNITS or row.seconds > _MOST_SECONDS)
    if found is not None:
        if utterance := found.get((row.key, row.reference)):
            with contextlib.suppress(audio_io.AudioError):
                shown["audio"] = _mp3(utterance, row.seconds)
                notes.append(f"From {utterance.source}")
        if not shown["audio"]:
            notes.append("Its audio can no longer be read.")
    return shown | {"note": " ".join(notes)}


def _mp3(utterance: Utterance, seconds: float) -> str:
    length = min(seconds, _MOST_SECONDS, utterance.duration or seconds)
    wave = audio_io.load(replace(utterance, offset=utterance.offset or 0.0, duration=length), _RATE)
    soundfile.write(content := io.BytesIO(), wave.clip(-1, 1), _RATE, format="MP3")
    return base64.b64encode(content.getvalue()).decode()

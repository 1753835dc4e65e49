"""A set's hypotheses for the report: the worst with their audio, and the commonest confusions."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import soundfile

from accel_asr.alignment import Pair, align
from accel_asr.data import audio
from accel_asr.data.manifest import Utterance
from accel_asr.errors import counted
from accel_asr.reporting.hypotheses import Hypothesis

_WORST, _COMMONEST = 20, 10
_MOST_SECONDS, _MOST_UNITS, _RATE = 60, 400, 16_000


def mistakes(rows: Sequence[Hypothesis], normalizer: str, with_audio: bool) -> dict[str, Any]:
    aligned = [(row, align(row.reference, row.hypothesis, normalizer)) for row in rows]
    every = Counter(pair for _, pairs in aligned for pair in pairs)
    kinds = Counter[str](kind for kind, *_ in every.elements())
    wrong = [(row, pairs) for row, pairs in aligned if _errors(pairs)]
    wrong.sort(key=lambda one: (-_errors(one[1]), len(one[1])))
    titles = {"replace": "Substituted", "delete": "Deleted", "insert": "Inserted"}
    errors = (
        counted(kinds[kind], name) for kind, name in zip(titles, ("substitution", "deletion", "insertion"), strict=True)
    )
    return {
        "summary": f"At step {rows[0].step:,}, {len(wrong):,} of {counted(len(rows), 'utterance')} had an error: "
        f"{', '.join(errors)}.",
        "confusions": [(title, _commonest(every, kind)) for kind, title in titles.items()],
        "worst": [_shown(row, pairs, with_audio) for row, pairs in wrong[:_WORST]],
    }


def _errors(pairs: Sequence[Pair]) -> int:
    return sum(kind != "equal" for kind, *_ in pairs)


def _commonest(every: Counter[Pair], wanted: str) -> list[tuple[str, int]]:
    found = [
        (" → ".join(filter(None, units)), count) for (kind, *units), count in every.most_common() if kind == wanted
    ]
    return found[:_COMMONEST]


def _shown(row: Hypothesis, pairs: list[Pair], with_audio: bool) -> dict[str, Any]:
    shown = {"key": row.key, "errors": counted(_errors(pairs), "error"), "pairs": pairs[:_MOST_UNITS], "audio": ""}
    notes = ["Only its start is shown."] * (len(pairs) > _MOST_UNITS or row.seconds > _MOST_SECONDS)
    try:
        shown["audio"] = _mp3(row) if with_audio and row.path else ""
    except audio.AudioError:
        notes.append("Its audio can no longer be read.")
    return shown | {"note": " ".join(notes)}


def _mp3(row: Hypothesis) -> str:
    times = {"offset": row.offset or 0.0, "duration": min(row.seconds, _MOST_SECONDS)}
    wave = audio.load(Utterance(row.key, row.path or "", **times, channel=row.channel, span=row.span), _RATE)  # type: ignore[arg-type]
    soundfile.write(content := io.BytesIO(), wave.clip(-1, 1), _RATE, format="MP3")
    return base64.b64encode(content.getvalue()).decode()

"""Stores hypotheses: the transcripts that a model produced for the utterances of a validation or test set.

A run keeps the latest ones of each set for `report`. `evaluate --hyp` writes a shorter form.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from accel_asr.data.utterance import Utterance
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.line_file import read_complete_lines
from accel_asr.run_dir.outputs import OutputPath, claim_file
from accel_asr.utils import disk


class Hypothesis(BaseModel):
    """One utterance's reference transcript, and what the model produced for it at a training step."""

    step: int
    key: str  # the utterance's ID
    reference: str
    hypothesis: str
    seconds: float  # the duration of the audio
    language: str | None = None

    @classmethod
    def of(cls, step: int, utterance: Utterance, seconds: float, text: str, language: str | None) -> "Hypothesis":
        """Returns the row for an utterance that was decoded as `text`. The values are not validated."""
        return cls.model_construct(
            step=step,
            key=utterance.key,
            reference=utterance.target,
            hypothesis=str(text),
            seconds=seconds,
            language=language,
        )


def claim_hypotheses_file(path: Path) -> OutputPath:
    """Claims the file of `evaluate --hyp`. It may replace only the unchanged file of an earlier `evaluate`."""
    return claim_file(path, "hypotheses", "Give another name with --hyp.")


def format_hypothesis_line(key: str, reference: str, hypothesis: str) -> bytes:
    """Returns one line of the file that `evaluate --hyp` writes."""
    fields = {"key": key, "reference": reference, "hypothesis": hypothesis}
    # A key may be a file name that is not valid UTF-8. Python holds such a name with surrogates, which must be escaped.
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_hypotheses(run: RunDir, event: str, set_name: str, rows: Iterable[Hypothesis]) -> None:
    """Replaces the stored hypotheses of one set. `event` is "valid" or "test"."""
    run.hypotheses.mkdir(exist_ok=True)
    text = "".join(json.dumps(vars(row)) + "\n" for row in rows)
    disk.write_file(run.hypotheses_file(event, set_name), text.encode())


def read_hypotheses(run: RunDir, event: str, set_name: str) -> Iterator[Hypothesis]:
    """Yields the stored hypotheses of one set, skipping damaged lines. `event` is "valid" or "test"."""
    for line in read_complete_lines(run.hypotheses_file(event, set_name)):
        try:
            yield Hypothesis.model_validate(json.loads(line))
        except (ValueError, RecursionError, ValidationError):  # very deeply nested JSON raises RecursionError
            continue  # a power cut can turn lines to zeros

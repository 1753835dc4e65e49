"""What a model wrote for each utterance: `RUN/hypotheses`, which `report` reads, and the file of `--hyp`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from accel_asr.data.utterance import Utterance
from accel_asr.run_dir.metrics import whole_lines
from accel_asr.utils import disk

FOLDER = "hypotheses"


class Hypothesis(BaseModel):
    step: int
    key: str
    reference: str
    hypothesis: str
    seconds: float
    language: str | None = None

    @classmethod
    def of(cls, step: int, utterance: Utterance, seconds: float, text: str, language: str | None) -> "Hypothesis":
        return cls.model_construct(
            step=step,
            key=utterance.key,
            reference=utterance.target,
            hypothesis=str(text),
            seconds=seconds,
            language=language,
        )


def line(key: str, reference: str, hypothesis: str) -> bytes:
    """Of the file of `--hyp`."""
    fields = {"key": key, "reference": reference, "hypothesis": hypothesis}
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _path(run: Path, event: str, name: str) -> Path:
    return run / FOLDER / f"{event}-{quote(name, safe='', errors='replace')[:200]}.jsonl"


def write_hypotheses(run: Path, event: str, name: str, rows: Iterable[Hypothesis]) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    disk.write_file(_path(run, event, name), "".join(json.dumps(vars(row)) + "\n" for row in rows).encode())


def read_hypotheses(run: Path, event: str, name: str) -> Iterator[Hypothesis]:
    for text in whole_lines(_path(run, event, name)):
        try:
            yield Hypothesis.model_validate(json.loads(text))
        except (ValueError, RecursionError, ValidationError):
            continue  # as with metrics, a power cut can leave zeros

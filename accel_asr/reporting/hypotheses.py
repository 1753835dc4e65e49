"""`RUN/hypotheses`: what the latest validation and the test wrote for each utterance, for `report`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from accel_asr import disk
from accel_asr.data.manifest import Utterance
from accel_asr.reporting.files import whole_lines

FOLDER = "hypotheses"


class Hypothesis(BaseModel):
    step: int
    key: str
    reference: str
    hypothesis: str
    seconds: float
    path: str | None = None  # none where a command makes the audio
    offset: float | None = None
    channel: int | None = None
    span: tuple[int, int] | None = None

    @classmethod
    def of(cls, step: int, one: Utterance, seconds: float, text: str) -> "Hypothesis":
        audio = {"path": None if one.is_command else str(one.path), "offset": one.offset, "channel": one.channel}
        fields = {"step": step, "key": one.key, "reference": one.target, "hypothesis": str(text), "span": one.span}
        return cls.model_construct(None, **fields, seconds=seconds, **audio)


def _path(run: Path, event: str, name: str) -> Path:
    return run / FOLDER / f"{event}-{quote(name, safe='', errors='replace')[:200]}.jsonl"


def write_hypotheses(run: Path, event: str, name: str, rows: Iterable[Hypothesis]) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    disk.write_file(_path(run, event, name), "".join(json.dumps(vars(row)) + "\n" for row in rows).encode())


def read_hypotheses(run: Path, event: str, name: str) -> Iterator[Hypothesis]:
    for line in whole_lines(_path(run, event, name)):
        try:
            yield Hypothesis.model_validate(json.loads(line))
        except (ValueError, ValidationError):
            continue  # as with metrics, a power cut can leave zeros

"""An export's model card: where it came from, what was measured, and how to use it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accel_asr import __version__
from accel_asr.reporting.terminal import format_scored_set_size
from accel_asr.utils.text import format_list, printable

_MARKUP = re.compile(r"[\\`*_{}\[\]<>()#!|~&]")


def _text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(str(value)).split()))


def _rate(value: float | None) -> str:
    return "no reference word" if value is None else f"{value:.2f}"


@dataclass(frozen=True)
class Card:
    family: str
    format: str
    bases: Sequence[Mapping[str, str]]  # each with a name and, from a hub, a revision
    languages: Sequence[str]
    steps: Sequence[int]  # of the checkpoints that the weights are the mean of; none for a pretrained model
    scores: Sequence[Mapping[str, Any]]  # lines of metrics.jsonl: of these weights, and at step 0 of the base
    remarks: Sequence[str]
    sample_rate: int
    usage: str

    def __str__(self) -> str:
        return "\n".join([*self._front_matter(), *self._origin(), *self._scores(), *self._use()])

    def _front_matter(self) -> Iterator[str]:
        fields = {
            "pipeline_tag": "automatic-speech-recognition",
            "library_name": {"hf": "transformers"}.get(self.format, self.format),
            "base_model": [base["name"] for base in self.bases if "revision" in base],
            "language": list(self.languages),
        }
        yield from ("---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items() if value), "---\n")

    def _origin(self) -> Iterator[str]:
        yield f"# A speech recogniser of the {_text(self.family)} family\n"
        yield f"- Exported by accel-asr {__version__}."
        for base in self.bases:
            revision = f", at revision {_text(base['revision'])}" if "revision" in base else ""
            yield f"- Made from {_text(base['name'])}{revision}, whose licence applies."
        if self.steps:
            kind = "the mean of steps" if len(self.steps) > 1 else "those of step"
            yield f"- The weights are {kind} {format_list(self.steps, 20)}."
        yield from (f"- {_text(remark)}" for remark in self.remarks)

    def _scores(self) -> Iterator[str]:
        yield "\n## Scores\n"
        if not self.scores:
            yield "None were measured for these weights. `accel-asr evaluate` measures them."
            return
        yield "Measured by accel-asr before the export, in percent.\n"
        yield "| Weights | Data | Size | WER | CER | Decoder | Normaliser |\n|---|---|---|---|---|---|---|"
        for line in self.scores:
            data = line["event"] if line["set"] == line["event"] else f"{line['event']}: {line['set']}"
            cells = ["before training" if line["step"] == 0 else "these", data, format_scored_set_size(line)]
            cells += [_rate(line["wer"]), _rate(line["cer"]), line.get("decoder", ""), line.get("normalizer", "")]
            yield f"| {' | '.join(map(_text, cells))} |"

    def _use(self) -> Iterator[str]:
        yield "\n## Use\n"
        yield f"`folder` is this folder's path, and `wave` an array of mono float32 samples at {self.sample_rate} Hz.\n"
        yield f"```python\n{self.usage}```\n"

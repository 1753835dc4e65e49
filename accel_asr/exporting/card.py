"""An export's model card: a Markdown page that says where the model came from, how it scored, and how to use it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from accel_asr import __version__
from accel_asr.exporting.runtime_check import RuntimeReport
from accel_asr.reporting.formatting import format_scored_set_size
from accel_asr.utils.text import format_list, printable

_MARKDOWN_CHARACTERS = re.compile(r"[\\`*_{}\[\]<>()#!|~&]")
_MAX_LISTED_STEPS = 20
_RATES = ("wer", "cer")


@dataclass(frozen=True)
class Card:
    """The facts on a model card. `str(card)` gives the Markdown."""

    family: str  # the kind of model, such as "whisper", as `model.family` names it
    format: str  # the value of `export --format`. The card gives it as the library that loads the export.
    bases: Sequence[Mapping[str, str]]  # the pretrained models, each with a name and, if from a hub, a revision
    languages: Sequence[str]
    steps: Sequence[int]  # the checkpoint's training step, several for an average, or none for a pretrained model
    scores: Sequence[Mapping[str, Any]]  # lines of metrics.jsonl. Those at step 0 score the model before training.
    remarks: Sequence[str]  # the family's sentences on how the model was trained
    sample_rate: int
    usage: str  # Python code that transcribes with the export
    runtime: RuntimeReport

    def __str__(self) -> str:
        lines = [*self._front_matter(), *self._origin_section(), *self._scores_section()]
        lines += [*self._runtime_section(), *self._usage_section()]
        return "\n".join(lines)

    def _front_matter(self) -> Iterator[str]:
        """Yields the YAML header that the Hugging Face hub reads. `base_model` lists only models from a hub."""
        fields = {
            "pipeline_tag": "automatic-speech-recognition",
            "library_name": "transformers" if self.format == "hf" else self.format,
            "base_model": [base["name"] for base in self.bases if "revision" in base],
            "language": list(self.languages),
        }
        yield "---"
        for name, value in fields.items():
            if value:
                yield f"{name}: {json.dumps(value)}"  # JSON is valid YAML
        yield "---\n"

    def _origin_section(self) -> Iterator[str]:
        yield f"# A speech recogniser of the {_escape(self.family)} family\n"
        yield f"- Exported by accel-asr {__version__}."
        for base in self.bases:
            revision = f", at revision {_escape(base['revision'])}" if "revision" in base else ""
            yield f"- Made from {_escape(base['name'])}{revision}, whose licence applies."
        if self.steps:
            relation = "the mean of steps" if len(self.steps) > 1 else "those of step"
            yield f"- The weights are {relation} {format_list(self.steps, _MAX_LISTED_STEPS)}."
        for remark in self.remarks:
            yield f"- {_escape(remark)}"

    def _scores_section(self) -> Iterator[str]:
        yield "\n## Scores\n"
        if not self.scores:
            yield "None were measured for these weights. `accel-asr evaluate` measures them."
            return
        yield "Measured by accel-asr before the export, in percent.\n"
        yield "| Weights | Data | Size | WER | CER | Decoder | Normaliser |\n|---|---|---|---|---|---|---|"
        for line in self.scores:
            yield _format_score_row(line)

    def _runtime_section(self) -> Iterator[str]:
        if self.runtime.remarks:
            yield "\n## In the runtime\n"
        for remark in self.runtime.remarks:
            yield f"- {_escape(remark)}"
        if self.runtime.variants:
            yield "\n| Weights | Size | WER | CER |\n|---|---|---|---|"
        for variant in self.runtime.variants:
            rates = [_format_error_rate(variant.rates[rate]) if variant.rates else "not measured" for rate in _RATES]
            yield f"| {' | '.join([variant.name, decimal(variant.size), *rates])} |"

    def _usage_section(self) -> Iterator[str]:
        yield "\n## Use\n"
        yield f"`folder` is this folder's path, and `wave` an array of mono float32 samples at {self.sample_rate} Hz.\n"
        yield f"```python\n{self.usage.rstrip()}\n```\n"


def _format_score_row(line: Mapping[str, Any]) -> str:
    """Returns the table row for a metrics line whose event is "valid" or "test"."""
    is_unnamed_set = line["set"] == line["event"]  # a set that the job gives no name is called "valid" or "test"
    cells = [
        "before training" if line["step"] == 0 else "these",
        line["event"] if is_unnamed_set else f"{line['event']}: {line['set']}",
        format_scored_set_size(line),
        _format_error_rate(line["wer"]),
        _format_error_rate(line["cer"]),
        line["decoder"],
        line["normalizer"],
    ]
    return f"| {' | '.join(map(_escape, cells))} |"


def _format_error_rate(percent: float | None) -> str:
    return "no reference word" if percent is None else f"{percent:.2f}"


def _escape(value: object) -> str:
    """Returns the value as one line of text, with a backslash before each character that Markdown would interpret.

    The value may come from someone else's run, and must not be able to put links or HTML on the card.
    """
    text = " ".join(printable(str(value)).split())
    return _MARKDOWN_CHARACTERS.sub(r"\\\g<0>", text)

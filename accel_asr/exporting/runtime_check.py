"""Checks an export in its runtime, and scores it before and after it is quantised to int8."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from accel_asr import scoring
from accel_asr.errors import RunError
from accel_asr.exporting.runtime import transcribe_in_runtime
from accel_asr.exporting.validation_sample import ValidationSample
from accel_asr.models.deployment.exporter import Deployment
from accel_asr.reporting.formatting import format_scores
from accel_asr.utils.terminal import show_progress, show_warning

CHECKED_UTTERANCES = 50  # the runtime's transcripts are compared with ours on this many
SCORED_UTTERANCES = 500  # fp32 and int8 are scored on this many

# Transcripts are clearly worse than others if their CER is higher by this many points, and by more than chance.
_MIN_CER_GAP = 1.0
_MIN_STANDARD_ERRORS = 3.0
_NOISE_SECONDS = 2
_NOISE_LEVEL = 0.01


@dataclass(frozen=True)
class Variant:
    """An export with its weights in one type."""

    name: str  # "fp32" or "int8"
    size: int  # of all its files, in bytes
    rates: dict[str, float | None] = field(default_factory=dict)  # empty without validation data


@dataclass(frozen=True)
class RuntimeReport:
    """What running an export has shown, for its card and for the terminal."""

    remarks: list[str]
    variants: list[Variant]  # before and after int8, or none if it was not quantised

    def describe(self) -> list[str]:
        """Returns lines for the terminal."""
        lines = list(self.remarks)
        for variant in self.variants:
            scores = f", {format_scores(variant.rates)}" if variant.rates else ""
            lines.append(f"{variant.name}: {decimal(variant.size)}{scores}")
        return lines


@dataclass(frozen=True)
class RuntimeCheck:
    """How one export is run."""

    runtime: str  # the format's name
    sample: ValidationSample | None
    our_texts: Sequence[str]  # our greedy transcripts of the sample's first utterances, if the format is checked
    sample_rate: int
    normalizer: str
    int8: bool

    def run(self, folder: Path, deployment: Deployment) -> RuntimeReport:
        """Checks the fp32 export in the folder, and then quantises it if that was asked for."""
        texts = self._transcribe(folder, deployment, "fp32")
        remarks = list(deployment.remarks)
        if self.our_texts:
            remarks.append(self._compare_with_ours(texts))
        if self.int8 or self.sample is None:
            remarks.append(self._describe_data())
        if not self.int8:
            return RuntimeReport(remarks, [])

        before = self._measure("fp32", folder, texts)
        show_progress("Quantising to int8")
        deployment.convert_to_int8()
        int8_texts = self._transcribe(folder, deployment, "int8")
        if self.sample is not None and self._is_clearly_worse(int8_texts, texts):
            show_warning("int8 makes this model clearly worse on the validation data. Consider exporting it without.")
        return RuntimeReport(remarks, [before, self._measure("int8", folder, int8_texts)])

    def _transcribe(self, folder: Path, deployment: Deployment, variant: str) -> list[str]:
        if self.sample is None:
            noise = np.random.default_rng(0).normal(0, _NOISE_LEVEL, _NOISE_SECONDS * self.sample_rate)
            waves = [noise.astype(np.float32)]
        else:
            waves = self.sample.waves
        return transcribe_in_runtime(folder, deployment, waves, self.sample_rate, f"Running the {variant} export on")

    def _describe_data(self) -> str:
        if self.sample is None:
            return (
                "Without validation data, the export was run only on noise, and no error rate was measured. "
                "The option --valid of accel-asr export gives it such data."
            )
        return (
            f"The error rates of fp32 and int8 are for {len(self.sample.corpus):,} of {self.sample.set_size:,} "
            f"validation utterances, decoded by the export and scored with the {self.normalizer} normaliser."
        )

    def _compare_with_ours(self, texts: Sequence[str]) -> str:
        """Returns a sentence on how alike the transcripts are, or raises if the runtime's are clearly worse."""
        texts = texts[: len(self.our_texts)]
        pairs = list(zip(texts, self.our_texts, strict=True))
        differing = [(theirs, ours) for theirs, ours in pairs if theirs != ours]
        if self._is_clearly_worse(texts, self.our_texts):
            theirs, ours = differing[0]
            raise RunError(
                f"{self.runtime} transcribes the validation data clearly worse than accel-asr does, so nothing is "
                f'written. For example, it has "{theirs}" for "{ours}".'
            )
        return (
            f"In fp32, {self.runtime} gave accel-asr's greedy transcript for {len(pairs) - len(differing)} of "
            f"{len(pairs)} validation utterances."
        )

    def _is_clearly_worse(self, texts: Sequence[str], other_texts: Sequence[str]) -> bool:
        """Compares two transcripts of each utterance. Small changes to the features always change some of them."""
        errors, lengths = self._count_errors(texts)
        gaps = errors - self._count_errors(other_texts)[0]
        standard_error = np.sqrt(len(gaps) * gaps.var())
        return bool(gaps.sum() > max(_MIN_CER_GAP / 100 * lengths.sum(), _MIN_STANDARD_ERRORS * standard_error))

    def _count_errors(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each utterance's character errors and its length. One that loops counts as merely all wrong."""
        assert self.sample is not None
        rows = zip(self.sample.corpus.utterances, texts, self.sample.languages, strict=False)
        counts = [scoring.errors_of(row.target, text, self.normalizer, language)["cer"] for row, text, language in rows]
        errors, lengths = np.array(counts).T
        return np.minimum(errors, lengths), lengths

    def _measure(self, name: str, folder: Path, texts: Sequence[str]) -> Variant:
        size = sum(path.stat().st_size for path in folder.iterdir())
        if self.sample is None:
            return Variant(name, size)
        pairs = zip((utterance.target for utterance in self.sample.corpus.utterances), texts, strict=True)
        return Variant(name, size, scoring.error_rates(pairs, self.normalizer, self.sample.languages))

"""Which utterances can be trained on, and why the others cannot."""

from collections.abc import Callable
from dataclasses import dataclass, field

from accel_asr.data.corpus import Corpus
from accel_asr.data.manifest import Utterance
from accel_asr.errors import UserError
from accel_asr.job import DataSection


@dataclass(frozen=True)
class Problem:
    reason: str  # shared by all utterances with this problem; names the setting responsible
    detail: str = ""
    has_loss: bool = False  # whether validation can still compute a loss on the utterance


Judge = Callable[[Utterance, float], Problem | None]


def length_limits(settings: DataSection) -> Judge:
    def judge(utterance: Utterance, seconds: float) -> Problem | None:
        if seconds > settings.max_seconds:
            return Problem(f"longer than data.max_seconds = {settings.max_seconds:g}", f"{seconds:.2f} s")
        if seconds < settings.min_seconds:
            return Problem(f"shorter than data.min_seconds = {settings.min_seconds:g}", f"{seconds:.2f} s")
        return None

    return judge


@dataclass
class LeftOut:
    """The names of the utterances that were left out, by reason."""

    reasons: dict[str, list[str]] = field(default_factory=dict)

    def filter(self, corpus: Corpus, judge: Judge) -> Corpus:
        kept = []
        for row, (utterance, seconds) in enumerate(corpus):
            if problem := judge(utterance, seconds):
                detail = ", ".join(filter(None, [f"key {utterance.key}", problem.detail]))
                self.reasons.setdefault(problem.reason, []).append(f"{utterance.place} ({detail})")
            else:
                kept.append(row)
        if not kept:
            lines = [f"  {len(names):,} {reason}, such as {names[0]}" for reason, names in self.reasons.items()]
            raise UserError("\n".join(["No training utterance is left, so an epoch would be empty:", *lines]))
        return corpus.take(kept)

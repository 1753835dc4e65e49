"""One line of advice for a run whose metrics show that it is going badly."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

LINES_READ = 3  # of each event: all must show the fault

_STARVED, _PADDED, _SKIPPING, _BLANK = 0.3, 0.5, 0.1, 0.95

Line = Mapping[str, Any]


def advice(train: Sequence[Line], valid: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Each fault's name and what to do, given the latest `train` lines and those of the first validation set."""

    def least(lines: Sequence[Line], name: str) -> float:
        return min(one.get(name) or 0 for one in lines[-LINES_READ:]) if len(lines) >= LINES_READ else 0.0

    if (wait := least(train, "data_wait")) > _STARVED:
        yield "data", f"{wait:.0%} of the time is spent waiting for data. Raise data.workers, or run `accel-asr pack`."
    if (padding := least(train, "padding")) > _PADDED:
        hint = 'Lower data.batch_seconds or data.batch_size; for Whisper, set model.window = "trimmed".'
        yield "padding", f"{padding:.0%} of each micro-batch is padding. {hint}"
    if len(train) >= LINES_READ:
        first, *later = train[-LINES_READ:]
        skipped, steps = sum(one.get("skipped_steps") or 0 for one in later), later[-1]["step"] - first["step"]
        if skipped > max(_SKIPPING * steps, 1):
            yield "skips", f"{skipped} of {steps} steps were skipped. Lower optim.lr, or use bf16 in place of fp16."
    if least([one for one in valid if one["step"]], "empty") > _BLANK:
        yield "blanks", "The model writes only blanks. If that lasts, lower optim.lr or lengthen optim.warmup_steps."

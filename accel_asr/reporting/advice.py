"""Looks through a run's latest metrics for common problems, and says which settings to change."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

RECENT_LINES = 3  # a problem is reported only once it has lasted for this many lines of metrics

# Advice is given above these shares. They are rules of thumb, and have no effect on training.
_MAX_DATA_WAIT = 0.3  # of the training time
_MAX_PADDING = 0.5  # of a micro-batch
_MAX_SKIPPED = 0.1  # of the steps
_MAX_EMPTY = 0.95  # of the validation utterances, decoded as no text at all

Line = Mapping[str, Any]


def find_advice(train_lines: Sequence[Line], valid_lines: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Yields a short name and a line of advice for each problem.

    The arguments are the "train" lines of `metrics.jsonl` and the "valid" lines of one set, oldest first.
    """
    data_wait = _recent_minimum(train_lines, "data_wait")
    if data_wait > _MAX_DATA_WAIT:
        remedy = "Raise data.workers, or run `accel-asr pack`."
        yield "data", f"{data_wait:.0%} of the time is spent waiting for data. {remedy}"

    padding = _recent_minimum(train_lines, "padding")
    if padding > _MAX_PADDING:
        remedy = 'Lower data.batch_seconds or data.batch_size; for Whisper, set model.window = "trimmed".'
        yield "padding", f"{padding:.0%} of each micro-batch is padding. {remedy}"

    if len(train_lines) >= RECENT_LINES:
        # A step is skipped if its loss or gradient is not finite. Each line counts the skips since the line before it,
        # so the first line only marks where the counted steps begin.
        first, *later = train_lines[-RECENT_LINES:]
        skipped = sum(line["skipped_steps"] for line in later)
        steps = later[-1]["step"] - first["step"]
        if skipped > max(_MAX_SKIPPED * steps, 1):  # a single skipped step is never reported
            yield "skips", f"{skipped} of {steps} steps were skipped. Lower optim.lr, or use bf16 in place of fp16."

    trained_validations = [line for line in valid_lines if line["step"] > 0]  # step 0 scores the model before training
    if _recent_minimum(trained_validations, "empty") > _MAX_EMPTY:
        yield "blanks", "The model writes only blanks. If that lasts, lower optim.lr or lengthen optim.warmup_steps."


def _recent_minimum(lines: Sequence[Line], field: str) -> float:
    """Returns the field's lowest value in the recent lines, or 0 while there are too few. A null counts as 0."""
    if len(lines) < RECENT_LINES:
        return 0.0
    return min(line[field] or 0 for line in lines[-RECENT_LINES:])

"""Writes the scores of validation and test sets to a run's terminal, metrics and hypotheses."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from accel_asr import scoring
from accel_asr.checkpoint.state import State
from accel_asr.inference.evaluator import EvaluationResult
from accel_asr.reporting.reporter import Reporter

# The `event` of a line in `metrics.jsonl`. "valid" and "average" are scores on a validation set: of the model
# in training, and of the averaged model. "base" and "test" are scores on a test set: before and after training.
ScoreEvent = Literal["valid", "average", "base", "test"]

_DIGEST_LENGTH = 16


def weight_fields(state: State) -> dict[str, Any]:
    """Returns the fields of a line that say which weights it scores."""
    return {"steps": state.weight_steps} | ({"base_weight": state.base_weight} if state.base_weight else {})


def report_scores(
    reporter: Reporter,
    event: ScoreEvent,
    step: int,
    results: Mapping[str, EvaluationResult],
    scored: State | None = None,
) -> None:
    """Writes one line for each set. `scored` is the state of the scored weights, if they were loaded from a folder.

    Call this only when all sets are decoded, so that an interrupted validation leaves no lines and can be repeated.
    """
    is_test = event in ("base", "test")
    for name, result in results.items():
        for failure in result.failures:
            reporter.warn(failure if is_test else f"Left out of this validation: {failure}")
        if is_test and result.failures:  # people quote test scores, so a partial one is not given
            reporter.warn(f'The test set "{name}" gets no score. Fix its audio, and run `accel-asr evaluate` on it.')
            continue

        fields: dict[str, Any] = {"set": name, **result.fields}
        # A `test` line is compared with a `base` line only if the set's content and the scoring code are the same.
        if is_test:
            fields["digest"] = result.corpus.digest[:_DIGEST_LENGTH]
            fields["scoring"] = scoring.VERSION
        if scored is not None:
            fields |= weight_fields(scored)
        reporter.event(event, step, fields)
        if event in ("valid", "test"):
            reporter.hypotheses(event, name, partial(result.hypothesis_rows, step))  # kept for `accel-asr report`

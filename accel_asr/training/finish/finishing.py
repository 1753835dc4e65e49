"""Finishes a run after its last step: averages the best checkpoints, chooses the result, and tests it.

The result is the average or the best checkpoint, whichever validates better. It is compared with the base,
which is the model before the first step.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from accel_asr.checkpoint import average
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.result import RunResult, find_result
from accel_asr.checkpoint.store import Warn, move_average_aside, rank_checkpoints
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.inference.evaluator import InterruptedByStop
from accel_asr.job import CheckpointSection
from accel_asr.job.values import byte_count
from accel_asr.models.resolution import decode_settings
from accel_asr.reporting.formatting import format_score
from accel_asr.reporting.reporter import Reporter
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.metrics import find_base_line, read_metrics
from accel_asr.training.checkpoint_scorer import CheckpointScorer
from accel_asr.training.finish.run_average import Average, validate_average, write_average
from accel_asr.training.scores_report import report_scores
from accel_asr.training.setup.data import RunData


def finish_run(scorer: CheckpointScorer, data: RunData, step: int, stop_monitor: StopMonitor) -> StopReason:
    """Averages, chooses the result and tests it. All ranks call this together.

    Returns `StopReason.NO`, or the reason for a stop that interrupted the work. `step` is the run's last step.
    """
    ranks = scorer.ranks
    reporter = scorer.reporter
    run = scorer.run_dir
    try:
        # The other ranks wait while one averages or verifies a large model, which must not count as a stall.
        with stop_monitor.stall_detection_paused():
            written = ranks.on_main(lambda: _write_average(run, scorer.job.checkpoint, step, reporter))
            if written is not None:
                _validate_average(written, scorer, data, step)
        # Decoding checks for a stop, and each check turns stall detection on again. So it needs a second pause.
        with stop_monitor.stall_detection_paused():
            result = ranks.on_main(lambda: find_result(run, reporter.warn))
            reporter.say(f"The result is {result.checkpoint.path}")
            if data.test:
                decode = decode_settings(scorer.job.decode, scorer.family)
                results = scorer.score(result.checkpoint, data.test, "test", decode)
                report_scores(reporter, "test", step, results, result.checkpoint.state.weight_steps)
    except InterruptedByStop:
        return stop_monitor.agreed_stop()

    if ranks.is_main:
        for line in _compare_with_base(result, run, step):
            reporter.say(line)
        if result.lost_to_base:  # it validates no better than the base
            advice = "`export` refuses the run. Try a lower optim.lr, or more data."
            reporter.warn(f"{result.lost_to_base_message} {advice}")
    return StopReason.NO


def _write_average(run: RunDir, settings: CheckpointSection, step: int, reporter: Reporter) -> Average | None:
    """Averages the best checkpoints, if any have scores. An earlier average of other checkpoints is moved aside."""
    checkpoints = _choose_checkpoints(run, settings, reporter.warn)
    steps = [checkpoint.state.step for checkpoint in checkpoints]
    is_up_to_date = bool(steps) and average.is_average_of(run.average, steps)
    if not is_up_to_date and (message := move_average_aside(run, step)):
        reporter.say(message)
    if not checkpoints:
        return None
    # The last argument is the flag `--base`, which would say where the checkpoints' frozen tensors have moved.
    written = write_average(checkpoints, settings.metric, run.average, byte_count(settings.max_shard_size), None)
    reporter.say(written.describe())
    return written


def _choose_checkpoints(run: RunDir, settings: CheckpointSection, warn: Warn) -> list[Checkpoint]:
    """Returns the checkpoints to average. There are none if averaging is off, or if none has a score to rank it by."""
    count = settings.average_best
    if settings.keep_best > 0:  # only this many of the best are sure to be on disk
        count = min(count, settings.keep_best)
    if count == 0 or not rank_checkpoints(comparable_checkpoints(run, warn), settings.metric):
        return []
    return average.choose_checkpoints(run, count, settings.metric, warn)


def _validate_average(written: Average, scorer: CheckpointScorer, data: RunData, step: int) -> None:
    state = written.checkpoint.state
    # These same weights may have been validated before. A resume removes the `average` lines that follow its checkpoint
    # from the metrics, so they are written again from the stored scores.
    if not state.validation_due:
        for line in state.validations:
            scorer.reporter.event("average", step, {**line, "steps": state.averaged})
        return
    # The average will be compared with the checkpoints on the first validation set. If that set has changed since the
    # checkpoints were scored, the comparison would be unfair, so the average is not scored.
    name = next(iter(data.valid), "")
    key = f"valid/{name}"
    if written.was_ranked_on(name, data.digests.get(key), data.audio_digests.get(key)):
        validate_average(written, scorer, data.valid, step)


def _compare_with_base(result: RunResult, run: RunDir, step: int) -> Iterator[str]:
    """Yields a sentence for the validation set, and one for each test set that the base was scored on."""
    state = result.checkpoint.state
    yield from _describe_change("Validation", result.metric, state.first_scores, state.scores)
    lines = read_metrics(run)
    for line in lines:
        if line["event"] == "test" and line["step"] == step and (base_line := find_base_line(line, lines)):
            title = "The test" if line["set"] == "test" else f"The test set {line['set']}"
            yield from _describe_change(title, result.metric, base_line, line)


def _describe_change(title: str, metric: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yields one sentence that compares the two scores, or none if the result has no score."""
    if after.get(metric) is None:
        return
    final_score = format_score(metric, after[metric])
    if before.get(metric) is None:
        yield f"It validates at {final_score}."
    else:
        yield f"{title} went from {format_score(metric, before[metric])} at the start to {final_score} in the result."

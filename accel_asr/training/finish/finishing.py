"""Finishes a run after its last step: averages the best checkpoints, blends them, chooses the result, and tests it.

The base is the model before the first step. A fine-tune's average is blended with it, and the result is compared
with it.
"""

from collections.abc import Mapping

from accel_asr.checkpoint import average
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.result import find_result
from accel_asr.checkpoint.store import Warn, move_average_aside, rank_checkpoints
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.inference.evaluator import InterruptedByStop
from accel_asr.job import CheckpointSection
from accel_asr.job.values import byte_count
from accel_asr.models.resolution import decode_settings
from accel_asr.reporting.comparison import compare_with_base
from accel_asr.reporting.reporter import Reporter
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.checkpoint_scorer import CheckpointScorer
from accel_asr.training.finish.run_average import Average, read_validation_keys, validate_average, was_ranked_on
from accel_asr.training.finish.run_blend import Blender, open_base_if_possible
from accel_asr.training.scores_report import report_scores, weight_fields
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
            _blend_and_validate(written, scorer, _comparable_sets(written, data), step, stop_monitor)
        # Decoding checks for a stop, and each check turns stall detection on again. So each stage needs its own pause.
        with stop_monitor.stall_detection_paused():
            result = ranks.on_main(lambda: find_result(run, reporter.warn))
            reporter.say(f"The result is {result.checkpoint.path}")
            if data.test:
                decode = decode_settings(scorer.job.decode, scorer.family)
                results = scorer.score(result.checkpoint, data.test, "test", decode)
                report_scores(reporter, "test", step, results, result.checkpoint.state)
    except InterruptedByStop:
        return stop_monitor.agreed_stop()

    if ranks.is_main:
        for line in compare_with_base(result.checkpoint, result.metric, "the result"):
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
    metric = settings.metric if checkpoints[0].state.scores else None
    shard_bytes = byte_count(settings.max_shard_size)
    finished = average.find_finished_blend(run.average, checkpoints, settings.base_weight)
    validation_keys = read_validation_keys(checkpoints)
    checkpoint = finished or average.write_average(checkpoints, run.average, shard_bytes, base=None)
    written = Average(checkpoint, metric, validation_keys, checkpoints[0])
    reporter.say(written.describe())
    return written


def _choose_checkpoints(run: RunDir, settings: CheckpointSection, warn: Warn) -> list[Checkpoint]:
    """Returns the checkpoints to average. There are none if averaging is off, or if none has a score to rank it by.

    In those two cases, a number in `base_weight` still blends the one checkpoint that would be the result.
    """
    count = settings.average_best
    if settings.keep_best > 0:  # only this many of the best are sure to be on disk
        count = min(count, settings.keep_best)
    is_ranked = bool(rank_checkpoints(comparable_checkpoints(run, warn), settings.metric))
    if count == 0 or not is_ranked:
        if settings.base_weight in ("auto", 0):
            return []
        count = 1
    return average.choose_checkpoints(run, count, settings.metric if is_ranked else None, warn)


def _comparable_sets(written: Average, data: RunData) -> Mapping[str, Corpus]:
    """Returns the validation sets, or none if the first has changed since the checkpoints were scored on it."""
    name = next(iter(data.valid), "")
    key = f"valid/{name}"
    is_unchanged = was_ranked_on(written.checkpoint.state, name, data.digests.get(key), data.audio_digests.get(key))
    return data.valid if is_unchanged else {}


def _blend_and_validate(
    written: Average, scorer: CheckpointScorer, sets: Mapping[str, Corpus], step: int, stop_monitor: StopMonitor
) -> None:
    state = written.checkpoint.state
    weight = scorer.job.checkpoint.base_weight
    with stop_monitor.stall_detection_paused():
        base = None
        if state.blend is None and (sets or weight != "auto"):
            base = open_base_if_possible(scorer, state, weight)
        if base is None:
            _validate_average(written, scorer, sets, step)
            return
        blender = Blender(written, base, scorer, sets)
        chosen = blender.choose(weight, may_take_best_alone=True)
    with stop_monitor.stall_detection_paused():
        blender.write(chosen, step)


def _validate_average(written: Average, scorer: CheckpointScorer, sets: Mapping[str, Corpus], step: int) -> None:
    state = written.checkpoint.state
    # These same weights may have been validated before. A resume removes the `average` lines that follow its checkpoint
    # from the metrics, so they are written again from the stored scores.
    if not state.validation_due:
        for line in state.validations:
            scorer.reporter.event("average", step, line | weight_fields(state))
    elif sets:
        validate_average(written, scorer, sets, step)

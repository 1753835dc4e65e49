"""Does the work of the `average-best` command: it averages a run's checkpoints, blends and validates the average.

The run may be training meanwhile, and may prune a checkpoint at any moment. So its folder is read with retries.

A run's result is the model that other commands load when they are given the run's folder. It is the run's average or
its best checkpoint, whichever validates better, so a new average can change it.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from accel_asr import scoring
from accel_asr.checkpoint import average
from accel_asr.checkpoint.blend import BaseWeights
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.lookup import find_run
from accel_asr.checkpoint.result import RunResult, find_result
from accel_asr.checkpoint.state import State
from accel_asr.checkpoint.store import (
    Warn,
    find_job_file,
    ignore_warning,
    move_average_aside,
    read_checkpoint_settings,
    retry_if_pruned,
)
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.sampling.selection import read_validation_rows
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError, UserError
from accel_asr.inference.recognizer import with_cpu_batch_limit
from accel_asr.job import CheckpointSection, Job
from accel_asr.job.placeholder import DEVICE, device_setting
from accel_asr.job.schema import BaseWeight
from accel_asr.job.source import JobSource, parse_override
from accel_asr.job.values import absolute, byte_count, match_keyword
from accel_asr.models.biasing.options import job_without_biasing
from accel_asr.models.migration import migrate
from accel_asr.models.resolution import family_of, restore_assets
from accel_asr.reporting.comparison import compare_with_base
from accel_asr.reporting.formatting import format_scores
from accel_asr.reporting.reporter import Reporter, TerminalReporter
from accel_asr.run_dir import consent, lock, outputs, stored_job
from accel_asr.run_dir.indexes import read_index_names
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.checkpoint_scorer import CheckpointScorer
from accel_asr.training.finish.run_average import Average, read_validation_keys, validate_average, was_ranked_on
from accel_asr.training.finish.run_blend import Blender, open_base, open_base_if_possible
from accel_asr.training.resume.reading_changes import READING_VERSION, describe_reread_rows
from accel_asr.utils.text import format_count

_DEFAULT_COUNT = 5  # for a run whose job turns averaging off
_SETTABLE_KEYS = (*consent.FOR_THE_RUN, DEVICE, "data.batch_seconds", "data.batch_size", "data.cache_dir")


@dataclass(frozen=True)
class AverageRequest:
    """The arguments of `average-best`. None stands for the default."""

    run: Path  # a run's folder, or its job file
    count: int | None  # how many checkpoints to average
    metric: str | None  # the validation score that chooses them
    last: bool  # whether to take the latest checkpoints, and not the best
    target: Path | None  # the folder to write; by default it is the run's own `average` folder
    base: Path | None  # the new place of the frozen tensors that the checkpoints leave out, if they have moved
    overrides: Sequence[str]  # the values of `--set`
    base_weight: BaseWeight | None = None  # the share of the model before the first step; by default the job's

    @property
    def device(self) -> str:
        """The device to validate on. A run that is training needs all of its GPU, so the default is then the CPU."""
        default = "cpu" if lock.is_live(find_run(self.run)) else "auto"
        return device_setting([f"{DEVICE}={default}", *self.overrides])

    @property
    def may_take_best_alone(self) -> bool:
        """Whether "auto" may blend the best checkpoint in place of a worse average, as it does at the end of a run."""
        return not (self.count or self.last or self.metric or self.target)

    @property
    def absolute_base(self) -> Path | None:
        return absolute(self.base) if self.base else None


def parse_base_weight(value: str | float | None) -> BaseWeight | None:
    """Returns the value of `--base-weight` as a number or "auto", or None if it was not given."""
    if value is None:
        return None
    if str(value).lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise UserError(f'--base-weight takes a number from 0 to 1, or auto, and not "{value}".')


def run_average_best(request: AverageRequest, warn: Warn) -> str:
    """Writes and validates the average, and returns the text to show.

    Under a launcher, every rank must call this. Only the main rank gets the text.
    """
    with closing(Ranks(request.device)) as ranks:
        summary = _average_on_ranks(request, ranks, warn)
    return summary if ranks.is_main else ""


def _average_on_ranks(request: AverageRequest, ranks: Ranks, warn: Warn) -> str:
    _refuse_ineffective_arguments(request)
    run = find_run(request.run)
    finisher = _Finisher(request, run, ranks, warn)
    weight = request.base_weight
    base = None
    if weight is None:
        weight = ranks.on_main(lambda: retry_if_pruned(run, lambda: _read_stored_base_weight(run)))
        if weight == "auto" and request.target is not None:  # the job's "auto" is for the run's result only
            weight = 0.0
    elif weight != 0:  # a blend that was asked for is refused before anything is written, if it cannot be made
        base = finisher.require_base(weight)
    written = ranks.on_main(lambda: _write(run, request, weight, warn))
    checkpoint = written.checkpoint
    if checkpoint.state.blend is None:  # otherwise this same blend was there already
        try:
            checkpoint = finisher.blend_and_validate(written, weight, base)
        except RunError as error:
            if base is not None:
                raise
            if ranks.is_main:
                warn(f"The average is not validated, so it is not the run's result. {error}")

    lines = [written.describe()]
    if checkpoint.state.blend:
        metric = retry_if_pruned(run, lambda: read_checkpoint_settings(run)).metric
        lines += compare_with_base(checkpoint, metric, "the blend" if checkpoint.state.base_weight else "the average")
    elif checkpoint.state.scores:
        lines.append(f"It validates at {format_scores(checkpoint.state.scores)}")
    result = ranks.on_main(lambda: retry_if_pruned(run, lambda: _peek_at_result(run)))
    lines.append(f"The run's result is {result.checkpoint.path}")
    if result.lost_to_base:  # it validates no better than the model did before training
        lines.append(result.lost_to_base_message)
    return "\n".join(lines)


def _refuse_ineffective_arguments(request: AverageRequest) -> None:
    if request.last and request.metric:
        raise UserError("--last takes the latest checkpoints, so --metric has no effect. Give one of the two.")
    for key, _ in map(parse_override, request.overrides):
        if key not in _SETTABLE_KEYS:
            raise UserError(f"--set {key} has no effect on averaging. You can set {', '.join(_SETTABLE_KEYS)}.")


def _peek_at_result(run: RunDir) -> RunResult:
    """Returns the run's result without verifying its tensors, which would read them all."""
    return find_result(run, ignore_warning, verify=False)


def _read_stored_base_weight(run: RunDir) -> BaseWeight:
    return migrate(JobSource(find_job_file(run))).section("checkpoint", CheckpointSection).base_weight


def _write(run: RunDir, request: AverageRequest, weight: BaseWeight, warn: Warn) -> Average:
    """Chooses the checkpoints, and writes their average. Only the main rank runs this."""
    # This raises unless the folder is free, or holds only an earlier average, which may be replaced.
    target = outputs.claim_folder(request.target or run.average, average.unchanged_files, average_of=run).path
    settings = retry_if_pruned(run, lambda: read_checkpoint_settings(run))
    count = request.count or settings.average_best or _DEFAULT_COUNT
    metric = None
    if not request.last:
        metric = match_keyword(request.metric, (*scoring.RATES, "loss", "acc")) or settings.metric

    def choose_and_write() -> Average:
        checkpoints = average.choose_checkpoints(run, count, metric, warn)
        finished = None if request.base else average.find_finished_blend(target, checkpoints, weight)
        if finished and finished.state.averaged != finished.state.considered_steps and not request.may_take_best_alone:
            finished = None
        if finished is None and target == run.average.resolve():
            _move_result_aside(run, checkpoints, warn)
        shard_bytes = byte_count(settings.max_shard_size)
        validation_keys = read_validation_keys(checkpoints)
        checkpoint = finished or average.write_average(checkpoints, target, shard_bytes, request.absolute_base)
        return Average(checkpoint, metric, validation_keys, checkpoints[0])

    written = retry_if_pruned(run, choose_and_write)
    averaged_count = len(written.checkpoint.state.considered_steps)
    if request.count and averaged_count < request.count:
        available = format_count(averaged_count, "checkpoint")
        warn(f"-n is {request.count}, but the run has only {available} to choose from.")
    return written


def _move_result_aside(run: RunDir, checkpoints: Sequence[Checkpoint], warn: Warn) -> None:
    """Moves an earlier average out of the way if it is the run's result, so that the new one does not overwrite it.

    The new average may turn out worse, and the checkpoints of the earlier one may have been pruned.
    A plain average of the same checkpoints is not moved. Nor is a symbolic link: the new average is written to
    the link's target, so moving the link would save nothing, and would leave the run without its `average`.
    """
    state = _peek_at_result(run).checkpoint.state
    new_steps = sorted(checkpoint.state.step for checkpoint in checkpoints)
    would_be_lost = state.averaged != new_steps or state.base_weight > 0
    if state.averaged and would_be_lost and not run.average.is_symlink():
        warn(f"{move_average_aside(run, state.step)}. It was the run's result.")


@dataclass(frozen=True)
class _Finisher:
    """The parts of the command that need the run's job and its model. All ranks call each method together."""

    request: AverageRequest
    run: RunDir
    ranks: Ranks
    warn: Warn

    def _open_scorer(self, checkpoint: Checkpoint) -> CheckpointScorer:
        overrides = self.request.overrides
        job = with_cpu_batch_limit(_read_job(self.run, checkpoint, overrides), self.ranks, overrides)
        job = job_without_biasing(job)  # this command only validates
        family = family_of(job)
        restore_assets(family, checkpoint.assets, job)
        reporter = TerminalReporter(self.warn) if self.ranks.is_main else Reporter()  # neither writes to the run's logs
        return CheckpointScorer(job, family, self.ranks, reporter, base_path=self.request.absolute_base)

    def _read_sets(self, state: State, job: Job) -> dict[str, Corpus]:
        return _read_unchanged_validation_sets(state, job, Indexer(self.ranks, job.data, read_index_names(self.run)))

    def require_base(self, weight: BaseWeight) -> BaseWeights:
        """Returns the weights to blend with, or raises if `--base-weight` cannot be followed."""
        (newest,) = self.ranks.on_main(
            lambda: retry_if_pruned(self.run, lambda: average.choose_checkpoints(self.run, 1, None, ignore_warning))
        )
        scorer = self._open_scorer(newest)
        if any(name.startswith("valid/") for name in newest.state.data):
            self._read_sets(newest.state, scorer.job)  # raises if they are gone or have changed
        elif weight == "auto":
            raise UserError("--base-weight auto chooses on the validation sets, and the run has none. Give a number.")
        base = open_base(scorer, newest.state)
        if base.is_empty:
            raise UserError("--base-weight has nothing to blend with: all that the run trains began at random.")
        return base

    def blend_and_validate(self, written: Average, weight: BaseWeight, base: BaseWeights | None) -> Checkpoint:
        """Returns the finished average. `base` is None unless `--base-weight` asked for a blend."""
        checkpoint = written.checkpoint
        state = checkpoint.state
        has_validation = state.validation_due or bool(state.scores)
        may_blend = weight != 0 and (has_validation or weight != "auto")
        if not (state.validation_due or may_blend):  # no validation is due if this same average has scores
            return checkpoint
        scorer = self._open_scorer(checkpoint)
        if base is None and may_blend:
            base = open_base_if_possible(scorer, state, weight)
        if base is None and not state.validation_due:
            return checkpoint
        sets = self._read_sets(state, scorer.job) if has_validation else {}
        if base is None:
            return validate_average(written, scorer, sets, state.step)
        blender = Blender(written, base, scorer, sets)
        return blender.write(blender.choose(weight, self.request.may_take_best_alone), state.step)


def _read_job(run: RunDir, checkpoint: Checkpoint, overrides: Sequence[str]) -> Job:
    """Returns the run's job with the overrides applied. If the run has lost that file, the checkpoint's copy serves."""
    replacement_text = None if run.job_file.exists() else checkpoint.job_text
    job = stored_job.read_stored_job(run.job_file, replacement_text, run, overrides)
    return stored_job.with_overrides(job, run.job_file, overrides)


def _read_unchanged_validation_sets(state: State, job: Job, indexer: Indexer) -> dict[str, Corpus]:
    """Returns the validation sets. It raises if the first set has changed since the checkpoints were scored on it."""
    rows = read_validation_rows(job.data, indexer)
    sets = {name: Corpus.of(set_rows) for name, set_rows in rows.items()}
    name = next(iter(sets), None)
    if name is None or not was_ranked_on(state, name, sets[name].digest, rows[name].audio_digest):
        raise UserError("The validation data has changed since its checkpoints were scored.")
    # An earlier release may have decoded the same audio files to other samples. The digests, which are hashes of the
    # set, cannot show that.
    if state.reading != READING_VERSION:
        lines = describe_reread_rows(rows[name], has_other_digest=False, is_training=False)
        if lines:
            raise UserError("\n  ".join(["Some validation rows are read differently since they were scored:", *lines]))
    return sets

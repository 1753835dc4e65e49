"""Writing a run's average and validating it, at the end of training and for `average-best`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accel_asr import scoring
from accel_asr.checkpoint import average
from accel_asr.checkpoint.comparable import comparable_checkpoints, without_rates
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.lookup import find_run
from accel_asr.checkpoint.result import find_result
from accel_asr.checkpoint.state import Validation
from accel_asr.checkpoint.store import (
    Warn,
    move_average_aside,
    rank_checkpoints,
    read_checkpoint_settings,
    retry_if_pruned,
    skip_damaged,
)
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.indexer import Indexer
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import RunError, UserError
from accel_asr.inference.evaluator import Evaluator, score_sets
from accel_asr.inference.loading import load_model
from accel_asr.inference.recognizer import within_host_memory
from accel_asr.job import Job
from accel_asr.job.placeholder import DEVICE, device_setting
from accel_asr.job.source import JobSource, parse_override
from accel_asr.job.values import absolute, byte_count, match_keyword
from accel_asr.models.family import Family
from accel_asr.models.registry import decode_settings, family_of, restore_assets
from accel_asr.reporting.reporter import Reporter, WarningReporter
from accel_asr.reporting.terminal import format_scores
from accel_asr.run_dir import consent, lock, outputs, stored_job
from accel_asr.run_dir.indexes import read_index_names
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.finish.base_scores import validate_base
from accel_asr.training.resume.reading_changes import READING_VERSION, revisions_in
from accel_asr.training.setup.data import validation_rows
from accel_asr.utils.text import format_count, format_list

_DEFAULT_COUNT = 5
_SETTABLE = (*consent.FOR_THE_RUN, DEVICE, "data.batch_seconds", "data.batch_size", "data.cache_dir")


@dataclass(frozen=True)
class Averaged:
    checkpoint: Checkpoint
    metric: str | None  # that chose its parts; None for the last
    scoring: Mapping[str, str]  # the keys of [decode] that its parts were validated with

    def __str__(self) -> str:
        steps = self.checkpoint.state.averaged
        which = f"best by {self.metric}" if self.metric else "last"
        return f"Averaged the {len(steps)} {which} (steps {format_list(steps, 20)}) into {self.checkpoint.path}"


def write(
    chosen: Sequence[Checkpoint], metric: str | None, target: Path, shard_bytes: int, base: Path | None
) -> Averaged:
    newest = max(chosen, key=lambda checkpoint: checkpoint.state.step)
    decode = JobSource(newest.job_file).table["decode"]
    how = {name: decode[name] for name in ("valid_method", "normalize") if name in decode}
    return Averaged(average.write_average(chosen, target, shard_bytes, base), metric, how)


def validate(
    averaged: Averaged,
    run: RunDir,
    job: Job,
    family: Family,
    sets: Mapping[str, Corpus],
    ranks: Ranks,
    reporter: Reporter,
    step: int,
    should_stop: Callable[[], object] = bool,
    base: Path | None = None,
) -> Checkpoint:
    """Scores it as its parts were scored, and stores the scores in it.

    If an older scoring ranked the run, the best checkpoint and the base are scored again for the comparison.
    """
    checkpoint, precision = averaged.checkpoint, DecodingPrecision.of(job, ranks.device)
    model = load_model(family, checkpoint, base, ranks.device, precision)
    decode = decode_settings(job.decode.model_copy(update=averaged.scoring), family, validating=True)
    evaluator = Evaluator(family, job.data, decode, ranks, half_type=precision.half_type)
    results = score_sets(
        evaluator, model, sets, should_stop, reporter, "average", step, steps=checkpoint.state.averaged
    )
    del model
    state = checkpoint.state.model_copy()
    state.validations = [{"set": name, **result.fields} for name, result in results.items()]
    state.scores = next(iter(results.values())).scores
    best, is_outdated = ranks.on_main(lambda: _best_checkpoint(run))
    if is_outdated:
        state.first_scores = without_rates(state.first_scores)
    if is_outdated and best:
        corpus = next(iter(sets.values()))
        reporter.warn(
            "An earlier release scored the checkpoints, and scoring has changed since. "
            f"So the best one, {best.path.name}, is validated again, to compare the average with."
        )
        scores = evaluator.run(load_model(family, best, base, ranks.device, precision), corpus, should_stop).scores
        state.best_checkpoint = Validation(step=best.state.step, scores=scores)
        if state.first_scores:
            state.first_scores = validate_base(
                job.model_copy(update={"decode": decode}), family, corpus, ranks, reporter
            )
    return ranks.on_main(lambda: average.record_validation(checkpoint, state))


def _best_checkpoint(run: RunDir) -> tuple[Checkpoint | None, bool]:
    """The best checkpoint if an error rate ranks them, and whether an older scoring made the run's ranking."""
    checkpoints = retry_if_pruned(run, lambda: comparable_checkpoints(run, lambda _: None))
    if not checkpoints or checkpoints[0].state.scoring == scoring.VERSION:
        return None, False
    metric = read_checkpoint_settings(run).metric
    candidates = rank_checkpoints(checkpoints, metric) if metric in scoring.RATES else []
    return next(skip_damaged(candidates, lambda _: None), None), True


def has_the_same_validation_set(checkpoint: Checkpoint, name: str, digest: str, audio_digest: str) -> bool:
    state = checkpoint.state
    return state.data.get(f"valid/{name}") == digest and state.audio.get(f"valid/{name}") in (None, audio_digest)


@dataclass(frozen=True)
class Request:
    """The arguments of `average-best`."""

    run: Path
    count: int | None
    metric: str | None
    last: bool
    target: Path | None
    base: Path | None
    overrides: Sequence[str]

    @property
    def device(self) -> str:
        """A live run needs all of its GPU, so its average is validated on the CPU."""
        is_live = lock.is_live(find_run(self.run))
        return device_setting([f"{DEVICE}={'cpu' if is_live else 'auto'}", *self.overrides])


def average_best(request: Request, ranks: Ranks, warn: Warn) -> str:
    """Returns what was done, in words."""
    if request.last and request.metric:
        raise UserError("--last takes the latest checkpoints, so --metric has no effect. Give one of the two.")
    for key, _ in map(parse_override, request.overrides):
        if key not in _SETTABLE:
            raise UserError(f"--set {key} has no effect on averaging. You can set {format_list(_SETTABLE, 12)}.")
    run, base = find_run(request.run), request.base and absolute(request.base)
    request = replace(request, run=run.path, base=base)
    averaged = ranks.on_main(lambda: _write_as_asked(request, warn))
    checkpoint, lines = averaged.checkpoint, [str(averaged)]
    if checkpoint.state.validation_due:
        try:
            checkpoint = _validate_with_the_stored_job(averaged, request, ranks, warn)
        except RunError as error:
            if ranks.is_main:
                warn(f"The average is not validated, so the run does not stand for it. {error}")
    if checkpoint.state.scores:
        lines.append(f"It validates at {format_scores(checkpoint.state.scores)}")
    result = ranks.on_main(lambda: retry_if_pruned(run, lambda: find_result(run, lambda _: None, verify=False)))
    lines.append(f"The run's result is {result.checkpoint.path}")
    return "\n".join([*lines, result.lost_to_base_message] if result.lost_to_base else lines)


def _write_as_asked(request: Request, warn: Warn) -> Averaged:
    run, count = RunDir(request.run), request.count
    target = outputs.claim_folder(request.target or run.average, average.unchanged_files, average_of=run).path
    settings = retry_if_pruned(run, lambda: read_checkpoint_settings(run))
    metric = None if request.last else match_keyword(request.metric, (*scoring.RATES, "loss", "acc")) or settings.metric

    def choose_and_write() -> Averaged:
        chosen = average.choose_checkpoints(run, count or settings.average_best or _DEFAULT_COUNT, metric, warn)
        if target == run.average.resolve():
            _keep_the_result(run, [checkpoint.state.step for checkpoint in chosen], warn)
        return write(chosen, metric, target, byte_count(settings.max_shard_size), request.base)

    averaged = retry_if_pruned(run, choose_and_write)
    if count and (found := len(averaged.checkpoint.state.averaged)) < count:
        warn(f"-n is {count}, but the run has only {format_count(found, 'checkpoint')} to choose from.")
    return averaged


def _keep_the_result(run: RunDir, steps: list[int], warn: Warn) -> None:
    """The new average may be worse than one that is the run's result, whose checkpoints may since be pruned."""
    state = find_result(run, lambda _: None, verify=False).checkpoint.state
    if state.averaged and state.averaged != sorted(steps) and not run.average.is_symlink():
        warn(f"{move_average_aside(run, state.step)}. It was the run's result.")


def _validate_with_the_stored_job(averaged: Averaged, request: Request, ranks: Ranks, warn: Warn) -> Checkpoint:
    run = RunDir(request.run)
    checkpoint, path = averaged.checkpoint, run.job_file
    text = None if path.exists() else checkpoint.job_text
    job = stored_job.with_overrides(
        stored_job.read_stored_job(path, text, run, request.overrides), path, request.overrides
    )
    job = within_host_memory(job, ranks, request.overrides)
    family = family_of(job)
    restore_assets(family, checkpoint.assets, job)
    rows = validation_rows(job.data, Indexer(ranks, job.data, read_index_names(run)))
    sets = {name: Corpus.of(one) for name, one in rows.items()}
    name = next(iter(sets), None)
    if name is None or not has_the_same_validation_set(checkpoint, name, sets[name].digest, rows[name].audio_digest):
        raise UserError("The validation data has changed since its checkpoints were scored.")
    if checkpoint.state.reading != READING_VERSION and (revised := list(revisions_in(rows[name], False, False))):
        raise UserError("\n  ".join(["Some validation rows are read differently since they were scored:", *revised]))
    reporter = WarningReporter(warn) if ranks.is_main else Reporter()
    return validate(averaged, run, job, family, sets, ranks, reporter, checkpoint.state.step, base=request.base)

"""Carrying a checkpoint's state over to other hardware, other settings or other data."""

from collections.abc import Collection, Mapping

from accel_asr.checkpoint.ranking import is_out_of_patience
from accel_asr.checkpoint.state import State
from accel_asr.data.sampling.plan import StepShape
from accel_asr.errors import UserError
from accel_asr.job import Job, TrainSection
from accel_asr.job.changes import flat_settings as settings_of
from accel_asr.run_dir.consent import resume_command
from accel_asr.training.resume.reading_changes import READING_VERSION
from accel_asr.training.setup.data import Data, settled
from accel_asr.utils.text import format_count, format_list

_PLAN_KEYS = ("data.batch_seconds", "data.batch_size", "data.slices", "data.train", "augment.speeds", "augment.enabled")
_SELECTION_KEYS = (
    "data.min_seconds",
    "data.max_seconds",
    "data.hold_out",
    "data.hold_out_by",
    "data.trust_duration",
    "data.allow_overlap",
    "data.find_speech",
)
_SCORING_KEYS = ("decode.valid_method", "decode.normalize")


def step_shape(
    settings: TrainSection, state: State, changed: Collection[str], world_size: int
) -> tuple[StepShape, str]:
    """The step's size on this many ranks, and a warning if it cannot be the run's. Records the size in the state."""
    if settings.batches_per_step is not None:
        state.batches_per_step = settings.batches_per_step
    elif state.step == 0 or {"train.accumulate", "train.batches_per_step"} & set(changed):
        state.batches_per_step = (settings.accumulate or 1) * world_size
    if state.step == 0:
        state.schedule_batches_per_step = state.batches_per_step
    wanted = state.batches_per_step
    if wanted % world_size == 0:
        return StepShape(wanted, world_size), ""
    cannot = f"{format_count(world_size, 'rank')} cannot share a step of {format_count(wanted, 'micro-batch')} evenly"
    if settings.batches_per_step is not None:
        shape = StepShape(wanted, world_size)
        return shape, f"{cannot}, so each step wastes {format_count(shape.slots - wanted, 'pass')} on fillers."
    shape = StepShape(max(round(wanted / world_size), 1) * world_size, world_size)
    return shape, (
        f"{cannot}, so the step's size is now {shape.batches} and the run will differ from an unbroken one. "
        f"To keep the size at the cost of idle passes, add --set train.batches_per_step={wanted}."
    )


def adopt_data(
    job: Job, data: Data, state: State, changed: Collection[str], allow_change: bool, revised: Mapping[str, list[str]]
) -> list[str]:
    """Fit the state to the data, or refuse data that is not the checkpoint's. Returns what to warn of.

    `revised` names, for each set, the rows that an earlier release read differently.
    """
    old, new, warnings = _with_audio(state.data, state.audio), _with_audio(data.digests, data.audio_digests), []
    if not state.audio:  # the checkpoint does not say what its audio was
        new = data.digests
    if state.step:
        reordered = _training_changes(job, old, new, changed)
        reranked = old.get(_ranking_set(old)) not in (None, new.get(_ranking_set(new)))
        reranked |= _ranking_set(old) in revised
        if (reordered or reranked or "train" in revised) and not allow_change:
            raise UserError(_refusal(job, reordered, reranked, revised))
        warnings += [_revisions(revised)] if revised else []
        if reordered:
            warnings.append(f"{' and '.join(reordered)} changed, so {_restart_epoch(state, len(data.plan))}.")
        # Without its ranking, a run that patience has ended would go on.
        has_ended = is_out_of_patience(state.history, settled(job, data).checkpoint.metric, job.train.patience)
        has_scores = bool(state.history or state.first_scores)
        if reranked or (has_scores and set(_SCORING_KEYS) & set(changed) and not has_ended):
            restart_ranking(state)
            state.first_scores = {}
            warnings.append("Validation changed, so the ranking starts afresh. Earlier checkpoints are left alone.")
        for name in sorted(old.keys() & new.keys() - {"train", "plan", _ranking_set(old)}):
            if old[name] != new[name]:
                warnings.append(f"The {' set '.join(name.split('/', 1))} changed since the checkpoint.")
    state.data, state.audio, state.epoch_batches = data.digests, data.audio_digests, len(data.plan)
    state.reading = READING_VERSION
    return warnings


def _revisions(revised: Mapping[str, list[str]]) -> str:
    lines = ["This release reads some rows differently from the one that made the checkpoint."]
    for name, rows in revised.items():
        lines += [f"In the {' set '.join(name.split('/', 1)) if name != 'train' else 'training data'}:"]
        lines += [f"  {row}" for row in rows]
    return "\n".join(lines)


def _with_audio(digests: Mapping[str, str], audio: Mapping[str, str]) -> dict[str, str]:
    return {name: digest + audio.get(name, "") for name, digest in digests.items()}


def restart_ranking(state: State) -> None:
    state.history, state.ranked_after, state.validation_due = [], state.step, False


def _ranking_set(digests: Mapping[str, str]) -> str:
    return next((name for name in digests if name.startswith("valid/")), "")


def _training_changes(job: Job, old: Mapping[str, str], new: Mapping[str, str], changed: Collection[str]) -> list[str]:
    changes = []
    if old["train"] != new["train"]:
        limits = [name for name in _SELECTION_KEYS if name in changed]
        changes.append(f"The training data ({format_list([*(one.path for one in job.data.corpora), *limits])})")
    if old["plan"] != new["plan"]:
        changes.append(format_list(name for name in _PLAN_KEYS if name in changed) or "The batch plan")
    return changes


def _restart_epoch(state: State, batches: int) -> str:
    if state.position == state.epoch_batches:
        state.position = batches
        return f"epoch {state.epoch + 1} is planned anew"
    state.position, state.epoch_totals, state.unreadable = 0, {}, 0
    return f"epoch {state.epoch} starts again"


def _refusal(job: Job, reordered: list[str], reranked: bool, revised: Mapping[str, list[str]]) -> str:
    faults, costs = [], []
    if reordered:
        faults.append(
            f"{' and '.join(reordered)} changed since the checkpoint, so its place in the epoch means nothing."
        )
        costs.append("the epoch")
    if reranked:
        manifest = next(iter(job.data.valid.values()), "held out" if job.data.hold_out else "now none")
        faults.append(f"The validation data ({manifest}) changed since the checkpoint, so scores would not compare.")
        costs.append("the ranking")
    restart = (
        f"keep the weights and restart {' and '.join(costs)}" if costs else "go on with the rows as they are read now"
    )
    command = f"accel-asr {resume_command(job.output_dir, settings_of(job))} --allow-data-change"
    if revised:
        return "\n".join([_revisions(revised), *faults, f"To {restart}: {command} (with the same --set, if any)"])
    return f"{' '.join(faults)} Undo the change, or {restart}: {command} (with the same --set, if any)"

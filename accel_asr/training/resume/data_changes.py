"""Compares a resumed run's data with its checkpoint's, and adapts the state to a change that the user allows.

A checkpoint stores a digest (a hash) of each set, under the keys "train", "valid/NAME" and "test/NAME". Under "plan"
it stores a digest of the batching settings. Two kinds of change matter:

- With other training rows or other batches, the position in the epoch is meaningless, so the epoch starts again.
- With another first validation set, new scores cannot be compared with old ones, so the ranking starts again.
  The ranking orders the checkpoints by their scores on that set, and decides which are kept and averaged.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from accel_asr.checkpoint.ranking import is_out_of_patience
from accel_asr.checkpoint.state import State
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.changes import flat_settings
from accel_asr.run_dir.consent import resume_command
from accel_asr.training.resume.reading_changes import READING_VERSION
from accel_asr.training.setup.data import RunData
from accel_asr.training.setup.plan import ranking_metric
from accel_asr.utils.text import format_list

# These two lists serve only the messages. If the resume has changed one of their keys, it is named as the likely cause.
_BATCHING_KEYS = (
    "data.batch_seconds",
    "data.batch_size",
    "data.slices",
    "data.train",
    "augment.speeds",
    "augment.enabled",
)
_SELECTION_KEYS = (
    "data.min_seconds",
    "data.max_seconds",
    "data.hold_out",
    "data.hold_out_by",
    "data.hold_out_order",
    "data.trust_duration",
    "data.allow_overlap",
    "data.find_speech",
)
# A change to one of these restarts the ranking. It is no change of data, so it needs no `--allow-data-change`.
_SCORING_KEYS = ("decode.valid_method", "decode.normalize")


@dataclass(frozen=True)
class DataChanges:
    """How the data differs from the checkpoint's. Nothing differs in a new run."""

    # What has changed in the training data or its batches, in words, such as "The training data (train.jsonl)".
    training_change: str = ""  # empty if nothing has
    has_new_ranking_set: bool = False  # whether the first validation set has changed
    has_new_scoring_keys: bool = False  # whether the resume has changed how validation decodes or normalises
    other_sets: tuple[str, ...] = ()  # the keys of the other sets, and of the noises and rooms, that have changed
    # For each set's key, message lines that name the rows which this release reads differently from an earlier one.
    reread_rows: Mapping[str, list[str]] = field(default_factory=dict)


def find_data_changes(
    job: Job, data: RunData, state: State, changed_keys: Collection[str], reread_rows: Mapping[str, list[str]]
) -> DataChanges:
    """Compares the data with the digests in the state. `changed_keys` differ between the job and the checkpoint's."""
    if state.step == 0:
        return DataChanges()
    old = _join_digests(state.data, state.audio)
    # An older checkpoint may hold no digests of its audio. Then only the rows can be compared.
    new = _join_digests(data.digests, data.audio_digests if state.audio else {})

    old_ranking_key = _ranking_key(old)
    # A run that had no validation set may gain one freely, since it has no old scores to compare with.
    is_ranking_set_replaced = old_ranking_key in old and old[old_ranking_key] != new.get(_ranking_key(new))
    other_keys = (old.keys() & new.keys()) - {"train", "plan", old_ranking_key}
    return DataChanges(
        training_change=_describe_training_changes(job, old, new, changed_keys),
        has_new_ranking_set=is_ranking_set_replaced or old_ranking_key in reread_rows,
        has_new_scoring_keys=any(key in changed_keys for key in _SCORING_KEYS),
        other_sets=tuple(key for key in sorted(other_keys) if old[key] != new[key]),
        reread_rows=reread_rows,
    )


def refuse_data_changes(job: Job, changes: DataChanges) -> None:
    """Raises `UserError` for the changes that need `--allow-data-change`."""
    if not (changes.training_change or changes.has_new_ranking_set or "train" in changes.reread_rows):
        return
    causes = []
    restarted = []
    if changes.training_change:
        subject = changes.training_change
        causes.append(f"{subject} changed since the checkpoint, so its place in the epoch means nothing.")
        restarted.append("the epoch")
    if changes.has_new_ranking_set:
        without_manifest = "held out" if job.data.hold_out else "now none"
        manifest = next(iter(job.data.valid.values()), without_manifest)
        causes.append(f"The validation data ({manifest}) changed since the checkpoint, so scores would not compare.")
        restarted.append("the ranking")

    if restarted:
        action = f"keep the weights and restart {' and '.join(restarted)}"
    else:
        action = "go on with the rows as they are read now"
    resume = resume_command(job.output_dir, flat_settings(job))
    advice = f"{action}: accel-asr {resume} --allow-data-change (with the same --set, if any)"
    if changes.reread_rows:  # the new release is the cause, so this message does not say "Undo the change"
        raise UserError("\n".join([_describe_reread_rows(changes.reread_rows), *causes, f"To {advice}"]))
    raise UserError(f"{' '.join(causes)} Undo the change, or {advice}")


def apply_data_changes(job: Job, data: RunData, state: State, changes: DataChanges) -> list[str]:
    """Restarts the epoch or the ranking as needed, and records the data in the state. Returns warnings."""
    warnings = []
    if changes.reread_rows:
        warnings.append(_describe_reread_rows(changes.reread_rows))
    if changes.training_change:
        consequence = _restart_epoch(state, len(data.batch_plan))
        warnings.append(f"{changes.training_change} changed, so {consequence}.")
    if changes.has_new_ranking_set or (changes.has_new_scoring_keys and _has_scores_to_discard(job, data, state)):
        restart_ranking(state)
        state.first_scores = {}  # the scores of the model before the first step
        warnings.append("Validation changed, so the ranking starts afresh. Earlier checkpoints are left alone.")
    warnings += [f"The {_set_title(key)} changed since the checkpoint." for key in changes.other_sets]

    state.data = data.digests
    state.audio = data.audio_digests
    state.epoch_batches = len(data.batch_plan)
    state.reading = READING_VERSION
    return warnings


def restart_ranking(state: State) -> None:
    """Forgets the validations so far. Earlier checkpoints are then neither ranked nor pruned."""
    state.history = []
    state.ranked_after = state.step
    state.validation_due = False


def _has_scores_to_discard(job: Job, data: RunData, state: State) -> bool:
    """Returns whether the run has validation scores that may be discarded.

    A run that early stopping has ended keeps its scores. They are the only sign that the run is over, so discarding
    them would make it train on.
    """
    if not (state.history or state.first_scores):
        return False
    return not is_out_of_patience(state.history, ranking_metric(job, data), job.train.patience)


def _restart_epoch(state: State, epoch_batches: int) -> str:
    """Moves the position to the start of the epoch, unless the epoch is complete. Returns words for the warning.

    `epoch_batches` is the number of micro-batches in an epoch of the new data. The state still has the old number.
    """
    if state.position == state.epoch_batches:
        state.position = epoch_batches  # so that the epoch still counts as complete
        return f"epoch {state.epoch + 1} is planned anew"
    state.position = 0
    state.epoch_totals = {}
    state.unreadable = 0
    return f"epoch {state.epoch} starts again"


def _join_digests(row_digests: Mapping[str, str], audio_digests: Mapping[str, str]) -> dict[str, str]:
    """Returns one string for each set, which changes if either its rows or its audio change."""
    return {key: digest + audio_digests.get(key, "") for key, digest in row_digests.items()}


def _ranking_key(digests: Mapping[str, str]) -> str:
    """Returns the key of the first validation set, or an empty string if there is none."""
    return next((key for key in digests if key.startswith("valid/")), "")


def _set_title(key: str) -> str:
    """Turns "train" into "training data", and "test/clean" into "test set clean"."""
    if key.startswith("augment."):
        return f"audio of {key}"
    return "training data" if key == "train" else key.replace("/", " set ", 1)


def _describe_training_changes(
    job: Job, old: Mapping[str, str], new: Mapping[str, str], changed_keys: Collection[str]
) -> str:
    subjects = []
    if old["train"] != new["train"]:
        manifests = [manifest.path for manifest in job.data.corpora]
        keys = [key for key in _SELECTION_KEYS if key in changed_keys]
        subjects.append(f"The training data ({format_list([*manifests, *keys])})")
    if old["plan"] != new["plan"]:
        keys = [key for key in _BATCHING_KEYS if key in changed_keys]
        subjects.append(format_list(keys) or "The batch plan")
    return " and ".join(subjects)


def _describe_reread_rows(reread_rows: Mapping[str, list[str]]) -> str:
    lines = ["This release reads some rows differently from the one that made the checkpoint."]
    for key, row_lines in reread_rows.items():
        lines.append(f"In the {_set_title(key)}:")
        lines += [f"  {line}" for line in row_lines]
    return "\n".join(lines)

"""A run's checkpoints, with only those scores that can be compared with each other."""

from accel_asr import scoring
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Scores, State
from accel_asr.checkpoint.store import Warn, checkpoints_in_ranking
from accel_asr.job.source import JobSource
from accel_asr.run_dir.hypotheses import Hypothesis, read_hypotheses
from accel_asr.run_dir.layout import RunDir


def comparable_checkpoints(run: RunDir, warn: Warn) -> list[Checkpoint]:
    """The checkpoints since the ranking last started, newest first. Outdated or false error rates are None."""
    checkpoints = checkpoints_in_ranking(run, warn)
    if not checkpoints:
        return []
    oldest_scoring = checkpoints[0].state.oldest_comparable_scoring
    if _has_false_rates(run, checkpoints[0]):
        oldest_scoring = scoring.VERSION
    return [
        _without_rates(checkpoint) if checkpoint.state.scoring < oldest_scoring else checkpoint
        for checkpoint in checkpoints
    ]


def without_rates(scores: Scores) -> Scores:
    return {name: None if name in scoring.RATES else value for name, value in scores.items()}


def latest_hypotheses(run: RunDir, state: State) -> list[Hypothesis]:
    """Those of the run's latest validation, on the set that ranks its checkpoints."""
    names = [name.removeprefix("valid/") for name in state.data if name.startswith("valid/")]
    return list(read_hypotheses(run, "valid", names[0])) if names else []


def _without_rates(checkpoint: Checkpoint) -> Checkpoint:
    state = checkpoint.state
    update = {"scores": without_rates(state.scores), "first_scores": without_rates(state.first_scores)}
    return Checkpoint(checkpoint.path, state.model_copy(update=update))


def _has_false_rates(run: RunDir, newest: Checkpoint) -> bool:
    """Scoring 1 divided by one where no reference had a word, so each such WER is a multiple of 100%."""
    state = newest.state
    if state.scoring > 1 or not state.history:
        return False
    if any((validation.scores.get("wer") or 0) % 100 for validation in state.history):
        return False
    references = [row.reference for row in latest_hypotheses(run, state)]
    if not references or not newest.job_file.exists():
        return False
    normalizer = JobSource(newest.job_file).table["decode"].get("normalize", "basic")
    return not scoring.has_words(references, normalizer)

"""Lists a run's checkpoints with only those scores that can be compared with each other.

The way that error rates are computed has a version (`scoring.VERSION`), and each checkpoint records the one that
scored it. A run that was resumed under a newer release can therefore hold error rates of two versions. "Rates" in this
file are the error rates WER, CER and MER.

A resume can also restart the ranking of the checkpoints, as it does when the validation data has changed. No score from
before that restart can be compared with a later one.
"""

from accel_asr import scoring
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Scores, State
from accel_asr.checkpoint.store import Warn, checkpoints_in_ranking
from accel_asr.job.source import JobSource
from accel_asr.run_dir.hypotheses import Hypothesis, read_hypotheses
from accel_asr.run_dir.layout import RunDir


def comparable_checkpoints(run: RunDir, warn: Warn) -> list[Checkpoint]:
    """Returns the checkpoints since the ranking last restarted, newest first.

    In the returned states, error rates that are outdated or meaningless are None. Nothing changes on disk.
    """
    checkpoints = checkpoints_in_ranking(run, warn)
    if not checkpoints:
        return []
    newest = checkpoints[0]
    # Error rates from a scoring version below `min_version` are dropped. Normally that limit is in the newest state,
    # where a resume has raised it if a change in scoring affects this run. Meaningless rates go even without a resume.
    min_version = scoring.VERSION if _has_meaningless_rates(run, newest) else newest.state.oldest_comparable_scoring
    return [
        _checkpoint_without_rates(checkpoint) if checkpoint.state.scoring < min_version else checkpoint
        for checkpoint in checkpoints
    ]


def without_rates(scores: Scores) -> Scores:
    """Returns the scores with None in place of WER, CER and MER."""
    return {name: None if name in scoring.RATES else value for name, value in scores.items()}


def latest_hypotheses(run: RunDir, state: State) -> list[Hypothesis]:
    """Returns the hypotheses of the run's latest validation on its first validation set, which ranks checkpoints."""
    # `state.data` has a key for each of the run's data sets, such as "train" or "valid/dev".
    set_names = [name.removeprefix("valid/") for name in state.data if name.startswith("valid/")]
    return list(read_hypotheses(run, "valid", set_names[0])) if set_names else []


def _checkpoint_without_rates(checkpoint: Checkpoint) -> Checkpoint:
    state = checkpoint.state
    update = {"scores": without_rates(state.scores), "first_scores": without_rates(state.first_scores)}
    return Checkpoint(checkpoint.path, state.model_copy(update=update))


def _has_meaningless_rates(run: RunDir, newest: Checkpoint) -> bool:
    """Returns whether scoring version 1 gave error rates to a validation set whose references have no words.

    With no reference words, that version divided the error count by 1, so every such WER is a multiple of 100%. That is
    a cheap first test. If all of the run's WERs pass it, the stored references are read from the disk to make sure.
    """
    state = newest.state
    if state.scoring > 1 or not state.history:
        return False
    if any((validation.scores.get("wer") or 0) % 100 != 0 for validation in state.history):
        return False
    references = [row.reference for row in latest_hypotheses(run, state)]
    if not references or not newest.job_file.exists():
        return False
    normalizer = JobSource(newest.job_file).table["decode"].get("normalize", "basic")
    return not scoring.has_words(references, normalizer)

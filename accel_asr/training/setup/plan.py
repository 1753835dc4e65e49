"""Resolves the settings that a job leaves at "auto" into a frozen plan for the run.

The plan's job is the one that is stored in the run's folder, so a resume goes on with the same values.
"""

from dataclasses import dataclass

import numpy as np

from accel_asr import scoring
from accel_asr.data.sampling.plan import StepShape
from accel_asr.job import Job
from accel_asr.job.changes import replace_keys
from accel_asr.training.lr_schedule import warmup_length
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.setup.data import RunData

_SAMPLED_TRANSCRIPTS = 2000
# The limits below are rules of thumb. They bound only what "auto" chooses, and not a value that the job gives.
_MIN_PIECE_SECONDS = 5
_MAX_PIECE_SECONDS = 30
_MIN_LOG_LINES = 20  # in a whole run
_MAX_STEPS_BETWEEN_LOG_LINES = 50


@dataclass(frozen=True)
class RunPlan:
    job: Job  # with a value for each key in `RESOLVED_AT_FIRST_LAUNCH`
    step_shape: StepShape  # how many micro-batches a step has, and how many ranks share them

    @property
    def progress(self) -> TrainingProgress:
        return TrainingProgress(self.job.train, self.job.optim, self.job.checkpoint.metric, self.step_shape.batches)


def plan_run(job: Job, data: RunData, step_shape: StepShape, total_steps: int, batch_seconds: float | None) -> RunPlan:
    """Returns the plan. `batch_seconds` is what the memory probe has chosen, or None if the job gives its own size."""
    resolved = job if batch_seconds is None else replace_keys(job, "data", batch_seconds=batch_seconds)
    resolved = replace_keys(resolved, "checkpoint", metric=ranking_metric(job, data))
    resolved = replace_keys(resolved, "decode", piece_seconds=_piece_seconds(job, data))
    # With this stored as a number, lengthening the run does not send it back into its warm-up.
    resolved = replace_keys(resolved, "optim", warmup_steps=warmup_length(job.optim, total_steps))
    resolved = replace_keys(resolved, "train", log_every=_log_interval(job, total_steps))
    return RunPlan(resolved, step_shape)


def ranking_metric(job: Job, data: RunData) -> str:
    """Returns the score that ranks checkpoints. "auto" means CER in a script without spaces, and WER otherwise."""
    if job.checkpoint.metric != "auto":
        return job.checkpoint.metric
    # The ranking set is the first validation set. Without one, the training text shows which script is used.
    utterances = (data.train if data.ranking_set is None else data.ranking_set).utterances
    stride = len(utterances) // _SAMPLED_TRANSCRIPTS + 1  # at least 1, and large enough to take at most that many
    sample = utterances[::stride]
    return "cer" if scoring.is_unspaced(" ".join(utterance.target for utterance in sample)) else "wer"


def _piece_seconds(job: Job, data: RunData) -> float:
    """Returns the length of the pieces that long audio is decoded in.

    "auto" follows the longest training utterance, since a model does poorly on audio that is much longer.
    """
    if job.decode.piece_seconds != "auto":
        return job.decode.piece_seconds
    return float(np.ceil(data.train.seconds.max()).clip(_MIN_PIECE_SECONDS, _MAX_PIECE_SECONDS))


def _log_interval(job: Job, total_steps: int) -> int:
    if job.train.log_every != "auto":
        return job.train.log_every
    return min(max(total_steps // _MIN_LOG_LINES, 1), _MAX_STEPS_BETWEEN_LOG_LINES)

"""Describes why an utterance cannot be trained on, and checks its length against the limits in the run's settings."""

from collections.abc import Callable
from dataclasses import dataclass

from accel_asr.data.utterance import Utterance
from accel_asr.job import DataSection


@dataclass(frozen=True)
class Problem:
    """Why an utterance is left out of training. A model's own check, `Family.problem`, returns these too.

    Utterances are counted by `reason`, so that text must be the same for all with this problem. It must read well after
    a count, as in "3 longer than data.max_seconds = 30", and should name the setting that is responsible.
    """

    reason: str
    detail: str = ""  # what is particular to this utterance, such as "41.20 s"
    has_loss: bool = False  # whether validation can still compute a loss, as it can with <unk> for an unknown character


# Takes an utterance and its length in seconds. Returns its problem, or None if it can be trained on.
ProblemFinder = Callable[[Utterance, float], Problem | None]


def length_problem(settings: DataSection, seconds: float) -> Problem | None:
    """Returns a problem if the length is outside `data.min_seconds` and `data.max_seconds`."""
    if seconds > settings.max_seconds:
        return Problem(f"longer than data.max_seconds = {settings.max_seconds:g}", f"{seconds:.2f} s")
    if seconds < settings.min_seconds:
        return Problem(f"shorter than data.min_seconds = {settings.min_seconds:g}", f"{seconds:.2f} s")
    return None

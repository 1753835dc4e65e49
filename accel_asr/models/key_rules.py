"""The form of a rule that finds job keys with no effect, and the facts about a run that such rules look at.

A job is the TOML file that configures a run. `ineffective_keys.py` applies the rules, and each built-in family (kind of
model) adds rules for its own keys.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accel_asr.data.index.rows import Rows
from accel_asr.data.utterance import ReadFlag, Utterance

# A `Rule.cause` that several families use.
VOCABULARY_IS_INHERITED = "since the vocabulary comes with model.init_from"

_MAX_SEARCHED_ROWS = 100_000  # a rule of thumb: a warning is not worth reading more rows than this at every start


class Rule(NamedTuple):
    """Says that some keys have no effect while a condition holds."""

    keys: str  # patterns of dotted keys, separated by spaces
    applies: bool  # whether the condition holds in this job
    cause: str  # completes the sentence "KEY has no effect ..."


@dataclass(frozen=True)
class LaunchFacts:
    """What is known only once training is about to start."""

    excludes_tensors: bool  # whether `checkpoint.exclude` leaves any frozen tensor out of the checkpoints
    has_base: bool  # whether the model starts from pretrained weights or from model.init_from
    steps: int  # the number of optimizer steps in the whole run
    ranks: int  # the number of processes
    device: str  # the device's type, such as "cuda"


@dataclass(frozen=True)
class RunFacts:
    """What is known about a run once its data has been read."""

    user_keys: Collection[str]  # the keys that the user wrote for a new run, or changed in a resume
    sets: Sequence[Rows]  # the training, validation and test sets
    inherited_assets: Collection[str] = ()  # the files, such as a vocabulary, that come from model.init_from
    launch: LaunchFacts | None = None  # None in `check` and `init`, which do not train

    @property
    def has_cues(self) -> bool:
        """Whether any row holds cues, which are timed lines such as those of subtitles."""
        return any(rows.has_cues for rows in self.sets)

    @property
    def joins_cues(self) -> bool:
        """Whether reading the data joined neighbouring cues into longer utterances."""
        return any(rows.joins_cues for rows in self.sets)

    def has_read_flag(self, flag: ReadFlag) -> bool:
        """Returns whether the manifest reader set this flag on any row. The column "marks" holds the flags."""
        return any((rows.column("marks") & flag).any() for rows in self.sets)

    def has_no_row(self, condition: Callable[[Utterance], object]) -> bool:
        """Returns whether no row meets the condition.

        It returns False for data that would take too long to search, so that the rule gives no warning.
        """
        if sum(map(len, self.sets)) > _MAX_SEARCHED_ROWS:
            return False
        return not any(condition(row) for rows in self.sets for row in rows)

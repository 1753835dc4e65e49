"""What `accel-asr init` tells a family about the data, and the suggestions that several families share.

A job is the TOML file that configures a run, and `init` writes a short one for some data. A family is the code for one
kind of model, such as Whisper. `init` asks `Family.suggest` for the keys that depend on the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.cues import read_cues
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job.values import model_source

# Maps `section.key` to its value and to the comment beside it in the job file. The comment may be empty.
CommentedKeys = dict[str, tuple[Any, str]]

_DEFAULT_MAX_SECONDS = 30  # the default of data.max_seconds
# The next three are rules of thumb. A higher data.max_seconds gives longer utterances, which need more memory.
_MIN_JOINED_SECONDS = 15  # short cues, such as subtitles, are joined into utterances of up to this length
_MAX_SUGGESTED_SECONDS = 120  # longer utterances are left out, however many there are
_KEPT_QUANTILE = 0.99  # the share of the utterances that the suggested data.max_seconds keeps


class Epochs(NamedTuple):
    """How many epochs to train for."""

    from_scratch: int
    fine_tuning: int


# Each key is the minimum number of hours of training data that its entry applies to. The values are starting points,
# and were not tuned. More data gets fewer epochs, since each epoch has more steps. The exception is the rise from 40 to
# 60 epochs at 5 hours, which is also where `init` moves from the tiny Conformer to the small one.
_EPOCHS_BY_HOURS = {0: Epochs(40, 5), 5: Epochs(60, 4), 50: Epochs(50, 3), 2000: Epochs(15, 1), 20_000: Epochs(4, 1)}


@dataclass(frozen=True)
class InitContext:
    """The data that `init` was given, and what the user chose on its command line."""

    corpus: Corpus  # the training data, with `utterances` and their `seconds`
    # A few rows that together have every language and character of the validation and test sets. They let a family
    # prepare for a language that is scored but not trained on.
    scored_utterances: Sequence[Utterance]
    has_cues: bool  # whether training rows hold cues, which are timed lines such as those of subtitles
    pretrained: str | None  # the value of --pretrained
    settings: Mapping[str, Any]  # the values of --set, by dotted name. They replace whatever is suggested.

    @property
    def hours(self) -> float:
        """The total duration of the training audio."""
        return float(self.corpus.seconds.sum()) / 3600

    @cached_property
    def sample(self) -> Sequence[Utterance]:
        """All training utterances of a small corpus, or an evenly spaced sample of a large one."""
        return self.corpus.sample()


def typical_epochs(context: InitContext) -> Epochs:
    """Returns the numbers of epochs that suit this amount of training data."""
    return _EPOCHS_BY_HOURS[max(hours for hours in _EPOCHS_BY_HOURS if hours <= context.hours)]


def suggest_max_seconds(context: InitContext) -> CommentedKeys:
    """Suggests `data.max_seconds` for a model that takes audio of any length. It is omitted if the default will do."""
    if context.has_cues:
        # Cues are joined into utterances of up to this limit, and no cue is split. So the limit rises to fit the
        # longest cue. It stops at the default, because one overlong cue would otherwise lengthen every utterance.
        cue_seconds = (end - start for utterance in context.sample for start, end, _ in read_cues(utterance) or [])
        limit = np.clip(np.ceil(max(cue_seconds, default=0)), _MIN_JOINED_SECONDS, _DEFAULT_MAX_SECONDS)
        return {"data.max_seconds": (int(limit), "cues are joined up to this")}
    seconds_to_keep = np.quantile(context.corpus.seconds, _KEPT_QUANTILE, method="higher")
    if seconds_to_keep > _DEFAULT_MAX_SECONDS:
        limit = min(np.ceil(seconds_to_keep), _MAX_SUGGESTED_SECONDS)
        return {"data.max_seconds": (int(limit), "longer utterances are left out")}
    return {}


def suggest_fine_tuning(context: InitContext, key: str, default_model: str) -> CommentedKeys:
    """Suggests the pretrained model, as the value of `key`, and the number of epochs to fine-tune it for."""
    # `model_source` gives a path or a hub id. With None as its folder, a relative path starts at the current folder.
    return {
        key: (model_source(str(context.pretrained or default_model), None), "a hub id or a folder"),
        "train.epochs": (typical_epochs(context).fine_tuning, ""),
    }


def refuse_missing_model(name: object) -> None:
    """Raises `UserError` if `name` is a local path that does not exist.

    `init` must check this before it writes the job. It would write "./models/mine" as "models/mine", and a later
    command would take that for a hub id and try to download it.
    """
    if not name:
        return
    source = model_source(str(name), None)
    if isinstance(source, Path) and not source.exists():
        raise UserError(f"The pretrained model {source} does not exist.")

"""The base class of the families that ship with the package.

A family is the code for one kind of model, and a job is the TOML file that configures a run. This class adds hooks that
make warnings, `init` and model cards more helpful. The hooks are internal, so they can change without breaking a user's
family. Shared code calls them only if `isinstance(family, BuiltinFamily)`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, ClassVar, NamedTuple

from accel_asr.data.sampling.batches import Inputs, PaddedWaves
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.job import Job
from accel_asr.models.biasing.bias import load_bias
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.family import Family
from accel_asr.models.key_rules import Rule, RunFacts
from accel_asr.models.suggestions import CommentedKeys, InitContext
from accel_asr.models.transcript import Transcript

# A function like `Family.problem`. It takes an utterance and its length in seconds.
RowCheck = Callable[[Utterance, float], Problem | None]
# An index into a tensor, such as a list of rows. `...` stands for a tensor that is wholly new.
NewEntries = list[int] | tuple[slice, list[int]] | EllipsisType


class LateSuggestions(NamedTuple):
    """What a family adds to the job file that `accel-asr init` writes, after that job has passed its checks."""

    keys: CommentedKeys
    notes: list[str]  # printed below the job


class BuiltinFamily(Family):
    """A family with the internal hooks.

    Below, a family is called fitted once `restore` has loaded its assets. Those are the files, such as a vocabulary,
    that `fit` derives from the training data and the pretrained model.
    """

    # ---- Rules that find keys with no effect

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        """Yields the rules for the keys that training reads. `facts` is None unless the family is fitted."""
        yield from ()

    def source_key_rules(self, is_fitted: bool) -> Iterator[Rule]:
        """Yields the rules for the keys that say how the pretrained model is fetched."""
        yield from ()

    def decoding_key_rules(self, methods: Collection[str]) -> Iterator[Rule]:
        """Yields the rules for the family's keys in [decode]. `methods` are the decoding methods that will run."""
        yield from ()

    # ---- The checks that `init` makes before it writes a job

    @property
    def pretrained_sources(self) -> list[Path | str]:
        """The pretrained models that the job names. Each is a local path or a hub id."""
        return []

    # Whether `build` takes no memory for the pretrained weights. `init` then builds the model to estimate its memory.
    builds_without_weights: ClassVar[bool] = False

    def why_unavailable(self) -> str | None:
        """Returns a sentence on why the family cannot be fitted on this machine, or None if it can.

        It may download the small files that describe a pretrained model, but no weights.
        """
        return None

    def row_check_without_model(self) -> RowCheck | None:
        """Returns a function to call in place of `problem` while the pretrained model is unavailable, or None."""
        return None

    @classmethod
    def placeholder_keys(cls, context: InitContext) -> CommentedKeys:
        """Returns stand-in values for keys that the job needs while `init` checks it.

        They are not written to the job file. `suggest_after_checks` finds the real values.
        """
        return {}

    @classmethod
    def suggest_after_checks(cls, context: InitContext, fitted_family: Family | None, seed: int) -> LateSuggestions:
        """Returns notes for the user, and the keys that are slow to work out, such as a detected language.

        `init` calls this last, so that it wastes no time on a job that fails its checks.
        `fitted_family` is None if the pretrained model is unavailable.
        """
        return LateSuggestions({}, [])

    # ---- Waveform augmentation

    @property
    def padded_waves(self) -> PaddedWaves | None:
        """Where `collate` puts the unchanged samples, if it does. A GPU can then apply the effects."""
        return None

    # ---- Blending with the pretrained model

    def new_token_entries(self) -> dict[str, NewEntries]:
        """Returns the entries of `pretrained_weights` that were made up for new tokens, by the tensor's name."""
        return {}

    # ---- Decoding

    @property
    def decodes_token_by_token(self) -> bool:
        """Whether the family decodes autoregressively, and cuts repetition loops from its hypotheses.

        An earlier release (scoring version 1) scored such loops whole. If this is true, a resume of a run from that
        release cannot compare its new error rates with the earlier ones.
        """
        return False

    @property
    def has_word_times(self) -> bool:
        """Whether `decode_with_words` gives words, and `align` works if the family defines it."""
        return False

    def decode_with_words(self, model: Any, inputs: Inputs, settings: Any) -> Sequence[str | Transcript]:
        """Works like `decode`, and adds the words' times and confidences. Validation does not pay for those."""
        return self.decode(model, inputs, settings)

    @property
    def biased_methods(self) -> tuple[str, ...]:
        """The decoding methods that follow `decode.hotwords` and `decode.lm`, best first."""
        return ()

    @property
    def token_texts(self) -> TokenTexts:
        """What each token adds to a text. A family with `biased_methods` defines this or `check_biasing`."""
        raise NotImplementedError

    def check_biasing(self, settings: Any) -> None:
        """Reads the hotwords and the language model, so that a bad file fails before any training or decoding."""
        load_bias(settings, self.token_texts)

    def with_timestamps(self, settings: Any) -> Any:
        """Returns the [decode] settings to use when segment times are asked of a model that was not fine-tuned."""
        return settings

    # ---- The model card of an export

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that the model was trained on, if they are known."""
        return []

    def card_remarks(self) -> list[str]:
        """Returns sentences on how the model was trained."""
        return []

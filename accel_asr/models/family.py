"""The protocol between the trainer and a kind of model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from accel_asr import scoring
from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.job import AugmentSection, DecodeSection, ModelSection


class Output(NamedTuple):
    """What a model's `forward(**inputs)` returns. Sums, not means: the loop divides once, over the whole step."""

    loss: Tensor
    metrics: Mapping[str, tuple[Tensor, Tensor | int]] = {}  # name: (sum, count)


class Timed(str):
    """A hypothesis that knows its segments: each a start and an end in seconds, and a text."""

    segments: Sequence[tuple[float, float, str]] = ()

    @classmethod
    def of(cls, segments: Sequence[tuple[float, float, str]]) -> "Timed":
        timed = cls(scoring.join(text for *_, text in segments))
        timed.segments = segments
        return timed


class Family(ABC):
    """Everything that is particular to one kind of model. It holds no weights, and is copied to loader workers."""

    # The job's sections. Subclass them to add keys.
    Options: ClassVar[type[ModelSection]] = ModelSection
    Augment: ClassVar[type[AugmentSection]] = AugmentSection
    Decode: ClassVar[type[DecodeSection]] = DecodeSection

    sample_rate: int = 16_000
    origin: str = "pretrained"  # where `pretrained_weights` come from, in words
    least_seconds: float = 0.0  # shorter audio is padded to this in training, which `data.batch_seconds` counts
    most_seconds: float = math.inf  # longer audio is decoded in pieces
    skips_parameters: bool = False  # whether a forward pass may leave trainable parameters unused
    compile_hours: float = math.inf  # of audio in a whole run, from which compiling pays on a CPU in fp32
    has_few_shapes: bool = False  # whether it has `widen`, which lets a GPU reuse its plans and CUDA graphs
    resumable_options: ClassVar[tuple[str, ...]] = ()  # keys of [model] that a resume may change
    decoding_options: ClassVar[tuple[str, ...]] = ()  # keys of [model] that `evaluate` and `transcribe` may set
    weight_options: ClassVar[
        tuple[str, ...]
    ] = ()  # keys of [model] that change what weights mean, and not their shapes
    # For each asset, patterns of the tensors that mean nothing without it.
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {}

    def __init__(self, options: Any, augment: Any) -> None:
        self.options, self.augment = options, augment

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults for the job, such as `{"optim.lr": 1e-3}`, given the [model] section as the user wrote it."""
        return {}

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names in `Output.metrics`. In ranking, more is better for those that end in `acc`."""
        return ()

    @property
    def methods(self) -> tuple[str, ...]:
        """The ways to decode, best first."""
        return ("greedy",)

    @property
    def bases(self) -> Sequence[Mapping[str, str]]:
        """The pretrained models that it starts from, each with a `name` and, from a hub, a `revision`."""
        return []

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        """Derive the assets, such as a vocabulary, from the training data, as files for every checkpoint.

        `kept` holds those that come from `model.init_from`; they take precedence, so they need not be made.
        """
        return {}

    def restore(self, assets: Mapping[str, bytes]) -> None:  # noqa: B027 - optional
        """Take up the assets. Every process calls this before any of the methods below."""

    def check(self, corpus: Corpus) -> None:  # noqa: B027 - optional
        """Raise `UserError` for rows that the family could only misread. It sees every set before any work."""

    def check_decoding(self, settings: Any) -> None:  # noqa: B027 - optional
        """Raise `UserError` for [decode] settings that this model, as the assets describe it, would not read."""

    def notes(self) -> list[str]:
        """What the family has decided for the user, for the run's summary."""
        return []

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        """Why the model cannot train on this utterance, if it cannot."""
        return None

    @abstractmethod
    def build(self) -> nn.Module:
        """A new model, whose `forward(**inputs)` returns an `Output`."""

    def pretrained_weights(self, pinned_only: bool = False) -> Mapping[str, Tensor]:
        """Tensors that replace those of `build` in a new run. Pinned ones can be had again from a hub."""
        return {}

    @abstractmethod
    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        """The inputs of one micro-batch. Tensors are moved to the device; other values stay on the host."""

    def draw(self, utterance: Utterance, wave: Wave, stretch: float) -> tuple[Utterance, Wave]:
        """What training, and only training, collates. Speed perturbation has made the wave `stretch` times as long."""
        return utterance, wave

    def collate_largest(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        """For the trial of memory, where `collate` leaves a micro-batch's size to chance."""
        return self.collate(utterances, waves)

    def widen(self, inputs: Inputs, samples: int) -> Inputs:
        """With `has_few_shapes`: pad as if the longest wave had that many samples, and the text to a round size."""
        return inputs

    def add_rows(self, inputs: Inputs, count: int) -> Inputs:
        """For CUDA graphs, after `widen`: add that many empty rows, which must not change the loss."""
        return inputs

    @abstractmethod
    def count(self, inputs: Inputs) -> int:
        """How many targets the loss is summed over. The step's total must be known before its first backward pass."""

    @abstractmethod
    def decode(self, model: Any, inputs: Inputs, settings: Any) -> list[str]:
        """One hypothesis per utterance, by `settings.method`. What it adds to `inputs` reaches `forward` next."""

    def least_decoded_seconds(self, settings: Any) -> float:
        """How much of `data.batch_seconds` the shortest utterance takes up in decoding."""
        return 0.0

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The repeated layers: FSDP shards, and gradient checkpointing recomputes, one at a time."""
        if isinstance(model, nn.ModuleList):
            return list(model)
        return [block for child in model.children() for block in self.blocks(child)]

"""The protocol between the trainer and a kind of model, which is called a family.

A family builds the network, turns utterances into its inputs, and decodes. The trainer does everything else.
`docs/extending.md` shows how to write one.

A job is the TOML file that configures a run, and [model], [augment] and [decode] are three of its sections. A row is
one utterance of a manifest or of a micro-batch. A warm start is a new run that takes its first weights from the
checkpoint that `model.init_from` names.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.job import AugmentSection, DecodeSection, ModelSection
from accel_asr.job.values import model_source
from accel_asr.models.deployment.exporter import RuntimeExporter
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_max_seconds, typical_epochs
from accel_asr.models.transcript import Transcript
from accel_asr.models.weights.lazy import UnreadWeights

# Takes the family, its model (on the CPU, in eval mode) and an empty folder, and writes the export into that folder.
# Returns Python code for the model card, which computes `text` from the variables `folder` and `wave`.
Exporter = Callable[[Any, Any, Path], str]


class StreamingExporter(NamedTuple):
    """An exporter that needs only one tensor in memory at a time. The built-in families use it for large models."""

    # It is called like an `Exporter`, but the model's weights are not loaded, and come as the third argument.
    write: Callable[[Any, Any, UnreadWeights, Path], str]


class Output(NamedTuple):
    """What a model's `forward(**inputs)` returns.

    The values are sums, not means. The training loop divides the loss once, by the total of `Family.count` over all
    the micro-batches and ranks of the optimizer step.
    """

    loss: Tensor
    metrics: Mapping[str, tuple[Tensor, Tensor | int]] = {}  # maps a metric's name to its sum and its count


class Family(ABC):
    """Everything that is particular to one kind of model.

    A family holds no weights, and is copied to the data loader's workers. A subclass must define `build`, `collate`,
    `count` and `decode`. All other members are optional.
    """

    def __init__(self, options: Any, augment: Any) -> None:
        self.options = options  # the job's [model] section
        self.augment = augment  # the job's [augment] section

    # ---- The job's keys

    # The schemas of [model], [augment] and [decode]. Subclass them to add keys.
    Options: ClassVar[type[ModelSection]] = ModelSection
    Augment: ClassVar[type[AugmentSection]] = AugmentSection
    Decode: ClassVar[type[DecodeSection]] = DecodeSection

    # The keys of [model] that a resume may change.
    resumable_options: ClassVar[tuple[str, ...]] = ()
    # The keys of [model] that `evaluate` and `transcribe` may set.
    decoding_options: ClassVar[tuple[str, ...]] = ()
    # The keys of [model] that change what the weights mean but not their shapes. A warm start compares them.
    weight_options: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        """Returns defaults for the job, such as `{"optim.lr": 1e-3}`. `model` is [model] as the user wrote it."""
        return {}

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        """Returns the keys that `accel-asr init` writes into a new job, each with a comment.

        An example is `{"model.hop": (160, "samples per frame")}`. By default these are a length limit and a number of
        epochs that suit the data, and `model.pretrained` if the family has that key and the user gave --pretrained.
        """
        keys = suggest_max_seconds(context)
        if context.pretrained and "pretrained" in cls.Options.model_fields:
            keys["model.pretrained"] = (model_source(str(context.pretrained), None), "")
        keys["train.epochs"] = (typical_epochs(context).from_scratch, "")
        return keys

    def notes(self) -> list[str]:
        """Returns lines for the run's summary, which say what the family has decided for the user."""
        return []

    # ---- Assets: files such as a vocabulary, which are made once and stored in every checkpoint

    # Maps an asset's name to patterns of the tensors that depend on it, as an output layer depends on the vocabulary.
    # A warm start inherits a listed asset only if it loads one of those tensors. It always inherits an unlisted asset.
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {}

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        """Derives the assets from the training data, and returns their contents by file name.

        `kept` holds the assets that come from `model.init_from`. The run uses those, so `fit` need not make them.
        """
        return {}

    def restore(self, assets: Mapping[str, bytes]) -> None:  # noqa: B027 - optional
        """Loads the assets. Every process calls this before it checks data, builds the model, collates or decodes."""

    # ---- The data that the model takes

    sample_rate: int = 16_000
    # The minimum input length. `collate` must pad shorter audio to it, and `data.batch_seconds` counts that padding.
    least_seconds: float = 0.0
    # The maximum input length. Longer audio is decoded in pieces.
    most_seconds: float = math.inf

    def check(self, corpus: Corpus) -> None:  # noqa: B027 - optional
        """Raises `UserError` for rows that the family would misread. It is called up front on each data set."""

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        """Returns why the model cannot train on this utterance, which is then left out, or None if it can."""
        return None

    # ---- The network and its first weights

    # Says where `pretrained_weights` come from, for the run's summary.
    origin: str = "pretrained"
    # Whether a forward pass may leave trainable parameters unused. FSDP and DeepSpeed then refuse the family.
    skips_parameters: bool = False

    @abstractmethod
    def build(self) -> nn.Module:
        """Returns a new model, whose `forward(**inputs)` returns an `Output`."""

    def pretrained_weights(self, pinned_only: bool = False) -> Mapping[str, Tensor]:
        """Returns the tensors that replace those of `build` in a new run.

        With `pinned_only`, it returns only the tensors that can be downloaded again from a fixed revision on a hub.
        A run need not store such a tensor if it is frozen.
        """
        return {}

    @property
    def bases(self) -> Sequence[Mapping[str, str]]:
        """The pretrained models that training starts from. Each has a `name` and, if it is on a hub, a `revision`."""
        return []

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Returns the repeated layers, which are the units of FSDP, of gradient checkpointing and of compiling."""
        if isinstance(model, nn.ModuleList):
            return list(model)
        return [block for child in model.children() for block in self.blocks(child)]

    # ---- Micro-batches and the loss

    def draw(self, utterance: Utterance, wave: Wave, stretch: float) -> tuple[Utterance, Wave]:
        """Returns the utterance and the wave to collate, perhaps changed at random. Only training calls this.

        Speed perturbation has already made the wave `stretch` times as long as the recording.
        """
        return utterance, wave

    @abstractmethod
    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        """Returns the inputs of one micro-batch. Tensors are moved to the device, and other values stay on the host."""

    def collate_largest(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        """Returns the largest inputs that `collate` could make of these rows, to probe the memory before training.

        Override it if `collate` leaves the size of a micro-batch to chance.
        """
        return self.collate(utterances, waves)

    @abstractmethod
    def count(self, inputs: Inputs) -> int:
        """Returns how many targets the loss is summed over.

        The model cannot report this, since the step's total must be known before its first backward pass.
        """

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names in `Output.metrics`. In ranking checkpoints, higher is better if the name ends in `acc`."""
        return ()

    # ---- Compiling and CUDA graphs

    # `train.compile = "auto"` compiles on a CPU in fp32 if the whole run covers at least this many hours of audio.
    compile_hours: float = math.inf
    # Whether the family defines `widen`. With few distinct shapes, a GPU can reuse its kernel plans and CUDA graphs.
    has_few_shapes: bool = False

    def widen(self, inputs: Inputs, samples: int) -> Inputs:
        """Pads the audio as if the longest wave had `samples` samples, and the text to a round length.

        This gives the micro-batches of a run only a few distinct shapes. The padding must not change the loss.
        """
        return inputs

    def add_rows(self, inputs: Inputs, count: int) -> Inputs:
        """Adds `count` empty rows to the result of `widen`, for CUDA graphs. The rows must not change the loss."""
        return inputs

    # ---- Decoding

    @property
    def methods(self) -> tuple[str, ...]:
        """The values that `decode.method` can take, best first."""
        return ("greedy",)

    def check_decoding(self, settings: Any) -> None:  # noqa: B027 - optional
        """Raises `UserError` for [decode] settings that this model cannot follow. It is called after `restore`."""

    @abstractmethod
    def decode(self, model: Any, inputs: Inputs, settings: Any) -> Sequence[str | Transcript]:
        """Returns one hypothesis per utterance, found by `settings.method`: a text, or a `Transcript` with times.

        This method may modify `inputs`. Validation then computes the loss from the same `inputs`, so whatever is added
        to them, such as the encoder's output, reaches `forward`.
        """

    def align(self, model: Any, inputs: Inputs) -> Sequence[Transcript]:
        """Returns each utterance's own transcript with `words`, timed and scored by the model (forced alignment).

        A word's confidence is the model's probability of it. `audit` ranks better with this method than without it.
        A text that cannot fit its audio gets no words. `inputs` is the result of `collate`.
        """
        raise NotImplementedError

    def least_decoded_seconds(self, settings: Any) -> float:
        """Returns the minimum that one utterance counts towards `data.batch_seconds` when it is decoded."""
        return 0.0

    # ---- Exporting

    # Maps each value of `export --format` to the function that writes it. The first is the default.
    # A format's name becomes the `library_name` on the model card, so name it after the library that loads it. The one
    # exception is "hf", which becomes "transformers".
    exporters: ClassVar[Mapping[str, Exporter | StreamingExporter | RuntimeExporter]] = {}

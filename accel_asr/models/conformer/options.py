"""The keys that the `conformer` family adds to a job's [model] and [decode] sections."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from accel_asr.job import JobPath, ModelSection
from accel_asr.job.schema import Beam, Fraction, Layers, Share, VocabularySize, Width, key
from accel_asr.models.biasing.options import BiasSection


class Dimensions(NamedTuple):
    """The network's dimensions. Each is a key of [model], whose default depends on `model.size`."""

    width: int
    heads: int
    feed_forward: int
    layers: int
    decoder_layers: int
    kernel: int
    subsampling_channels: int


# The columns are width, heads, feed_forward, layers, decoder_layers, kernel and subsampling_channels.
SIZES = {
    "tiny": Dimensions(96, 4, 256, 4, 1, 15, 32),
    "small": Dimensions(192, 4, 768, 10, 3, 15, 96),
    "base": Dimensions(256, 4, 2048, 12, 6, 15, 256),
    "large": Dimensions(512, 8, 2048, 14, 6, 31, 256),
}


def read_size_name(model_table: Mapping[str, Any]) -> str:
    """Returns the key of `SIZES` for a [model] table that is not yet validated. It is `tiny` for an invalid size.

    Validation reports an invalid size afterwards.
    """
    name = str(model_table.get("size")).lower()
    return name if name in SIZES else "tiny"


def _dimension_key(description: str, **limits: Any) -> Any:
    """Declares a key that has no fixed default, because `model.size` gives it one."""
    return Field(description=description, **limits)


class ConformerOptions(ModelSection):
    """The job's [model] section for the `conformer` family."""

    size: Literal["tiny", "small", "base", "large"] = key("tiny", "tiny, small, base or large.")
    width: Width = _dimension_key("The model's width.")
    heads: Width = _dimension_key("Attention heads.")
    feed_forward: Width = _dimension_key("The feed-forward layers' width.")
    layers: Layers = _dimension_key("Encoder blocks.")
    decoder_layers: Layers = _dimension_key("Decoder blocks.")
    kernel: PositiveInt = _dimension_key("The convolution's length in frames; odd.", le=1001)
    attention: bool = key(
        True, "Whether encoder blocks have self-attention. Without it, they overfit less on an hour of speech."
    )
    subsampling_channels: Width = _dimension_key("Channels of the subsampling convolutions.")
    subsampling: Literal[1, 2, 4, 8] = key(4, "10 ms frames per encoder frame: 1, 2, 4 or 8.")
    dropout: Fraction = key(0.1, "Dropout after each sub-layer.")
    fast_dropout: bool = key(True, "Whether dropout on a CPU draws 16 random bits an element, where torch's draws 64.")
    ctc_weight: Share = key(0.3, "CTC's share of the loss. 1 builds no decoder, and 0 no CTC head.")
    intermediate_ctc: Fraction = key(0.0, "The share of the CTC loss that training takes from the middle block.")
    ctc_consistency: NonNegativeFloat = key(
        0.0, "CR-CTC: the weight of the loss between two masked views of each utterance. Above 0, both are encoded."
    )
    label_smoothing: Fraction = key(0.1, "Label smoothing in the attention loss.")
    vocabulary: Literal["char", "unigram", "bpe"] = key("char", "Characters, or SentencePiece unigram or bpe.")
    vocabulary_size: VocabularySize = key(1000, "The largest number of subwords.")
    vocabulary_file: JobPath | None = key(None, "A SentencePiece `.model`, or one character a line, to use instead.")
    features: Literal["auto", "sherpa-onnx", "hamming"] = key(
        "auto", "The kind of filter bank. auto is that of `init_from`, and otherwise the one that sherpa-onnx computes."
    )
    mel_bins: int = key(80, "Filter-bank channels.", ge=16, le=128)
    feature_mean: Literal["global", "utterance"] = key("global", "Subtract the corpus's mean, or each utterance's.")
    pad_seconds: NonNegativeFloat = key(
        0.0, "Silence added at each end, which gives CTC frames on clipped audio.", le=10
    )
    encoder: str | None = key(None, 'Your own encoder, as `"my.module:MyEncoder"`.')
    encoder_options: dict[str, Any] = key({}, "A table for your own encoder to read.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_dimensions(cls, table: dict[str, Any]) -> dict[str, Any]:
        """Fills in the dimensions that the job does not set, from `SIZES`."""
        return {**SIZES[read_size_name(table)]._asdict(), **table}

    @model_validator(mode="after")
    def _check_keys_together(self) -> Self:
        """Refuses impossible dimensions, and keys that another key leaves without any effect."""
        if self.width % (2 * self.heads):  # rotary positions need an even head size
            raise ValueError(f"width = {self.width} should be a multiple of twice the heads, {2 * self.heads}")
        if self.kernel % 2 == 0:
            raise ValueError(f"kernel = {self.kernel} should be odd")
        if self.vocabulary_file is not None:
            self.refuse_ineffective(("vocabulary", "vocabulary_size"), "beside vocabulary_file")
        if self.vocabulary == "char":
            self.refuse_ineffective(
                ("vocabulary_size",), 'on characters; subwords need vocabulary = "unigram" or "bpe"'
            )
        if self.encoder is not None or self.ctc_weight == 0 or self.layers == 1:
            self.refuse_ineffective(("intermediate_ctc",), "with your own encoder, with one block, or without CTC")
        if self.ctc_weight == 0:
            self.refuse_ineffective(("ctc_consistency",), "without CTC")
        if self.encoder is None:
            self.refuse_ineffective(("encoder_options",), "without encoder")
        return self

    def is_resized(self, dimension: str) -> bool:
        """Returns whether a dimension, such as `decoder_layers`, differs from the default for the job's size."""
        return getattr(self, dimension) != getattr(SIZES[self.size], dimension)

    @property
    def min_parameter_count(self) -> int:
        """A lower bound on the model's number of parameters. It counts only the largest matrices."""
        count = 0
        if self.encoder is None:
            # A block has two feed-forward layers, attention (4 square matrices) and a convolution module (3).
            square_matrices = 7 if self.attention else 3
            count += self.layers * self.width * (4 * self.feed_forward + square_matrices * self.width)
            count += self.subsampling_channels**2
        if self.ctc_weight < 1:
            # A block has one feed-forward layer and two attention layers.
            count += self.decoder_layers * self.width * (2 * self.feed_forward + 8 * self.width)
        return count


class SearchSection(BiasSection):
    """The job's [decode] section for the `conformer` family."""

    beam: Beam = key(8, "Hypotheses kept by `beam` and `rescore`.")
    ctc_weight: Share = key(0.5, "CTC's share of the score in `rescore`.")

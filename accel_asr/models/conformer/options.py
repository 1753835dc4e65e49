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

    size: Literal["tiny", "small", "base", "large"] = key(
        "tiny", 'The size is `tiny`, `small`, `base` or `large`. It sets the defaults that are marked "by size".'
    )
    width: Width = _dimension_key("The encoder and the decoder have this hidden size.")
    heads: Width = _dimension_key("Each attention layer has this many heads.")
    feed_forward: Width = _dimension_key("The feed-forward layers have this hidden size.")
    layers: Layers = _dimension_key("The encoder has this many blocks.")
    decoder_layers: Layers = _dimension_key("The decoder has this many blocks.")
    kernel: PositiveInt = _dimension_key(
        "The convolution in each encoder block spans this many frames. The number must be odd.", le=1001
    )
    attention: bool = key(
        True,
        "`false` removes self-attention from the encoder's blocks.\n"
        "Try that with about an hour of speech. In one comparison on AN4, the tiny Conformer then made fewer errors "
        "and trained faster.",
    )
    subsampling_channels: Width = _dimension_key("The subsampling convolutions have this many channels.")
    subsampling: Literal[1, 2, 4, 8] = key(
        4, "Each encoder frame covers this many feature frames of 10 ms: 1, 2, 4 or 8."
    )
    dropout: Fraction = key(0.1, "This dropout rate applies after each sub-layer.")
    fast_dropout: bool = key(
        True, "`true` speeds up dropout on a CPU. It draws 16 random bits for each element instead of torch's 64."
    )
    ctc_weight: Share = key(
        0.3,
        "CTC has this share of the loss, and the attention decoder has the rest. 1 builds no decoder, and 0 builds no "
        "CTC head.",
    )
    intermediate_ctc: Fraction = key(
        0.0, "In training, this share of the CTC loss is computed on the output of the middle encoder block."
    )
    ctc_consistency: NonNegativeFloat = key(
        0.0,
        "A value above 0, such as 0.2, turns on CR-CTC. Each utterance is then encoded twice with different masks, "
        "and a loss with this weight pulls the two outputs together.\n"
        "On AN4, CR-CTC did slightly better in the same training time, but the gain was smaller than the spread "
        "between seeds. It improved further with more epochs.",
    )
    label_smoothing: Fraction = key(0.1, "The attention decoder's loss uses this much label smoothing.")
    vocabulary: Literal["char", "unigram", "bpe"] = key(
        "char", "`char` makes each character a token. `unigram` and `bpe` build SentencePiece subwords."
    )
    vocabulary_size: VocabularySize = key(1000, "A subword vocabulary has at most this many tokens.")
    vocabulary_file: JobPath | None = key(
        None,
        "The vocabulary is read from this file instead of being built. Give a SentencePiece `.model`, or a text file "
        "with one character on each line.",
    )
    features: Literal["auto", "sherpa-onnx", "hamming"] = key(
        "auto",
        "There are [two kinds of filter bank](models.md#features), named `sherpa-onnx` and `hamming`. Only the first "
        "can be exported to sherpa-onnx. If `init_from` is a run or a checkpoint, `auto` keeps its filter bank. "
        "Otherwise `auto` is `sherpa-onnx`.",
    )
    mel_bins: int = key(80, "The filter bank has this many mel bins.", ge=16, le=128)
    feature_mean: Literal["global", "utterance"] = key(
        "global",
        "`global` subtracts the corpus's mean from the features. `utterance` subtracts each utterance's own mean.",
    )
    pad_seconds: NonNegativeFloat = key(
        0.0,
        "This much silence is added at each end of a clip. It gives CTC enough frames for clips that are trimmed "
        "tightly.",
        le=10,
    )
    encoder: str | None = key(
        None, 'This class of yours replaces the built-in encoder. Give it as `"my.module:MyEncoder"`.'
    )
    encoder_options: dict[str, Any] = key({}, "This table holds any settings of your own encoder.")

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

    beam: Beam = key(8, "The `beam` and `rescore` methods keep this many hypotheses.")
    ctc_weight: Share = key(
        0.5, "In the `rescore` method, CTC has this share of the score, and the attention decoder has the rest."
    )

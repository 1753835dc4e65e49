"""The keys that a pretrained CTC model adds to a job, which is the TOML file that configures a run."""

from typing import Literal

from accel_asr.job.schema import Beam, key
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.pretrained.options import OneModelOptions


class CtcOptions(OneModelOptions):
    """The keys of [model] for a pretrained CTC model."""

    language: str | None = key(
        None, "For MMS, the language whose adapter is used. Default: the language of the rows, or else the model's own."
    )
    vocabulary: Literal["auto", "keep", "extend", "new"] = key(
        "auto",
        "keep uses the model's vocabulary, extend adds the characters that it lacks, and new builds one from the "
        "transcripts. auto extends the model's if it has one.",
    )
    train_feature_encoder: bool = key(False, "Also train the convolutions that read the samples, as in wav2vec2.")


class CtcDecoding(BiasSection):
    """The keys of [decode] for a pretrained CTC model."""

    beam: Beam = key(16, "The number of hypotheses that the `beam` method keeps.")

"""The keys that a pretrained CTC model adds to a job, which is the TOML file that configures a run."""

from typing import Literal

from accel_asr.job.schema import Beam, key
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.pretrained.options import OneModelOptions


class CtcOptions(OneModelOptions):
    """The keys of [model] for a pretrained CTC model."""

    language: str | None = key(
        None, "MMS uses the adapter of this language. The default is the language of the rows, or else the model's own."
    )
    vocabulary: Literal["auto", "keep", "extend", "new"] = key(
        "auto",
        "`keep` uses the model's vocabulary, and `extend` adds the characters that it lacks. `new` builds a "
        "vocabulary from the transcripts. `auto` is `extend`, or `new` if the model has no vocabulary.",
    )
    train_feature_encoder: bool = key(
        False, "`true` also trains the convolutions that read the waveform, in models such as wav2vec2."
    )


class CtcDecoding(BiasSection):
    """The keys of [decode] for a pretrained CTC model."""

    beam: Beam = key(16, "The `beam` method keeps this many hypotheses.")

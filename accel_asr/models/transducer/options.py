"""The keys that a transducer adds to a job, which is the TOML file that configures a run."""

from typing import Annotated, Literal

from pydantic import Field

from accel_asr.job.schema import key
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.pretrained.options import BeamSection, OneModelOptions


class TransducerOptions(OneModelOptions):
    """The keys of [model] for a transducer."""

    vocabulary: Literal["auto", "keep", "extend", "new"] = key(
        "auto",
        "`keep` uses the model's vocabulary, and `extend` adds the characters that it lacks. `new` builds subwords "
        "from the transcripts. `auto` is `extend`, or `new` if the model has no vocabulary.",
    )
    vocabulary_size: Annotated[int, Field(gt=0, le=1_000_000)] = key(
        1024, "A new vocabulary has every character of the transcripts, and is filled up to this size with subwords."
    )


class TransducerDecoding(BeamSection, BiasSection):
    """The keys of [decode] for a transducer."""

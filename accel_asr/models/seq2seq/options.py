"""The keys that an encoder-decoder model adds to a job, which is the TOML file that configures a run."""

from typing import Literal

from accel_asr.job.schema import key
from accel_asr.models.prompted.options import PromptedOptions


class Seq2SeqOptions(PromptedOptions):
    """The keys of [model] for `seq2seq`."""

    target_language: str | None = key(
        None,
        "The model is prompted to write in this language, unless a row has its own `target_lang` field. If all "
        "training rows have the same `target_lang`, that language is the default. Otherwise the default is the spoken "
        "language.",
    )
    punctuation: Literal["auto", True, False] = key(
        "auto",
        "`true` prompts the model for punctuation and capitals. `auto` does so unless the training text has no "
        "punctuation.",
    )

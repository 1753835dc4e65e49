"""The keys that an encoder-decoder model adds to a job, which is the TOML file that configures a run."""

from typing import Literal

from accel_asr.job.schema import key
from accel_asr.models.prompted.options import PromptedOptions


class Seq2SeqOptions(PromptedOptions):
    """The keys of [model] for `seq2seq`."""

    target_language: str | None = key(
        None,
        "Rows that have no `target_lang` field are translated into this language. The default is the target language "
        "that all training rows share, or else the spoken language.",
    )
    punctuation: Literal["auto", True, False] = key(
        "auto",
        "`true` prompts the model for punctuation and capitals. `auto` does so unless the training text has no "
        "punctuation.",
    )

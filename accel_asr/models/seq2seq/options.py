"""The keys that an encoder-decoder model adds to a job, which is the TOML file that configures a run."""

from typing import Literal

from accel_asr.job.schema import key
from accel_asr.models.prompted.options import PromptedOptions


class Seq2SeqOptions(PromptedOptions):
    """The keys of [model] for `seq2seq`."""

    target_language: str | None = key(
        None, 'The language to translate into, for the rows that have no "target_lang". Default: the spoken language.'
    )
    punctuation: Literal["auto", True, False] = key(
        "auto", "Prompt for punctuation and capitals. auto does so unless the training text has no punctuation."
    )

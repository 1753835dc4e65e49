"""The keys that `seq2seq` and the published audio LLMs share in a job, which is the TOML file that configures a run."""

from accel_asr.job.schema import key
from accel_asr.models.pretrained.options import OneModelOptions


class PromptedOptions(OneModelOptions):
    """The keys of [model] for a published model that is prompted."""

    language: str | None = key(
        None, "Rows that have no `language` field get this language. The default is the language of the other rows."
    )

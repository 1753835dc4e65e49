"""The keys that `seq2seq` and the published audio LLMs share in a job, which is the TOML file that configures a run."""

from accel_asr.job.schema import key
from accel_asr.models.pretrained.options import OneModelOptions


class PromptedOptions(OneModelOptions):
    """The keys of [model] for a published model that is prompted."""

    language: str | None = key(None, 'The language of the rows that have no "language". Default: that of the others.')

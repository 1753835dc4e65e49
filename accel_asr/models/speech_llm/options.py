"""The keys that a speech LLM adds to a job, which is the TOML file that configures a run."""

from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveInt

from accel_asr.job.schema import Width, key
from accel_asr.job.values import ModelSource, Names
from accel_asr.models.pretrained.options import PretrainedOptions

AUDIO_PLACEHOLDER = "<audio>"
DEFAULT_FREEZE = ["encoder", "llm"]  # so by default only the projector, which joins the two, is trained


def _require_one_placeholder(prompt: str) -> str:
    if prompt.count(AUDIO_PLACEHOLDER) != 1:
        raise ValueError(f"should hold {AUDIO_PLACEHOLDER} once, where the speech goes")
    return prompt


class SpeechLlmOptions(PretrainedOptions):
    """The keys of [model] for a speech LLM."""

    encoder: ModelSource = key(
        ..., "The encoder is loaded from this folder or hub id. It must be a Whisper or a model of the `ctc` family."
    )
    llm: ModelSource = key(..., "The causal language model is loaded from this folder or hub id.")
    freeze: Names = key(
        DEFAULT_FREEZE,
        "Tensors that match these patterns are not trained. The parts are `encoder`, `projector` and `llm`, so by "
        "default only the projector is trained.",
    )
    prompt: Annotated[str, AfterValidator(_require_one_placeholder)] = key(
        f"Audio:{AUDIO_PLACEHOLDER}\nText:",
        f"The language model reads this prompt before the transcript. The speech replaces `{AUDIO_PLACEHOLDER}`.",
    )
    chat: bool = key(False, "`true` puts the prompt into the language model's chat template, as the user's turn.")
    stack: PositiveInt = key(5, "The projector turns this many encoder frames into one token.", le=64)
    projector_width: Width = key(1024, "The projector's hidden layer has this width.")
    window: Literal["trimmed", "full"] = key(
        "trimmed",
        "With a Whisper encoder, `trimmed` adds a short silence to each utterance, and `full` pads it to 30 s.",
    )

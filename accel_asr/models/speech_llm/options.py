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

    encoder: ModelSource = key(..., "A Whisper, or a model of the `ctc` family: a hub id or a folder.")
    llm: ModelSource = key(..., "A causal language model: a hub id or a folder.")
    freeze: Names = key(
        DEFAULT_FREEZE, "Patterns of tensors that stay fixed. The parts are encoder, projector and llm."
    )
    prompt: Annotated[str, AfterValidator(_require_one_placeholder)] = key(
        f"Audio:{AUDIO_PLACEHOLDER}\nText:",
        f"What the language model reads before it writes, with the speech at `{AUDIO_PLACEHOLDER}`.",
    )
    chat: bool = key(False, "Put the prompt into the model's chat template, as the user's turn.")
    stack: PositiveInt = key(5, "How many encoder frames the projector turns into one token.", le=64)
    projector_width: Width = key(1024, "The width of the projector's hidden layer.")
    window: Literal["trimmed", "full"] = key(
        "trimmed", "For a Whisper encoder: trimmed pads each utterance with a margin, and full pads it to 30 s."
    )

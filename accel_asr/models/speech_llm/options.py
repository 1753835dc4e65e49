"""The job keys of the speech-LLM family."""

from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveInt

from accel_asr.job.schema import Width, key
from accel_asr.job.values import ModelSource, Names
from accel_asr.models.pretrained.options import PretrainedOptions

AUDIO = "<audio>"


def _has_a_place_for_audio(prompt: str) -> str:
    if prompt.count(AUDIO) != 1:
        raise ValueError(f"should hold {AUDIO} once, where the speech goes")
    return prompt


class SpeechLlmOptions(PretrainedOptions):
    encoder: ModelSource = key(..., "A Whisper, or a model of the `ctc` family: a hub id or a folder.")
    llm: ModelSource = key(..., "A causal language model: a hub id or a folder.")
    freeze: Names = key(["encoder", "llm"], "The parts are encoder, projector and llm.")
    prompt: Annotated[str, AfterValidator(_has_a_place_for_audio)] = key(
        f"Audio:{AUDIO}\nText:", f"What the language model reads before it writes, with the speech at `{AUDIO}`."
    )
    chat: bool = key(False, "Put the prompt into the model's chat template, as the user's turn.")
    stack: PositiveInt = key(5, "Encoder frames that the projector turns into one token.", le=64)
    projector_width: Width = key(1024, "The width of the projector's hidden layer.")
    window: Literal["trimmed", "full"] = key("trimmed", "A Whisper encoder reads each utterance and a margin, or 30 s.")

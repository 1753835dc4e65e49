"""The keys that a published audio LLM adds to a job, which is the TOML file that configures a run."""

from typing import Annotated

from pydantic import AfterValidator

from accel_asr.job.schema import key
from accel_asr.models.prompted.options import PromptedOptions
from accel_asr.models.speech_llm.options import AUDIO_PLACEHOLDER


def _refuse_placeholder(prompt: str) -> str:
    if AUDIO_PLACEHOLDER in prompt:
        raise ValueError(f"should not hold {AUDIO_PLACEHOLDER}, since a published model has its own place for speech")
    return prompt


class AudioLlmOptions(PromptedOptions):
    """The keys of [model] for `speech-llm` with `model.pretrained`."""

    prompt: Annotated[str, AfterValidator(_refuse_placeholder)] | None = key(
        None,
        "For Granite Speech, this text replaces the instruction to transcribe. For Qwen3-ASR, it gives context, such "
        "as names.",
    )

"""The job keys of the Whisper family."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, model_validator

from accel_asr.job.schema import Share, key
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.pretrained.options import BeamSection, OneModelOptions


class WhisperOptions(OneModelOptions):
    language: str | None = key(None, 'For rows with no "language" of their own. Default: Whisper listens and decides.')
    borrow_language: dict[str, str] = key(
        {}, 'Languages that Whisper lacks, and whose token each takes: `{ rw = "sw" }`.'
    )
    window: Literal["trimmed", "full"] = key(
        "trimmed", "Training pads to the micro-batch's longest and a margin, or to 30 s. Decoding always pads to 30 s."
    )
    margin_seconds: NonNegativeFloat = key(1.0, "Silence after the longest utterance of a trimmed window.", le=30)
    full_share: Share = key(0.0, "The share of trimmed micro-batches that get the full window, and need its memory.")
    timestamp_share: Share = key(0.7, "The share of the windows with cues that are learnt with timestamps.")
    prompt_share: Share = key(0.5, "The share of the windows that are prompted with the text before them.")
    cut_share: Share = key(0.3, "The share of the timed windows that break off in their last cue, as a runtime's do.")

    @model_validator(mode="after")
    def _keys_fit_the_window(self) -> Self:
        if self.window == "full":
            self.refuse_unread(("margin_seconds", "full_share"), "on the full window")
        return self


class WhisperAugment(SpecAugmentSection):
    no_speech_share: Share = key(
        0.05, "Examples without speech that are added for each training utterance. They keep Whisper quiet in noise."
    )

    @property
    def active_no_speech_share(self) -> float:
        return self.no_speech_share if self.enabled else 0.0


class WhisperDecoding(BeamSection):
    timestamps: Literal["auto", True, False] = key(
        "auto", "Decode with timestamp tokens. auto does if the model was tuned with them."
    )

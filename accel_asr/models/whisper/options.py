"""The keys that Whisper adds to a job, which is the TOML file that configures a run.

The encoder window is the length that audio is padded to before the encoder reads it. Whisper was pretrained on a full
window of 30 s, and a trimmed window trains faster. A cue is a timed line of a transcript, such as a subtitle.
"""

from typing import Literal, Self

from pydantic import NonNegativeFloat, model_validator

from accel_asr.job.schema import Share, key
from accel_asr.models.biasing.options import HotwordSection
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.pretrained.options import BeamSection, OneModelOptions


class WhisperOptions(OneModelOptions):
    """The keys of [model] for Whisper."""

    language: str | None = key(None, 'The language of the rows that have no "language". Default: Whisper detects it.')
    borrow_language: dict[str, str] = key(
        {}, 'Maps a language that Whisper lacks to the language whose token it takes over: `{ rw = "sw" }`.'
    )
    window: Literal["trimmed", "full"] = key(
        "trimmed",
        "trimmed pads a training micro-batch to its longest utterance plus a margin, and full pads it to 30 s. "
        "Decoding always pads to 30 s.",
    )
    margin_seconds: NonNegativeFloat = key(1.0, "The silence after the longest utterance in a trimmed window.", le=30)
    full_share: Share = key(
        0.0, "With a trimmed window, the share of micro-batches that get the full window. They need its memory."
    )
    timestamp_share: Share = key(0.7, "The share of the utterances with cues that are trained with timestamps.")
    prompt_share: Share = key(0.5, "The share of the utterances with cues that get the preceding text as a prompt.")
    cut_share: Share = key(
        0.3,
        "The share of the utterances with timestamps whose audio is cut off inside the last cue, as happens when a "
        "runtime transcribes long audio.",
    )

    @model_validator(mode="after")
    def _refuse_trimming_keys_on_the_full_window(self) -> Self:
        if self.window == "full":
            self.refuse_ineffective(("margin_seconds", "full_share"), "on the full window")
        return self


class WhisperAugment(SpecAugmentSection):
    """The keys of [augment] for Whisper."""

    no_speech_share: Share = key(
        0.05,
        "How many examples without speech are added per training utterance. They teach Whisper to write nothing for "
        "silence and noise.",
    )

    @property
    def active_no_speech_share(self) -> float:
        """The value of `no_speech_share`, or 0 if augmentation is turned off."""
        return self.no_speech_share if self.enabled else 0.0


class WhisperDecoding(BeamSection, HotwordSection):
    """The keys of [decode] for Whisper."""

    timestamps: Literal["auto", True, False] = key(
        "auto", "Decode with timestamp tokens. auto does so if the model was fine-tuned with them."
    )

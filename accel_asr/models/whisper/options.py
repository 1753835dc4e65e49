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

    language: str | None = key(
        None,
        "Rows that have no `language` field get this language. By default, it is "
        "[taken from the other rows or detected](pretrained.md#language).",
    )
    borrow_language: dict[str, str] = key(
        {}, 'This table lets a language that Whisper lacks take over the token of another language: `{ rw = "sw" }`.'
    )
    window: Literal["trimmed", "full"] = key(
        "trimmed",
        "`trimmed` pads a training micro-batch to its longest utterance plus a margin, and `full` pads it to 30 s. "
        "Decoding always pads to 30 s.\n"
        "In short runs of whisper-tiny, `trimmed` was several times as fast and about as accurate.\n"
        "For data with cues, `init` writes `full`. On such data, `trimmed` saved little time and "
        "validated slightly worse.",
    )
    margin_seconds: NonNegativeFloat = key(
        1.0,
        "A trimmed window has this much silence after the longest utterance.\n"
        "Without a margin, whisper-tiny made more errors on clips that have no silence of their own.",
        le=30,
    )
    full_share: Share = key(
        0.0,
        "With a trimmed window, this share of the micro-batches is still padded to 30 s.\n"
        "With 0.1, whisper-tiny made slightly fewer errors. The default is 0 because full windows take much more time "
        "and memory.\n"
        "If you train for many steps on short clips, put some long clips in the validation set. Raise this share if "
        "their error rate rises.",
    )
    timestamp_share: Share = key(0.7, "Of the utterances with cues, this share is trained with timestamps.")
    prompt_share: Share = key(0.5, "Of the utterances with cues, this share gets the preceding text as a prompt.")
    cut_share: Share = key(
        0.3,
        "In long audio, a 30 s window often ends in mid-sentence. To prepare the model for that, this share of the "
        "utterances is cut off partway through the last cue. This applies only to utterances that are trained with "
        "timestamps, have several cues, and nearly fill the window.",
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
        "Training adds examples that have no speech, at this rate: 0.05 adds one for every 20 utterances. They teach "
        "Whisper to output nothing for silence and noise.\n"
        "With them, whisper-tiny invented far fewer words, and was as accurate on speech.",
    )

    @property
    def active_no_speech_share(self) -> float:
        """The value of `no_speech_share`, or 0 if augmentation is turned off."""
        return self.no_speech_share if self.enabled else 0.0


class WhisperDecoding(BeamSection, HotwordSection):
    """The keys of [decode] for Whisper."""

    timestamps: Literal["auto", True, False] = key(
        "auto", "`true` decodes with timestamp tokens. `auto` does so if the model was fine-tuned with them."
    )

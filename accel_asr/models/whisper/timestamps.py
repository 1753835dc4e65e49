"""Decides at random how an utterance with cues is trained: with or without timestamps, prompted, or cut off.

A cue is a timed line of a transcript, such as a subtitle. The manifest reader joins neighbouring cues into one
utterance. It stores them in the utterance's field `CUES`, and the cues that came before them in `PREVIOUS_CUES`.

A runtime transcribes long audio in windows of 30 s. It prompts Whisper with the text so far, and its windows often
end in the middle of a cue. Training imitates the prompts and the cuts, so that Whisper keeps working in such a runtime.
"""

import random
from dataclasses import dataclass, replace

import numpy as np

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.manifests.cues import CUES, PREVIOUS_CUES, Cue, read_cues
from accel_asr.data.utterance import Utterance
from accel_asr.models.whisper.encoder import EncoderWindow
from accel_asr.models.whisper.options import WhisperOptions

# The field of an utterance that holds the cues to prompt with. The NUL keeps any manifest from having such a field.
PROMPT_FIELD = "\0prompt"

# A wave that is cut off gets silence at its start, so that the cut falls on the end of the 30 s window. If that would
# take more silence than this, the wave is not cut. The limit is a rule of thumb, which keeps the window mostly speech.
_MAX_LEADING_SILENCE_SECONDS = 8.0
# The cut lies within the middle 80% of the last cue, so that some of the cue is heard and some is missing.
_EARLIEST_CUT = 0.1
_CUT_RANGE = 0.8


@dataclass(frozen=True)
class CueSampler:
    """Makes the random choices for training utterances, with the probabilities that the job sets."""

    options: WhisperOptions
    window: EncoderWindow
    trains_timestamps: bool

    def draw(self, utterance: Utterance, wave: Wave, time_scale: float) -> tuple[Utterance, Wave]:
        """Returns the utterance and the wave to train on this time.

        The result has the field `CUES` only if it is to have timestamps, and `PROMPT_FIELD` only if it is to have a
        prompt. Speed perturbation has made the wave `time_scale` times as long as its cues say.
        """
        if CUES not in utterance.extra and PREVIOUS_CUES not in utterance.extra:
            return utterance, wave
        # All four numbers are always drawn, so that later random choices do not depend on these.
        has_timestamps = random.random() < self.options.timestamp_share and self.trains_timestamps
        has_prompt = random.random() < self.options.prompt_share
        is_cut = random.random() < self.options.cut_share
        cut_position = _EARLIEST_CUT + _CUT_RANGE * random.random()

        fields = {name: value for name, value in utterance.extra.items() if name != CUES}
        previous_cues = read_cues(utterance, PREVIOUS_CUES) if has_prompt else None
        if previous_cues:
            fields[PROMPT_FIELD] = previous_cues
        cues = read_cues(utterance)
        if cues is not None and has_timestamps:
            cues = [(start * time_scale, end * time_scale, text) for start, end, text in cues]
            if is_cut and len(cues) > 1:  # cutting the only cue would leave no text to learn
                cues, wave = self._cut_in_last_cue(cues, wave, cut_position)
            fields[CUES] = cues
        return replace(utterance, extra=fields), wave

    def with_most_tokens(self, utterance: Utterance) -> Utterance:
        """Returns the utterance with its timestamps and its prompt, for the dry run that probes the memory."""
        if not self.trains_timestamps:
            return utterance
        return replace(utterance, extra={**utterance.extra, PROMPT_FIELD: read_cues(utterance, PREVIOUS_CUES)})

    def may_fill_window(self, samples: int) -> bool:
        """Returns whether `draw` may pad a wave of that many samples to the full window."""
        if not self.trains_timestamps or self.options.cut_share == 0:
            return False
        return self.window.full_seconds - samples / self.window.sample_rate <= _MAX_LEADING_SILENCE_SECONDS

    def _cut_in_last_cue(self, cues: list[Cue], wave: Wave, position: float) -> tuple[list[Cue], Wave]:
        """Makes the full window end inside the last cue, at `position` from 0 to 1. Returns the new cues and wave.

        The last cue loses its text, since Whisper should write only the start time of a cue that is cut off.
        """
        sample_rate = self.window.sample_rate
        last_start, last_end, _ = cues[-1]
        cut_seconds = last_start + position * (last_end - last_start)
        kept_samples = min(round(cut_seconds * sample_rate), len(wave))
        silence_samples = self.window.full_samples - kept_samples
        if not 0 <= silence_samples <= _MAX_LEADING_SILENCE_SECONDS * sample_rate:
            return cues, wave
        shift = silence_samples / sample_rate
        cut_cues = [*cues[:-1], (last_start, last_end, "")]
        shifted_cues = [(start + shift, end + shift, text) for start, end, text in cut_cues]
        return shifted_cues, np.pad(wave[:kept_samples], (silence_samples, 0))

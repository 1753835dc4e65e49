"""Whisper's timestamps: what a window is trained on, and the segments in what it writes."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, WhisperTimeStampLogitsProcessor

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.manifests.cues import CUES, PREVIOUS, Cue, cues_of
from accel_asr.data.utterance import Utterance
from accel_asr.models.whisper.labels import Labels
from accel_asr.models.whisper.options import WhisperOptions

PROMPT = "\0prompt"  # a field that no manifest can hold: the cues that this draw is prompted with

_MOST_LEAD_SECONDS = 8.0


def drawn(
    utterance: Utterance, wave: Wave, stretch: float, options: WhisperOptions, rate: int, window_samples: int
) -> tuple[Utterance, Wave]:
    """One draw of a window, whose wave is `stretch` times as long as it was timed."""
    cues, extra = cues_of(utterance), {name: one for name, one in utterance.extra.items() if name != CUES}
    is_timed, is_prompted, is_cut, where = (random.random() for _ in range(4))
    if is_prompted < options.prompt_share and (previous := cues_of(utterance, PREVIOUS)):
        extra[PROMPT] = previous
    if cues is not None and is_timed < options.timestamp_share:
        cues = [(start * stretch, end * stretch, text) for start, end, text in cues]
        if len(cues) > 1 and is_cut < options.cut_share:
            cues, wave = _cut(cues, wave, 0.1 + 0.8 * where, rate, window_samples)
        extra[CUES] = cues
    return replace(utterance, extra=extra), wave


def may_be_cut(seconds: float, window_seconds: float) -> bool:
    """Whether a draw may fill the whole window."""
    return window_seconds - seconds <= _MOST_LEAD_SECONDS


def _cut(cues: list[Cue], wave: Wave, where: float, rate: int, window_samples: int) -> tuple[list[Cue], Wave]:
    """A runtime's window ends where it must, often inside a cue. Whisper then writes that cue's start and no more."""
    start, end, _ = cues[-1]
    wave_end = min(round((start + where * (end - start)) * rate), len(wave))
    if not 0 <= (lead := window_samples - wave_end) <= _MOST_LEAD_SECONDS * rate:
        return cues, wave
    shifted = [(first + lead / rate, last + lead / rate, text) for first, last, text in [*cues[:-1], (start, end, "")]]
    return shifted, np.pad(wave[:wave_end], (lead, 0))


class _EveryStartHasText(LogitsProcessor):
    """Our pieces end at pauses, so there is no next window to leave a cue to."""

    def __init__(self, labels: Labels, begin: int) -> None:
        self.labels, self.begin = labels, begin

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] > self.begin + 1:
            has_opened = (input_ids[:, -2:] >= self.labels.first_time).all(1)
            scores[:, self.labels.end].masked_fill_(has_opened, -torch.inf)
        return scores


def rules(labels: Labels, begin: int) -> LogitsProcessorList:
    """For a search that starts at position `begin`: times rise, and come in pairs around text."""
    settings = GenerationConfig(eos_token_id=labels.end, no_timestamps_token_id=labels.first_time - 1)
    return LogitsProcessorList([_EveryStartHasText(labels, begin), WhisperTimeStampLogitsProcessor(settings, begin)])


def segments_in(tokens: Sequence[int], labels: Labels, seconds: float) -> list[Cue]:
    found, start, text = list[Cue](), 0.0, list[int]()
    for token in [*tokens, None]:
        if token is not None and token < labels.first_time:
            text.append(token)
            continue
        time = seconds if token is None else min((token - labels.first_time) * labels.frame_seconds, seconds)
        if words := labels.decode(text):
            found.append((start, time, words))
        start, text = time, []
    return found

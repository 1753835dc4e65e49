"""Finds the times and the probabilities of Whisper's tokens, in one more pass of the decoder over a known text.

Some heads of the cross-attention look at the audio of the token that they are about to write. A published model lists
these alignment heads in its generation settings. Dynamic time warping turns their attention into rising times.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import soxr
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.audio import vad
from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.components.timed_text import TimedToken, to_transcript
from accel_asr.models.pretrained.description import Description
from accel_asr.models.transcript import Transcript, Word
from accel_asr.models.whisper.encoder import EncoderWindow
from accel_asr.models.whisper.network import Network
from accel_asr.models.whisper.vocabulary import Vocabulary

_SMOOTHING_FRAMES = 7  # the width of the median filter over the attention, as in OpenAI's Whisper
_MIN_DEVIATION = 1e-10


class WordAligner:
    """Times the words of one Whisper model."""

    def __init__(self, description: Description, vocabulary: Vocabulary, window: EncoderWindow) -> None:
        self._vocabulary = vocabulary
        self._window = window
        self._max_length: int = description.config.max_target_positions
        self._heads_by_layer = _find_alignment_heads(description)

    def align(
        self, model: Network, inputs: Inputs, languages: Sequence[str], token_rows: Sequence[Sequence[int]]
    ) -> list[Transcript]:
        """Returns each row's text tokens as a transcript with words. `inputs` must hold the encoder's output."""
        sample_rate = self._window.sample_rate
        waves = [
            soxr.resample(wave[: round(seconds * sample_rate)], sample_rate, vad.SAMPLE_RATE)
            for wave, seconds in zip(inputs["waves"].cpu().numpy(), inputs["seconds"], strict=True)
        ]
        transcripts = []
        for row, speech in enumerate(vad.find_speech_in_waves(waves)):
            seconds = inputs["seconds"][row]
            tokens = self._time_tokens(model, inputs["encoded"][row], languages[row], token_rows[row], seconds)
            transcript = to_transcript(tokens, self._vocabulary.decode, seconds)
            transcripts.append(replace(transcript, words=[_trim_to_speech(word, speech) for word in transcript.words]))
        return transcripts

    def _time_tokens(
        self, model: Network, encoded: Tensor, language: str, tokens: Sequence[int], seconds: float
    ) -> list[TimedToken]:
        """Returns the text tokens with their times, and then the end token. `encoded` is (frames, width)."""
        if not tokens:
            return []
        vocabulary = self._vocabulary
        prefix = vocabulary.prefix(language, with_timestamps=False)
        tokens = tokens[: self._max_length - len(prefix)]
        inputs = torch.tensor([[*prefix, *tokens]], device=encoded.device)
        targets = [*tokens, vocabulary.end]
        frame_count = self._window.speech_frames(round(seconds * self._window.sample_rate))
        states, attention = self._run_decoder(model, inputs, encoded[None], len(prefix) - 1, frame_count)
        # The special tokens after the end token, such as timestamps, are no alternatives to a word.
        log_probs = model.head(states)[:, : vocabulary.end + 1].float().log_softmax(-1).nan_to_num(-math.inf)
        target_log_probs = log_probs[range(len(targets)), targets].tolist()
        times = [*(warp(attention) * self._window.frame_seconds).tolist(), seconds]
        return list(map(TimedToken, targets, times, times[1:], target_log_probs))

    def _run_decoder(
        self, model: Network, inputs: Tensor, encoded: Tensor, first_position: int, frame_count: int
    ) -> tuple[Tensor, NDArray[np.float32]]:
        """Returns the decoder's states from `first_position` on, and their mean attention as (positions, frames)."""
        projections: dict[nn.Module, Tensor] = {}

        def record(layer: nn.Module, arguments: object, output: Tensor) -> None:
            projections[layer] = output[0]

        # Fused attention returns no weights, so they are computed again from the queries and the keys.
        layers = {model.decoder.layers[index].encoder_attn: heads for index, heads in self._heads_by_layer.items()}
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.q_proj.register_forward_hook(record))
                hooks.enter_context(layer.k_proj.register_forward_hook(record))
            states = model.decoder(input_ids=inputs, encoder_hidden_states=encoded, use_cache=False).last_hidden_state

        summed = []
        for layer, heads in layers.items():
            queries = projections[layer.q_proj][first_position:].unflatten(1, (layer.num_heads, -1))[:, heads]
            keys = projections[layer.k_proj][:frame_count].unflatten(1, (layer.num_heads, -1))[:, heads]
            logits = torch.einsum("phw,fhw->hpf", queries * layer.scaling, keys)
            summed.append(_sharpen(logits.float().softmax(-1)).sum(0))
        return states[0, first_position:], torch.stack(summed).sum(0).nan_to_num().cpu().numpy()


def _find_alignment_heads(description: Description) -> dict[int, list[int]]:
    """Returns the alignment heads of each layer. For a model that lists none, they are all of its upper layers'."""
    layer_count = description.config.decoder_layers
    head_count = description.config.decoder_attention_heads
    heads_by_layer = defaultdict(list)
    for layer, head in getattr(description.generation, "alignment_heads", None) or ():
        if layer < layer_count and head < head_count:  # a distilled model may still list its teacher's
            heads_by_layer[layer].append(head)
    return heads_by_layer or {layer: list(range(head_count)) for layer in range(layer_count // 2, layer_count)}


def _sharpen(weights: Tensor) -> Tensor:
    """Standardises attention of shape (heads, positions, frames) over the positions, and smooths it in time."""
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    standardised = (weights - mean) / deviation.clamp_min(_MIN_DEVIATION)
    padded = F.pad(standardised, (_SMOOTHING_FRAMES // 2, _SMOOTHING_FRAMES // 2), mode="replicate")
    return padded.unfold(2, _SMOOTHING_FRAMES, 1).sort().values[..., _SMOOTHING_FRAMES // 2]


def warp(attention: NDArray[np.float32]) -> NDArray[np.int64]:
    """Returns the first frame of each position, on the rising path that collects the most of the (positions, frames).

    Each frame goes to one position. A position may get none, so there may be more positions than frames.
    """
    position_count, frame_count = attention.shape
    collected = np.pad(attention.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))  # by a position before each frame
    best = collected[0]  # for each frame, the most that the positions so far collect before it
    gains = []
    for position in range(1, position_count):
        gains.append(best - collected[position])  # of letting this position start at each frame
        best = np.maximum.accumulate(gains[-1]) + collected[position]
    starts = [frame_count]
    for gain in reversed(gains):
        starts.append(int(gain[: starts[-1] + 1].argmax()))
    return np.array([0, *reversed(starts[1:])])


def _trim_to_speech(word: Word, speech: Sequence[vad.TimeRange]) -> Word:
    """Time warping gives every frame to some token. This takes the pause beside a word off it again."""
    overlaps = [(max(start, word.start), min(end, word.end)) for start, end in speech]
    start, end = max(overlaps, key=lambda overlap: overlap[1] - overlap[0], default=(0.0, 0.0))
    return word._replace(start=start, end=end) if start < end else word

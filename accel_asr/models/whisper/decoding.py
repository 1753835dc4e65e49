"""Decodes a micro-batch with Whisper, with or without timestamps.

The prefix is the special tokens that the decoder starts from, such as <|startoftranscript|> <|de|> <|transcribe|>.
With timestamps, Whisper writes segments, each of which is some text between two timestamp tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, WhisperTimeStampLogitsProcessor

from accel_asr import scoring
from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.biasing.hotwords import read_hotwords
from accel_asr.models.pretrained.tokens import token_limit, trim_hypothesis
from accel_asr.models.transcript import Transcript
from accel_asr.models.whisper.encoder import EncoderWindow
from accel_asr.models.whisper.language_detection import detect_languages
from accel_asr.models.whisper.network import Network
from accel_asr.models.whisper.options import WhisperDecoding
from accel_asr.models.whisper.prompt import encode_prompt
from accel_asr.models.whisper.text_settings import TextSettings
from accel_asr.models.whisper.vocabulary import Vocabulary
from accel_asr.models.whisper.word_times import WordAligner

_LANGUAGE_POSITION = 1  # the language token follows the start token


@dataclass(frozen=True)
class Transcriber:
    """Runs greedy or beam search for one Whisper model."""

    vocabulary: Vocabulary
    window: EncoderWindow
    text_settings: TextSettings
    max_length: int  # the decoder's maximum sequence length in tokens, including the prefix
    aligner: WordAligner

    def transcribe(
        self, model: Network, inputs: Inputs, settings: WhisperDecoding, with_words: bool
    ) -> list[Transcript]:
        """Returns one hypothesis per row. It has segments if the decoder writes timestamps.

        `inputs` is the result of `WhisperFamily.collate`, and is modified for the validation loss that follows. It
        gains the encoder's output, and its decoder inputs get any detected languages.
        """
        encoded = self._encode(model, inputs)
        with_timestamps = self.text_settings.trains_timestamps if settings.timestamps == "auto" else settings.timestamps
        codes = self._fill_in_languages(model, encoded, inputs["languages"])
        prompt = self.prompt(settings)
        prefix_rows = [prompt + self.vocabulary.prefix(code, with_timestamps) for code in codes]
        prefixes = torch.tensor(prefix_rows, device=encoded.device)
        # For a row of unknown language, `collate` put English into the decoder's inputs as a stand-in. The validation
        # loss should use the detected language instead.
        if self.vocabulary.is_multilingual:
            inputs["tokens"][:, _LANGUAGE_POSITION] = prefixes[:, len(prompt) + _LANGUAGE_POSITION]

        prefix_length = prefixes.shape[1]
        limits = [min(token_limit(seconds), self.max_length - prefix_length) for seconds in inputs["seconds"]]
        processors = _timestamp_processors(self.vocabulary, prefix_length) if with_timestamps else None
        generated = model.generate(encoded, prefixes, self._search_config(settings, max(limits)), processors)
        hypotheses = [
            trim_hypothesis(row, self.vocabulary.end, limit, self.vocabulary.first_timestamp)
            for row, limit in zip(generated, limits, strict=True)
        ]
        text_rows = [[token for token in row if token < self.vocabulary.end] for row in hypotheses]
        if with_words:
            transcripts = self.aligner.align(model, inputs, codes, text_rows)
        else:
            transcripts = [Transcript(self.vocabulary.decode(row)) for row in hypotheses]
        for row, transcript in enumerate(transcripts):
            if with_timestamps:
                # The vocabulary calls a segment a cue. Both are (start, end, text).
                segments = self.vocabulary.decode_cues(hypotheses[row], inputs["seconds"][row])
                transcript = replace(transcript, text=scoring.join(text for _, _, text in segments), segments=segments)
            transcripts[row] = replace(transcript, is_cut_off=self.vocabulary.end not in generated[row][: limits[row]])
        return transcripts

    def prompt(self, settings: WhisperDecoding) -> list[int]:
        """Returns the tokens that name the hotwords, which go before the prefix."""
        if settings.hotwords is None:
            return []
        hotwords = read_hotwords(settings.hotwords)
        return encode_prompt(hotwords, self.vocabulary, self.text_settings.case, self.max_length)

    def align(self, model: Network, inputs: Inputs, text_rows: Sequence[Sequence[int]]) -> list[Transcript]:
        """Returns each row's text tokens as a transcript with words."""
        codes = self._fill_in_languages(model, self._encode(model, inputs), inputs["languages"])
        return self.aligner.align(model, inputs, codes, text_rows)

    def _encode(self, model: Network, inputs: Inputs) -> Tensor:
        """Returns the encoder's output, and adds it to `inputs`."""
        # Decoding pads to the full 30 s even if training did not, because every other runtime will.
        padding = self.window.full_samples - inputs["waves"].shape[1]
        inputs["encoded"] = model.encode(F.pad(inputs["waves"], (0, padding)), inputs["speech_frames"])
        return inputs["encoded"]

    def _fill_in_languages(self, model: Network, encoded: Tensor, codes: list[str | None]) -> list[str]:
        """Replaces each unknown language by the detected one. A fine-tuned model picks among those it has learnt."""
        known_codes = [code for code in codes if code is not None]
        if len(known_codes) == len(codes):
            return known_codes
        candidates = self.text_settings.languages.trained or list(self.vocabulary.language_tokens)
        detected_codes = detect_languages(model, self.vocabulary, encoded, candidates)
        return [code or detected for code, detected in zip(codes, detected_codes, strict=True)]

    def _search_config(self, settings: WhisperDecoding, max_new_tokens: int) -> GenerationConfig:
        return GenerationConfig(
            max_new_tokens=max_new_tokens,
            num_beams=settings.beam if settings.method == "beam" else 1,
            decoder_start_token_id=self.vocabulary.start,
            eos_token_id=self.vocabulary.end,
            pad_token_id=self.vocabulary.end,
            suppress_tokens=self.text_settings.suppressed.anywhere or None,
            begin_suppress_tokens=self.text_settings.suppressed.at_start or None,
        )


def _timestamp_processors(vocabulary: Vocabulary, prefix_length: int) -> LogitsProcessorList:
    """Returns the constraints that make timestamps rise and come in pairs around some text."""
    config = GenerationConfig(eos_token_id=vocabulary.end, no_timestamps_token_id=vocabulary.no_timestamps)
    return LogitsProcessorList(
        [_ForbidEndAfterStartTime(vocabulary, prefix_length), WhisperTimeStampLogitsProcessor(config, prefix_length)]
    )


class _ForbidEndAfterStartTime(LogitsProcessor):
    """Keeps the decoder from ending right after it has opened a segment.

    Whisper does that to leave a segment to the next 30 s window. This package cuts long audio at pauses and decodes
    each piece on its own, so such a segment would be lost.

    The decoder may still end after its very first timestamp. That is what it is trained to write for audio without
    speech: <|0.00|> <|endoftext|>.
    """

    def __init__(self, vocabulary: Vocabulary, prefix_length: int) -> None:
        self._vocabulary = vocabulary
        self._prefix_length = prefix_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        generated_count = input_ids.shape[1] - self._prefix_length
        if generated_count >= 2:
            # Two timestamps in a row are the end of one segment and the start of the next.
            has_opened_segment = (input_ids[:, -2:] >= self._vocabulary.first_timestamp).all(1)
            scores[:, self._vocabulary.end].masked_fill_(has_opened_segment, -torch.inf)
        return scores

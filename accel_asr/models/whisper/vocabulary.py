"""Whisper's tokens: its special tokens, its language tokens, its timestamps and its text.

A multilingual Whisper writes this sequence. An English-only one has no language token and no task token.

    <|startoftranscript|> <|de|> <|transcribe|> <|notimestamps|> text <|endoftext|>

The tokens before the text are called the prefix here. With timestamps, the prefix lacks <|notimestamps|>, and each cue
(a timed line of the transcript) stands between two timestamp tokens, as in <|0.00|> text <|2.40|>.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from accel_asr import scoring
from accel_asr.data.manifests.cues import Cue
from accel_asr.errors import UserError
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.languages import normalize_language
from accel_asr.models.pretrained.tokens import UNSCORED
from accel_asr.models.whisper.encoder import EncoderWindow
from accel_asr.models.whisper.languages import candidate_names

SPECIAL_TOKEN = re.compile(r"<\|[^|<>\s]+\|>")  # such as "<|endoftext|>" or "<|2.40|>"


class Vocabulary:
    """Converts between text and Whisper's tokens, and holds the ids of the special tokens."""

    def __init__(self, description: Description, window: EncoderWindow, borrowed_languages: Mapping[str, str]) -> None:
        """`borrowed_languages` maps each language that Whisper lacks to the one whose token it takes over."""
        generation = description.generation
        self.tokenizer: Any = description.tokenizer
        self._generation = generation
        self._window = window

        self.start: int = generation.decoder_start_token_id
        self.end: int = generation.eos_token_id
        self.no_timestamps: int = generation.no_timestamps_token_id
        # Tokenizers spell these three in different ways, but their ids always lie next to that of <|notimestamps|>:
        # <|startofprev|>, <|nospeech|>, <|notimestamps|>, <|0.00|>.
        self.start_of_previous = self.no_timestamps - 2
        self.no_speech = self.no_timestamps - 1
        self.first_timestamp = self.no_timestamps + 1
        # There is one timestamp token for each encoder frame (20 ms) from 0 to 30 s, including both ends.
        self.has_timestamps: bool = description.config.vocab_size > self.first_timestamp + window.full_frames

        self.is_multilingual: bool = generation.is_multilingual
        # Maps a language's code to its token id. An English-only model has no such token, so its target has no loss.
        self.language_tokens = {"en": UNSCORED}
        if self.is_multilingual:
            self.language_tokens = {name.strip("<|>"): token for name, token in generation.lang_to_id.items()}
        # The lender is the language whose token is taken over. Whisper itself must have it, hence `borrowed_codes={}`.
        self._borrowed_codes = {
            normalize_language(language): self._find_code(lender, "model.borrow_language", borrowed_codes={})
            for language, lender in borrowed_languages.items()
        }

    def language_code(self, language: str, place: str) -> str:
        """Returns Whisper's code for a language that is given as "de", "deu", "de-AT", "German" or "Deutsch".

        If Whisper lacks the language, it raises a `UserError` that starts with `place`.
        """
        return self._find_code(language, place, self._borrowed_codes)

    def _find_code(self, language: str, place: str, borrowed_codes: Mapping[str, str]) -> str:
        for name in candidate_names(language):
            code = borrowed_codes.get(name, name)
            if code in self.language_tokens:
                return code
        if not self.is_multilingual:
            raise UserError(f'{place}: the language is "{language}", but this Whisper knows only English.')
        raise UserError(
            f'{place}: this Whisper has no language "{language}". To train a new one, let it take over the token of a '
            f'related one, as in model.borrow_language = {{ "{language}" = "sw" }}. '
            f"The codes are {' '.join(sorted(self.language_tokens))}."
        )

    def prefix(self, language_code: str, with_timestamps: bool) -> list[int]:
        """Returns the special tokens that come before the text."""
        tokens = [self.start]
        if self.is_multilingual:
            tokens += [self.language_tokens[language_code], self._generation.task_to_id["transcribe"]]
        if not with_timestamps:
            tokens.append(self.no_timestamps)
        return tokens

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a text. Whisper learnt texts with a leading space, except in scripts without spaces."""
        if text and not scoring.is_unspaced(text[0]):
            text = f" {text}"
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_cues(self, cues: Sequence[Cue]) -> list[int]:
        """Returns the tokens of the cues, each between its two timestamps. The timestamps never go backwards.

        A cue without text gets only its start, which is how Whisper marks a cue that the window's end cuts off.
        An empty list gives the single token <|0.00|>, since decoding with timestamps forces the first token to be one.
        """
        if not cues:
            return [self.first_timestamp]
        tokens = []
        frame = 0
        for start, end, text in cues:
            frame = self._round_to_frame(start, earliest=frame)
            tokens.append(self.first_timestamp + frame)
            if text:
                frame = self._round_to_frame(end, earliest=frame + 1)  # decoding forbids a cue of no length
                tokens += [*self.encode(text), self.first_timestamp + frame]
        return tokens

    def _round_to_frame(self, seconds: float, earliest: int) -> int:
        """Returns the encoder frame nearest to the time, kept between the frame `earliest` and the window's end."""
        frame = round(seconds / self._window.frame_seconds)
        return min(max(frame, earliest), self._window.full_frames)

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of the tokens, without special tokens."""
        text = self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join(text.split())

    def decode_cues(self, tokens: Sequence[int], audio_seconds: float) -> list[Cue]:
        """Returns the text between each two timestamps, with its times. No time exceeds the audio's length."""
        cues = []
        start = 0.0
        text_tokens: list[int] = []
        for token in tokens:
            if token < self.first_timestamp:
                text_tokens.append(token)
                continue
            end = min((token - self.first_timestamp) * self._window.frame_seconds, audio_seconds)
            cues.append((start, end, self.decode(text_tokens)))
            start = end
            text_tokens = []
        cues.append((start, audio_seconds, self.decode(text_tokens)))  # any text that no timestamp has closed
        return [(start, end, text) for start, end, text in cues if text]

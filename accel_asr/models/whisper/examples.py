"""Turns an utterance into a training example for Whisper's decoder: its input tokens and their targets.

An utterance may carry cues, which are the timed lines of its transcript, and a prompt, which is the text before it.
`vocabulary.py` shows the sequence of tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

from accel_asr.data.manifests.cues import CUES, PREVIOUS_CUES, Cue, read_cues
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.models.pretrained.text_case import convert_case
from accel_asr.models.pretrained.tokens import UNSCORED
from accel_asr.models.whisper.timestamps import PROMPT_FIELD
from accel_asr.models.whisper.vocabulary import SPECIAL_TOKEN, Vocabulary


class Example(NamedTuple):
    """The decoder's input tokens, and for each the token that should follow it, or `UNSCORED` for no loss."""

    inputs: list[int]
    targets: list[int]


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds the examples of one run. Its methods take Whisper's language code, which is None if it is unknown."""

    vocabulary: Vocabulary
    text_case: str  # "keep", "lower" or "upper"
    max_length: int  # the decoder's maximum sequence length in tokens
    trains_timestamps: bool  # whether the run trains timestamps at all

    def problem(self, utterance: Utterance, language_code: str | None) -> Problem | None:
        """Returns why no example can be built from the utterance's text, or None if one can."""
        if special_token := SPECIAL_TOKEN.search(utterance.target):
            return Problem("with Whisper's special tokens in the text", special_token[0])
        # `read_cues` is called only because it raises for invalid cues. PREVIOUS_CUES are those that a prompt is from.
        try:
            read_cues(utterance, CUES)
            read_cues(utterance, PREVIOUS_CUES)
        except ValueError:
            return Problem(f'with "{CUES}" or "{PREVIOUS_CUES}" that are no rising list of a start, an end and a text')
        # Only the shortest form must fit, since `build` drops the timestamps and the prompt if there is no room.
        length = len(self._build_without_timestamps(utterance, language_code).inputs)
        if length > self.max_length:
            return Problem(f"with more than the {self.max_length} tokens that Whisper takes", f"{length} tokens")
        return None

    def build(self, utterance: Utterance, language_code: str | None) -> Example:
        """Returns the example. It has timestamps and a prompt if the utterance has them and the decoder has room."""
        cues = self._cues_to_train(utterance)
        if cues is not None:
            example = self._assemble(utterance, language_code, self._encode_cues(cues), with_timestamps=True)
            if len(example.inputs) <= self.max_length:
                return self._add_prompt(example, utterance, with_timestamps=True)
        example = self._build_without_timestamps(utterance, language_code)
        return self._add_prompt(example, utterance, with_timestamps=False)

    def _cues_to_train(self, utterance: Utterance) -> list[Cue] | None:
        """Returns the utterance's cues, or None if it is to have no timestamps."""
        if not self.trains_timestamps:
            return None
        try:
            return read_cues(utterance)
        except ValueError:  # training leaves out a row with invalid cues, but validation still decodes it
            return None

    def _build_without_timestamps(self, utterance: Utterance, language_code: str | None) -> Example:
        return self._assemble(utterance, language_code, self._encode_text(utterance.target), with_timestamps=False)

    def _assemble(
        self, utterance: Utterance, language_code: str | None, text_tokens: list[int], with_timestamps: bool
    ) -> Example:
        """Puts the special tokens around the tokens of the text."""
        # English stands in for an unknown language. Validation replaces it by the detected one.
        prefix = self.vocabulary.prefix(language_code or "en", with_timestamps)
        # Each position predicts the next token, so the start token is not a target. The task and <|notimestamps|> are
        # the user's choice, so they have no loss. Within the prefix, only the token after the start token is learnt.
        prefix_targets = [UNSCORED] * (len(prefix) - 1)
        if prefix_targets:  # with timestamps, the prefix of an English-only model is the start token alone
            prefix_targets[0] = self._first_target(utterance, language_code)
        return Example([*prefix, *text_tokens], [*prefix_targets, *text_tokens, self.vocabulary.end])

    def _first_target(self, utterance: Utterance, language_code: str | None) -> int:
        """Returns the token that follows the start token: the language, or <|nospeech|> for an empty transcript."""
        if not utterance.target:
            return self.vocabulary.no_speech
        # An unknown language has no loss, since its token in the inputs is only a stand-in.
        return self.vocabulary.language_tokens[language_code] if language_code else UNSCORED

    def _add_prompt(self, example: Example, utterance: Utterance, with_timestamps: bool) -> Example:
        """Puts as much of the end of the utterance's prompt as fits before the example. The prompt has no loss."""
        # Runtimes give at most half of the decoder's length to a prompt, and <|startofprev|> takes one token of that.
        room = min(self.max_length // 2, self.max_length - len(example.inputs)) - 1
        all_cues = utterance.extra.get(PROMPT_FIELD) or []
        # The tokenizer would turn text such as "<|endoftext|>" into that token, and `problem` does not check prompts.
        cues = [(start, end, text) for start, end, text in all_cues if not SPECIAL_TOKEN.search(text)]
        if room <= 0 or not cues:
            return example
        if with_timestamps:
            tokens = self._encode_cues(cues)
        else:
            tokens = [token for _, _, text in cues for token in self._encode_text(text)]
        prompt = [self.vocabulary.start_of_previous, *tokens[-room:]]
        return Example(prompt + example.inputs, [UNSCORED] * len(prompt) + example.targets)

    def _encode_text(self, text: str) -> list[int]:
        return self.vocabulary.encode(convert_case(text, self.text_case))

    def _encode_cues(self, cues: list[Cue]) -> list[int]:
        converted = [(start, end, convert_case(text, self.text_case)) for start, end, text in cues]
        return self.vocabulary.encode_cues(converted)

"""The tokens that Whisper is trained on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES

from accel_asr import scoring
from accel_asr.data.manifests.cues import Cue
from accel_asr.errors import UserError
from accel_asr.models.pretrained.tokens import UNSCORED
from accel_asr.models.whisper.languages import candidate_names, spelled

_ENGLISH_ONLY_VOCABULARY = 51_864
SPECIAL_TOKEN = re.compile(r"<\|[^|<>\s]+\|>")


def complete_generation(generation: Any, config: Any, tokenizer: Any) -> None:
    """Older and home-made models lack settings that transformers and CTranslate2 go by. The tokenizer has them."""
    ids = tokenizer.get_vocab()
    languages = {f"<|{code}|>": ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
    if getattr(generation, "is_multilingual", None) is None:
        generation.is_multilingual = bool(languages) and config.vocab_size != _ENGLISH_ONLY_VOCABULARY
    if generation.is_multilingual:
        generation.lang_to_id = languages
        generation.task_to_id = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    generation.decoder_start_token_id = ids["<|startoftranscript|>"]
    generation.no_timestamps_token_id = ids["<|notimestamps|>"]
    generation.eos_token_id = generation.pad_token_id = generation.bos_token_id = ids["<|endoftext|>"]
    generation.max_length = config.max_target_positions
    generation.forced_decoder_ids = None  # it would overrule the language
    generation._from_model_config = False


class Labels:
    def __init__(self, tokenizer: Any, generation: Any, borrowed: Mapping[str, str], frame_seconds: float) -> None:
        self._tokenizer, self._generation = tokenizer, generation
        self.start, self.end = generation.decoder_start_token_id, generation.eos_token_id
        self.first_time, self.frame_seconds = generation.no_timestamps_token_id + 1, frame_seconds
        self.before, self.no_speech = self.first_time - 3, self.first_time - 2  # tokenizers spell them in other ways
        self.multilingual = generation.is_multilingual
        self.languages = {"en": UNSCORED}  # each code's token
        if self.multilingual:
            self.languages = {name.strip("<|>"): token for name, token in generation.lang_to_id.items()}
        self._borrowed: dict[str, str] = {}
        self._borrowed = {spelled(new): self.code(old, "model.borrow_language") for new, old in borrowed.items()}

    def code(self, language: str, place: str) -> str:
        """Whisper's code for a language given as "de", "deu", "de-AT", "German" or "Deutsch"."""
        for name in candidate_names(language):
            if (code := self._borrowed.get(name, name)) in self.languages:
                return code
        if not self.multilingual:
            raise UserError(f'{place}: the language is "{language}", but this Whisper knows only English.')
        raise UserError(
            f'{place}: this Whisper has no language "{language}". To train a new one, let it take over the token of a '
            f'related one, as in model.borrow_language = {{ "{language}" = "sw" }}. '
            f"The codes are {' '.join(sorted(self.languages))}."
        )

    def prompt(self, code: str, timed: bool = False) -> list[int]:
        task = [self.languages[code], self._generation.task_to_id["transcribe"]] if self.multilingual else []
        return [self.start, *task, *[self._generation.no_timestamps_token_id] * (not timed)]

    def encode(self, text: str) -> list[int]:
        """Whisper learnt its text with a space in front, but for scripts that have none."""
        text = text if not text or scoring.is_unspaced(text[0]) else f" {text}"
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_cues(self, cues: Sequence[Cue], last_frame: int) -> list[int]:
        """A cue with no text gets only its start. So does a window with no cue, since runtimes insist on one."""
        tokens, frame = [], 0
        for start, end, text in cues or [(0.0, 0.0, "")]:
            frame = min(max(round(start / self.frame_seconds), frame), last_frame)
            tokens.append(self.first_time + frame)
            if text:
                frame = min(max(round(end / self.frame_seconds), frame + 1), last_frame)
                tokens += [*self.encode(text), self.first_time + frame]
        return tokens

    def example(self, code: str, tokens: list[int], timed: bool, heard: int) -> tuple[list[int], list[int]]:
        """The decoder's inputs and targets. The task and the lack of timestamps are the user's choice, not learnt.

        `heard` is the first target: the language, or that there is no speech.
        """
        prompt = self.prompt(code, timed)
        targets = [heard, *[UNSCORED] * len(prompt)][: len(prompt) - 1]
        return [*prompt, *tokens], [*targets, *tokens, self.end]

    def decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join(text.split())

"""The `seq2seq` family: fine-tuning an encoder-decoder model whose prompt names the languages and the task.

`PromptedFamily` has the data, the loss and the decoding. This file chooses each utterance's prompt.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance
from accel_asr.models.builtin import LateSuggestions
from accel_asr.models.family import Family
from accel_asr.models.prompted.family import Prompt, PromptedFamily
from accel_asr.models.seq2seq.architectures import ARCHITECTURES, Architecture, Task
from accel_asr.models.seq2seq.network import Network
from accel_asr.models.seq2seq.options import Seq2SeqOptions
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_fine_tuning, suggest_max_seconds
from accel_asr.utils.terminal import show_warning

_DEFAULT_MODEL = "nvidia/canary-1b-v2"
_ASSUMED_LANGUAGE = "en"
_ASSUMPTION = "The speech is taken for English, since no language is given and this model does not detect one."
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2})\|>")
# The fields in which NeMo's manifests name a row's languages.
_SOURCE_FIELDS = ("source_lang", "lang")
_TARGET_FIELD = "target_lang"
_MARKS_INSIDE_WORDS = "'\u2019-"  # apostrophes and hyphens, which text without punctuation has too


class Seq2SeqFamily(PromptedFamily):
    """Fine-tunes Canary to transcribe or to translate."""

    Options = Seq2SeqOptions
    model_types = ARCHITECTURES.keys()
    adaptable_parts = ("encoder", "decoder")
    full_lr = 1e-5
    lora_lr = 3e-4
    decoding_options = ("language", "target_language", "punctuation")
    options: Seq2SeqOptions

    # ---- The job's keys

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        keys = suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)
        if _names_no_language(context):
            keys["model.language"] = (_ASSUMED_LANGUAGE, "assumed, so change it if the speech is not English")
        return keys

    @classmethod
    def suggest_after_checks(cls, context: InitContext, fitted_family: Family | None, seed: int) -> LateSuggestions:
        return LateSuggestions({}, [f"{_ASSUMPTION} Check model.language."] if _names_no_language(context) else [])

    # ---- The model

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.description.config.model_type]

    @property
    def parts(self) -> Mapping[str, str]:
        return self.architecture.parts

    def wrap(self, hf_model: Any) -> Network:
        return Network(hf_model, self.parts, self.description.extractor, self.augment)

    def choose_text_settings(self, utterances: Sequence[Utterance]) -> dict[str, Any]:
        has_punctuation = not utterances or any(_has_punctuation(utterance.target) for utterance in utterances)
        settings = {**super().choose_text_settings(utterances), "punctuation": has_punctuation}
        # A run whose rows are all translated into one language goes on translating when it is given bare audio.
        targets = {self._row_target(utterance) for utterance in utterances}
        if len(targets) == 1 and not targets.issuperset(settings["languages"] or [_ASSUMED_LANGUAGE]):
            (settings["target_language"],) = targets
        return settings

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        self.most_seconds = self.architecture.most_seconds
        self._target_language = self.language_code(self.prompt_setting("target_language"), "model.target_language")
        self._prompts: dict[Task, Prompt] = {}  # filling in a chat template is too slow to do for every row
        self._shown_warnings: set[str] = set()

    # ---- Prompts

    def find_language_codes(self) -> list[str]:
        return [match[1] for match in map(_LANGUAGE_TOKEN.fullmatch, self.tokenizer.get_added_vocab()) if match]

    def named_language(self, utterance: Utterance) -> str | None:
        return _named_language(utterance)

    def _row_target(self, utterance: Utterance) -> str | None:
        return self.language_code(_read_field(utterance, _TARGET_FIELD), utterance.place)

    def _task(self, utterance: Utterance | None) -> Task:
        source = self.spoken_language(utterance) or _ASSUMED_LANGUAGE
        target = (self._row_target(utterance) if utterance else None) or self._target_language or source
        return Task(source, target, self.prompt_setting("punctuation"))

    def write_prompt(self, utterance: Utterance | None) -> Prompt:
        task = self._task(utterance)
        if task not in self._prompts:
            self._prompts[task] = Prompt(self.architecture.write_prompt(self.tokenizer, task))
        return self._prompts[task]

    def check(self, corpus: Corpus) -> None:
        """Raises `UserError` for the first row in a language that has no token. It warns of doubtful languages."""
        known = {*self.architecture.languages, *self.languages}
        for utterance in corpus.sample():
            task = self._task(utterance)
            if self.spoken_language(utterance) is None:
                self._warn_once(f"{_ASSUMPTION} It would translate any other language. Add --set model.language=CODE.")
            for code in sorted({task.source_language, task.target_language} - known):
                self._warn_once(f'The published model does not know the language "{code}", unless it was tuned on it.')

    def _warn_once(self, text: str) -> None:
        if text not in self._shown_warnings:
            self._shown_warnings.add(text)
            show_warning(text)

    def notes(self) -> list[str]:
        style = "with" if self.prompt_setting("punctuation") else "without"
        task = f"translation into {self._target_language}" if self._target_language else "text"
        return [*super().notes(), f"the prompt asks for {task} {style} punctuation; model.punctuation sets that"]


def _read_field(utterance: Utterance, name: str) -> str | None:
    value = utterance.extra.get(name)
    return str(value) if value else None


def _named_language(utterance: Utterance) -> str | None:
    languages = [utterance.language, *(_read_field(utterance, name) for name in _SOURCE_FIELDS)]
    return next(filter(None, languages), None)


def _names_no_language(context: InitContext) -> bool:
    return "model.language" not in context.settings and not any(map(_named_language, context.sample))


def _has_punctuation(text: str) -> bool:
    return any(unicodedata.category(character).startswith("P") for character in set(text) - set(_MARKS_INSIDE_WORDS))

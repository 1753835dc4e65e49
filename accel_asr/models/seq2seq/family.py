"""The `seq2seq` family: fine-tuning an encoder-decoder model whose prompt names the languages and the task.

`PromptedFamily` has the data, the loss and the decoding. This file chooses each utterance's prompt.
"""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.utterance import Utterance
from accel_asr.models.builtin import LateSuggestions
from accel_asr.models.family import Family
from accel_asr.models.pretrained import language_votes
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.prompted.family import Prompt, PromptedFamily
from accel_asr.models.seq2seq.architectures import ARCHITECTURES, Architecture, Task
from accel_asr.models.seq2seq.language_detection import LanguageDetector
from accel_asr.models.seq2seq.network import Network
from accel_asr.models.seq2seq.options import Seq2SeqOptions
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_fine_tuning, suggest_max_seconds
from accel_asr.utils.terminal import show_warning

_DEFAULT_MODEL = "nvidia/canary-1b-v2"
_USUAL_LANGUAGE = "en"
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
        return suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)

    @classmethod
    def placeholder_keys(cls, context: InitContext) -> CommentedKeys:
        """Names some language, so that the checks do not download the weights to detect the real one."""
        return {"model.language": (_USUAL_LANGUAGE, "")} if _names_no_language(context) else {}

    @classmethod
    def suggest_after_checks(cls, context: InitContext, fitted_family: Family | None, seed: int) -> LateSuggestions:
        """Detects the language if neither the rows nor the user name one."""
        if not _names_no_language(context):
            return LateSuggestions({}, [])
        if not isinstance(fitted_family, cls):  # it is None if the pretrained model is unavailable
            return language_votes.suggest_language(None, "the model")
        vote = functools.partial(fitted_family.vote_on_language, context.sample, seed)
        return language_votes.suggest_language(vote, fitted_family.architecture.name)

    # ---- The model

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.description.config.model_type]

    @property
    def parts(self) -> Mapping[str, str]:
        return self.architecture.parts

    def wrap(self, hf_model: Any) -> Network:
        return Network(hf_model, self.parts, self.description.extractor, self.augment)

    def choose_text_settings(self, utterances: Sequence[Utterance], seed: int) -> dict[str, Any]:
        has_punctuation = not utterances or any(_has_punctuation(utterance.target) for utterance in utterances)
        settings = {**super().choose_text_settings(utterances, seed), "punctuation": has_punctuation}
        if utterances and settings["language"] is None and not settings["languages"]:
            votes = self.vote_on_language(utterances, seed)
            language = language_votes.find_majority(votes, self.architecture.name)
            settings |= {"language": language, "languages": [language], "votes": votes}
        # A run whose rows are all translated into one language goes on translating when it is given bare audio.
        targets = {self._row_target(utterance) for utterance in utterances}
        if len(targets) == 1 and not targets.issuperset(settings["languages"]):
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

    def _written_language(self, utterance: Utterance | None) -> str | None:
        """Returns the code of the language to write in, if the row or the job names one."""
        return (self._row_target(utterance) if utterance else None) or self._target_language

    def _task(self, utterance: Utterance | None) -> Task:
        source = self.spoken_language(utterance) or _find_fallback(self._detectable_languages)  # decoding replaces it
        return Task(source, self._written_language(utterance) or source, self.prompt_setting("punctuation"))

    def write_prompt(self, utterance: Utterance | None) -> Prompt:
        return self._write_task(self._task(utterance))

    def _write_task(self, task: Task) -> Prompt:
        if task not in self._prompts:
            self._prompts[task] = Prompt(self.architecture.write_prompt(self.tokenizer, task))
        return self._prompts[task]

    def check(self, corpus: Corpus) -> None:
        """Raises `UserError` for the first row in a language that has no token. It warns of doubtful languages."""
        known = {*self.architecture.languages, *self.languages}
        for utterance in corpus.sample():
            task = self._task(utterance)
            for code in sorted({task.source_language, task.target_language} - known):
                self._warn_once(f'The published model does not know the language "{code}", unless it was tuned on it.')

    def _warn_once(self, text: str) -> None:
        if text not in self._shown_warnings:
            self._shown_warnings.add(text)
            show_warning(text)

    def notes(self) -> list[str]:
        style = "with" if self.prompt_setting("punctuation") else "without"
        task = f"translation into {self._target_language}" if self._target_language else "text"
        notes = super().notes()
        if not self.options.language and (votes := self.text_settings.get("votes")):
            name = self.architecture.name
            notes.append(f"{language_votes.format_votes(votes, name)}; model.language sets the language")
            notes += language_votes.warn_of_minority(votes, name)
        return [*notes, f"the prompt asks for {task} {style} punctuation; model.punctuation sets that"]

    # ---- Detecting the language

    @property
    def _published_languages(self) -> list[str]:
        return [code for code in self.architecture.languages if code in self._language_codes]

    @property
    def _detectable_languages(self) -> list[str]:
        """A tuned model chooses among the languages that it was tuned on."""
        return self.languages or self._published_languages

    def _create_detector(self, codes: Sequence[str]) -> LanguageDetector:
        tokens = {code: self.tokenizer.convert_tokens_to_ids(f"<|{code}|>") for code in codes}
        fallback = _find_fallback(codes)
        text = self.architecture.write_prompt(self.tokenizer, Task(fallback, fallback, punctuation=True))
        prompt = self.encode_prompt(text, samples=0)
        return LanguageDetector(prompt[: prompt.index(tokens[fallback])], tokens, fallback)

    def vote_on_language(self, utterances: Sequence[Utterance], seed: int) -> dict[str, int]:
        """Loads the pretrained weights, and returns how many clips of a sample are detected to be in each language."""
        hf_model = StoredModel.open(self.source("pretrained"), self.auto_class, self.options.allow_pickle).load()
        max_samples = round(self.architecture.most_seconds * self.sample_rate)
        waves = language_votes.choose_clips(utterances, self.sample_rate, seed)
        clips = (self.collate_features([wave[:max_samples]]) for wave in waves)
        return self._create_detector(self._published_languages).vote(self.wrap(hf_model).eval(), clips)

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        return super().collate(utterances, waves) | {
            "spoken_languages": [self.spoken_language(utterance) for utterance in utterances],
            "written_languages": [self._written_language(utterance) for utterance in utterances],
        }

    def complete_prompts(self, model: Network, inputs: Inputs) -> None:
        """Prompts each row of unknown language with the detected one. With another, the model would translate it."""
        if None not in inputs["spoken_languages"]:
            return
        detected = self._create_detector(self._detectable_languages).detect(model, inputs["encoded"])
        for row, spoken in enumerate(inputs["spoken_languages"]):
            if spoken is None:
                target = inputs["written_languages"][row] or detected[row]
                prompt = self._write_task(Task(detected[row], target, self.prompt_setting("punctuation")))
                tokens = self.encode_prompt(prompt.text, samples=0)
                inputs["tokens"][row, : len(tokens)] = torch.tensor(tokens, device=inputs["tokens"].device)


def _find_fallback(codes: Sequence[str]) -> str:
    return _USUAL_LANGUAGE if _USUAL_LANGUAGE in codes else codes[0]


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

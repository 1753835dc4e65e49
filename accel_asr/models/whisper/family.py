"""The `whisper` family, which fine-tunes Whisper.

A family is the code for one kind of model, and `Family` in `models/family.py` documents its methods. A job is the TOML
file that configures a run.

Each checkpoint stores two assets, which are files that `fit` makes when the run begins. One is the description of the
pretrained model (all but its weights). The other is `text.json`, with the run's letter case, languages and suppressed
tokens.

The encoder window is the length that audio is padded to: either the full 30 s, or trimmed to fit the micro-batch.
A cue is a timed line of a transcript, such as a subtitle.
"""

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.cues import CUES
from accel_asr.data.sampling.batches import Inputs, PaddedWaves
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.builtin import LateSuggestions, RowCheck
from accel_asr.models.deployment.exporter import RuntimeExporter
from accel_asr.models.family import Family, StreamingExporter
from accel_asr.models.key_rules import Rule, RunFacts
from accel_asr.models.pretrained.building import build_for_training
from accel_asr.models.pretrained.description import Description, description_file
from accel_asr.models.pretrained.family import AutoregressiveFamily
from accel_asr.models.pretrained.language_votes import suggest_language, warn_of_minority
from accel_asr.models.pretrained.options import find_covered_parts, parse_names, uses_lora
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.pretrained.text_case import choose_subword_case, convert_case, describe_case
from accel_asr.models.pretrained.tokens import pad_rows, select_targets
from accel_asr.models.suggestions import CommentedKeys, InitContext
from accel_asr.models.transcript import Transcript
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.models.whisper import export, loading, no_speech_examples, suggestions
from accel_asr.models.whisper.decoding import Transcriber
from accel_asr.models.whisper.encoder import LENGTH_TOLERANCE_SECONDS, EncoderWindow, LogMel, check_published_window
from accel_asr.models.whisper.examples import ExampleBuilder
from accel_asr.models.whisper.language_detection import MODEL_NAME, vote_on_language
from accel_asr.models.whisper.network import AUTO_CLASS, Network, find_parts
from accel_asr.models.whisper.options import WhisperAugment, WhisperDecoding, WhisperOptions
from accel_asr.models.whisper.sherpa_export import SHERPA_EXPORTER
from accel_asr.models.whisper.text_settings import (
    TEXT_FILE,
    Languages,
    TextSettings,
    choose_languages,
    choose_suppressed_tokens,
)
from accel_asr.models.whisper.timestamps import CueSampler
from accel_asr.models.whisper.vocabulary import Vocabulary
from accel_asr.models.whisper.word_times import WordAligner
from accel_asr.utils.text import format_list

_DECODING_MEMORY_SHARE = 1 / 4  # decoding a full window takes about this share of the memory that training on it does
_PADDING_BY_WINDOW = {"trimmed": "audio is padded only a little, and not to 30 s", "full": "audio is padded to 30 s"}
_MAX_LISTED_LANGUAGES = 12


class WhisperFamily(AutoregressiveFamily):
    """Fine-tunes Whisper, wholly or with LoRA, on one or several languages, with or without timestamps."""

    Options = WhisperOptions
    Augment = WhisperAugment
    Decode = WhisperDecoding
    adaptable_parts = ("encoder", "decoder")
    decoding_options = ("language",)
    # No tensor depends on this asset, so a run with `model.init_from` makes it anew from its own data.
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {TEXT_FILE: ()}
    exporters: ClassVar[Mapping[str, StreamingExporter | RuntimeExporter]] = {
        "hf": StreamingExporter(export.write_hf),
        "peft": StreamingExporter(export.write_peft),
        "ctranslate2": export.CTRANSLATE2_EXPORTER,
        "sherpa-onnx": SHERPA_EXPORTER,
    }
    options: WhisperOptions
    augment: WhisperAugment

    # These are set by `restore`.
    window: EncoderWindow
    vocabulary: Vocabulary
    text_settings: TextSettings
    language: str | None  # Whisper's code for the rows that name no language. None lets the model detect it.

    # ---- The job's keys

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults(model)
        freeze_patterns = parse_names(model.get("freeze"))
        frozen_parts = find_covered_parts(freeze_patterns, cls.adaptable_parts)
        # By default, LoRA leaves out a part (the encoder or the decoder) that `model.freeze` covers.
        # `default_lora_parts` recognises only an exact name, such as "encoder". So for a pattern such as "encoder.*",
        # the remaining parts are written into `model.lora.parts` here.
        is_frozen_by_pattern = any(part not in freeze_patterns for part in frozen_parts)
        if uses_lora(model) and is_frozen_by_pattern:
            defaults["model.lora.parts"] = [part for part in cls.adaptable_parts if part not in frozen_parts]
        # The numbers are rules of thumb. LoRA trains only small adapters, which usually take a higher learning rate.
        return defaults | {
            # On the full window every utterance counts as 30 s, so 240 s are eight utterances.
            "data.batch_seconds": 240.0 if str(model.get("window")).lower() == "full" else 60.0,
            "optim.lr": 5e-4 if uses_lora(model) else 3e-5,
            # Frozen tensors never change, so checkpoints leave them out. LoRA freezes the whole pretrained model.
            "checkpoint.exclude": list(cls.adaptable_parts) if uses_lora(model) else freeze_patterns,
        }

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        yield from super().training_key_rules(job, facts)
        options = self.options
        yield Rule("model.margin_seconds", options.full_share == 1, "with model.full_share = 1")
        yield Rule("model.cut_share", options.timestamp_share == 0, "with model.timestamp_share = 0")
        if facts is None:
            return
        yield Rule("model.timestamp_share model.prompt_share model.cut_share", not facts.has_cues, "without cues")
        lacks_timestamps = options.timestamp_share > 0 and not self.text_settings.trains_timestamps
        yield Rule("model.timestamp_share model.cut_share", lacks_timestamps, "since no timestamps are trained")
        # A language that Whisper lacks borrows the token of another, the lender. `self.languages` has lenders' codes.
        borrowed = {self.vocabulary.language_code(name, "model.borrow_language") for name in options.borrow_language}
        yield Rule("model.borrow_language", borrowed.isdisjoint(self.languages), "since no row is in such a language")

    # ---- `init`

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return suggestions.suggest_keys(context)

    @classmethod
    def placeholder_keys(cls, context: InitContext) -> CommentedKeys:
        """Names some language, so that the checks do not download the weights to detect the real one."""
        return {"model.language": ("en", "")} if suggestions.utterances_to_detect(context) else {}

    @classmethod
    def suggest_after_checks(cls, context: InitContext, fitted_family: Family | None, seed: int) -> LateSuggestions:
        """Detects the language if neither the rows nor the user name one."""
        utterances = suggestions.utterances_to_detect(context)
        if not utterances:
            return LateSuggestions({}, [])
        if not isinstance(fitted_family, cls):  # it is None if the pretrained model is unavailable
            return suggest_language(None, MODEL_NAME)
        if not fitted_family.vocabulary.is_multilingual:
            return LateSuggestions({}, [])
        return suggest_language(functools.partial(fitted_family.vote_on_language, utterances, seed), MODEL_NAME)

    def row_check_without_model(self) -> RowCheck:
        return check_published_window

    # ---- Assets

    @property
    def description(self) -> Description:
        """The pretrained model's config, feature extractor, tokenizer and generation settings."""
        return self.descriptions["pretrained"]

    def read_description(self, key: str) -> Description:
        return loading.read_description(self.source(key))

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        self.descriptions["pretrained"] = self.find_description("pretrained", kept)
        self._apply_description()
        utterances = corpus.sample()
        case = choose_subword_case(self.options.text_case, (utterance.target for utterance in utterances))
        has_cues = any(CUES in utterance.extra for utterance in utterances)
        text_settings = TextSettings(
            case=case,
            languages=self._choose_languages(utterances, seed),
            trains_timestamps=has_cues and self.vocabulary.has_timestamps and self.options.timestamp_share > 0,
            suppressed=choose_suppressed_tokens(self.description.generation, self._training_labels(utterances, case)),
        )
        return {description_file("pretrained"): self.description.to_bytes(), TEXT_FILE: text_settings.to_bytes()}

    def _choose_languages(self, utterances: Sequence[Utterance], seed: int) -> Languages:
        """Returns the run's languages. A command that only decodes a pretrained model has no utterances."""
        if utterances:
            vote = functools.partial(self.vote_on_language, seed=seed)
            return choose_languages(utterances, self.options.language, self.vocabulary, vote)
        language = self.options.language or getattr(self.description.generation, "language", None)
        default = self.vocabulary.language_code(language, "model.language") if language else None
        return Languages(default, trained=[])

    def vote_on_language(self, utterances: Sequence[Utterance], seed: int) -> dict[str, int]:
        """Loads the pretrained weights, and returns how many clips of a sample are detected to be in each language."""
        hf_model = StoredModel.open(self.source("pretrained"), AUTO_CLASS, self.options.allow_pickle).load()
        network = Network(hf_model.eval(), LogMel(self.description.extractor, self.augment)).eval()
        return vote_on_language(network, self.vocabulary, self.window, utterances, seed)

    def _training_labels(self, utterances: Sequence[Utterance], case: str) -> Iterator[list[int]]:
        """Yields the tokens of each transcript that training teaches. For an empty one, that is the end token."""
        empty_label = [self.vocabulary.end]
        for utterance in utterances:
            yield self.vocabulary.encode(convert_case(utterance.target, case)) or empty_label
        if utterances and self.augment.active_no_speech_share:  # `collate` will add examples with empty transcripts
            yield empty_label

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        self._apply_description()
        settings = TextSettings.from_bytes(assets[TEXT_FILE])
        self.text_settings = settings
        self.language = settings.languages.default
        # `model.language` overrules the stored default, since `evaluate` and `transcribe` may set it. An English-only
        # model cannot detect a language, so it always gets one.
        if self.options.language or not self.vocabulary.is_multilingual:
            self.language = self.vocabulary.language_code(self.options.language or "en", "model.language")
        max_length = self.description.config.max_target_positions
        self._cue_sampler = CueSampler(self.options, self.window, settings.trains_timestamps)
        self._examples = ExampleBuilder(self.vocabulary, settings.case, max_length, settings.trains_timestamps)
        aligner = WordAligner(self.description, self.vocabulary, self.window)
        self._transcriber = Transcriber(self.vocabulary, self.window, settings, max_length, aligner)

    def _apply_description(self) -> None:
        """Sets the attributes that follow from the pretrained model alone."""
        self.window = EncoderWindow(self.description.config, self.description.extractor, self.options.margin_seconds)
        self.vocabulary = Vocabulary(self.description, self.window, self.options.borrow_language)
        self.sample_rate = self.window.sample_rate
        self.most_seconds = self.window.full_seconds
        self.least_seconds = self.window.full_seconds if self.options.window == "full" else 0.0

    # ---- What the run's summary and the model card say

    @property
    def languages(self) -> list[str]:
        return self.text_settings.languages.trained

    def notes(self) -> list[str]:
        languages = self.text_settings.languages
        language_note = f"language: {format_list(languages.trained, _MAX_LISTED_LANGUAGES)}"
        if languages.detected_in:
            language_note += f", as Whisper heard in {languages.detected_in}; model.language sets it"
        notes = [language_note]
        if not self.options.language:
            notes += warn_of_minority(languages.votes, MODEL_NAME)
        notes.append(f"window: {self.options.window}, so {_PADDING_BY_WINDOW[self.options.window]}")
        notes += describe_case(self.text_settings.case)
        if share := self.augment.active_no_speech_share:
            notes.append(f"{share:.0%} more examples without speech teach it to write nothing for silence and noise")
        if self.text_settings.trains_timestamps:
            notes.append(
                f"of the windows with cues, {self.options.timestamp_share:.0%} have timestamps "
                f"and {self.options.prompt_share:.0%} a prompt"
            )
        else:
            notes.append("timestamps are not trained, since that needs subtitles or rows with times")
        return notes

    def card_remarks(self) -> list[str]:
        borrowed = self.options.borrow_language
        return [
            *super().card_remarks(),
            f"In training, {_PADDING_BY_WINDOW[self.options.window]}. For the scores, it is padded to 30 s.",
            "Trained with timestamps." if self.text_settings.trains_timestamps else "Trained without timestamps.",
            *(f"For {language}, ask for the language {lender}." for language, lender in borrowed.items()),
        ]

    # ---- The data that the model takes

    def check(self, corpus: Corpus) -> None:
        """Raises `UserError` if a row is in a language that this Whisper lacks. The error names the first such row."""
        # In reversed order, each language's first row is the last to be written into the dict.
        first_rows = {utterance.language: utterance for utterance in reversed(corpus.sample())}
        for utterance in first_rows.values():
            self._language_code(utterance)  # raises for an unknown language

    def _language_code(self, utterance: Utterance) -> str | None:
        """Returns Whisper's code for the utterance's language, or None if the model must detect it."""
        if utterance.language:
            return self.vocabulary.language_code(utterance.language, utterance.place)
        return self.language

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        if seconds > self.most_seconds + LENGTH_TOLERANCE_SECONDS:
            reason = f'longer than the {self.most_seconds:g} s that Whisper takes ("offset" and "duration" split it)'
            return Problem(reason, f"{seconds:.2f} s")
        return self._examples.problem(utterance, self._language_code(utterance))

    # ---- The network

    @property
    def default_lora_parts(self) -> list[str]:
        return [part for part in self.adaptable_parts if part not in self.options.freeze]

    def build(self) -> Network:
        hf_model = build_for_training(AUTO_CLASS, self.description.config, self.options)
        network = Network(hf_model, LogMel(self.description.extractor, self.augment))
        return self.apply_lora(network, frozen_parts=find_parts(hf_model))

    def read_weights(self, key: str) -> Iterator[tuple[str, LazyTensor]]:
        stored = StoredModel.open(self.source(key), AUTO_CLASS, self.options.allow_pickle)
        return stored.pretrained_tensors(find_parts(stored.model))

    # ---- Micro-batches

    def draw(self, utterance: Utterance, wave: Wave, stretch: float) -> tuple[Utterance, Wave]:
        # Only training calls `draw`. The mark tells `collate` that it may add examples without speech.
        if self.augment.active_no_speech_share:
            utterance = no_speech_examples.mark_as_training(utterance)
        return self._cue_sampler.draw(utterance, wave, stretch)

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        needs_full_window = random.random() < self.options.full_share
        share = self.augment.active_no_speech_share
        utterances, waves = no_speech_examples.add_examples(utterances, waves, share, self.sample_rate)
        return self._collate(utterances, waves, needs_full_window)

    @property
    def padded_waves(self) -> PaddedWaves:
        return PaddedWaves("waves")

    def collate_largest(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        needs_full_window = self.options.full_share > 0 or self._cue_sampler.may_fill_window(len(waves[0]))
        utterances = [self._cue_sampler.with_most_tokens(utterance) for utterance in utterances]
        utterances, waves = no_speech_examples.add_most_examples(utterances, waves, self.augment.active_no_speech_share)
        return self._collate(utterances, waves, needs_full_window)

    def _collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave], needs_full_window: bool) -> Inputs:
        if needs_full_window or self.options.window == "full":
            frames = self.window.full_frames
        else:
            frames = self.window.trimmed_frames(max(map(len, waves)))
        codes = [self._language_code(utterance) for utterance in utterances]
        examples = [self._examples.build(utterance, code) for utterance, code in zip(utterances, codes, strict=True)]
        return {
            **self.window.pad(waves, frames),
            "tokens": pad_rows([example.inputs for example in examples], self.vocabulary.end),
            **select_targets([example.targets for example in examples]),
            "languages": codes,
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    # ---- Decoding

    def check_decoding(self, settings: WhisperDecoding) -> None:
        if settings.timestamps is True and not self.vocabulary.has_timestamps:
            raise UserError("decode.timestamps is true, but this Whisper has no timestamp tokens.")

    @property
    def biased_methods(self) -> tuple[str, ...]:
        return self.methods

    def check_biasing(self, settings: WhisperDecoding) -> None:
        self._transcriber.prompt(settings)

    def with_timestamps(self, settings: WhisperDecoding) -> WhisperDecoding:
        """Turns timestamps on unless the user has set `decode.timestamps`.

        This is called only for a Whisper that has not been fine-tuned here, and so has not unlearnt its timestamps.
        """
        if settings.timestamps == "auto":
            settings = settings.model_copy(update={"timestamps": True})
            self.check_decoding(settings)
        return settings

    def least_decoded_seconds(self, settings: WhisperDecoding) -> float:
        # Decoding pads every utterance to the full window, so a short one needs as much memory as a long one.
        return self.most_seconds * _DECODING_MEMORY_SHARE

    def decode(self, model: Network, inputs: Inputs, settings: WhisperDecoding) -> list[Transcript]:
        return self._transcriber.transcribe(model, inputs, settings, with_words=False)

    @property
    def has_word_times(self) -> bool:
        return True

    def decode_with_words(self, model: Network, inputs: Inputs, settings: WhisperDecoding) -> list[Transcript]:
        return self._transcriber.transcribe(model, inputs, settings, with_words=True)

    def align(self, model: Network, inputs: Inputs) -> list[Transcript]:
        # The special tokens start at the end token, which also pads the rows.
        text_rows = [[token for token in row if token < self.vocabulary.end] for row in inputs["tokens"].tolist()]
        return self._transcriber.align(model, inputs, text_rows)

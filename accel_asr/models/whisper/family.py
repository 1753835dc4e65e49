"""Whisper as a family."""

import copy
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from accel_asr import scoring
from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.cues import CUES, PREVIOUS, cues_of
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import RunError, UserError
from accel_asr.job import Job
from accel_asr.models.builtin import LateSuggestions, RowCheck
from accel_asr.models.family import Exporter, Family
from accel_asr.models.key_rules import Rule, RunFacts
from accel_asr.models.pretrained import tokens
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.family import (
    CASES,
    PretrainedFamily,
    choose_case,
    names_in,
    parts_in,
    tensors_of,
    uses_lora,
)
from accel_asr.models.suggestions import (
    CommentedKeys,
    InitContext,
)
from accel_asr.models.transcript import Transcript
from accel_asr.models.whisper import export, quiet, suggestions, timing
from accel_asr.models.whisper.encoding import LogMel, Windows, check_published_window
from accel_asr.models.whisper.examples import Examples
from accel_asr.models.whisper.labels import SPECIAL_TOKEN, Labels, complete_generation
from accel_asr.models.whisper.language_detection import describe_disagreement, language_votes
from accel_asr.models.whisper.network import Network, parts_of
from accel_asr.models.whisper.options import WhisperAugment, WhisperDecoding, WhisperOptions
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_list

TEXT_FILE = "text.json"

_KIND = transformers.AutoModelForSpeechSeq2Seq
_DECODING_SHARE = 1 / 4  # of the memory that a window takes in training


class WhisperFamily(PretrainedFamily):
    Options, Augment, Decode = WhisperOptions, WhisperAugment, WhisperDecoding
    adaptable = ("encoder", "decoder")
    decoding_options = ("language",)
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {TEXT_FILE: ()}  # it follows the data, not the weights
    exporters: ClassVar[Mapping[str, Exporter]] = {"hf": export.write_hf, "ctranslate2": export.write_ctranslate2}
    options: WhisperOptions
    augment: WhisperAugment

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        frozen = list(cls.adaptable) if uses_lora(model) else names_in(model.get("freeze"))
        defaults, fixed = super().defaults(model), parts_in(model.get("freeze"), cls.adaptable)
        if uses_lora(model) and not set(fixed) <= set(names_in(model.get("freeze"))):  # `lora_parts` goes by names
            defaults["model.lora.parts"] = [part for part in cls.adaptable if part not in fixed]
        return defaults | {
            "data.batch_seconds": 240.0 if str(model.get("window")).lower() == "full" else 60.0,
            "optim.lr": 5e-4 if uses_lora(model) else 3e-5,
            "checkpoint.exclude": frozen,
        }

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
        if not isinstance(fitted_family, cls):
            return LateSuggestions({}, [suggestions.NOT_DETECTED_NOTE])
        if not fitted_family.labels.multilingual:
            return LateSuggestions({}, [])
        show_progress("Whisper listens to some clips for their language. --set model.language=CODE skips this.")
        try:
            votes = fitted_family.language_votes(utterances, seed)
        except RunError as error:
            return LateSuggestions({}, [suggestions.NOT_DETECTED_NOTE, str(error)])
        return LateSuggestions(suggestions.suggest_detected_language(votes), [])

    def row_check_without_model(self) -> RowCheck:
        return check_published_window

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        yield from super().training_key_rules(job, facts)
        options = self.options
        yield Rule("model.margin_seconds", options.full_share == 1, "with model.full_share = 1")
        yield Rule("model.cut_share", options.timestamp_share == 0, "with model.timestamp_share = 0")
        if facts is None:
            return
        yield Rule("model.timestamp_share model.prompt_share model.cut_share", not facts.has_cues, "without cues")
        lacks_timestamps = options.timestamp_share > 0 and not self.is_timed
        yield Rule("model.timestamp_share model.cut_share", lacks_timestamps, "since no timestamps are trained")
        borrowed_codes = {self.labels.code(language, "model.borrow_language") for language in options.borrow_language}
        is_unused = borrowed_codes.isdisjoint(self.languages)
        yield Rule("model.borrow_language", is_unused, "since no row is in such a language")

    @property
    def decodes_token_by_token(self) -> bool:
        return True

    def with_timestamps(self, settings: WhisperDecoding) -> WhisperDecoding:
        """Turns timestamps on unless the user has chosen. Only fine-tuning without them makes Whisper forget them."""
        if settings.timestamps == "auto":
            settings = settings.model_copy(update={"timestamps": True})
            self.check_decoding(settings)
        return settings

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc",)

    @property
    def methods(self) -> tuple[str, ...]:
        return ("greedy", "beam")

    @property
    def lora_parts(self) -> list[str]:
        if self.options.lora and not self.options.lora.parts:
            return [part for part in self.adaptable if part not in self.options.freeze]
        return super().lora_parts

    def fetch(self, key: str) -> Description:
        source = self.source(key)
        found, folder = Description.fetch(source)
        if found.config.model_type != "whisper":
            raise UserError(f'{source} is a {found.config.model_type} model, not a Whisper. Try model.family = "ctc".')
        found.extractor = source.read(folder, transformers.AutoFeatureExtractor, "preprocessor_config.json")
        found.tokenizer = source.read(folder, transformers.AutoTokenizer, "tokenizer")
        if found.extractor.feature_size != found.config.num_mel_bins:
            raise UserError(
                f"{source} takes {found.config.num_mel_bins} mel bins, "
                f"but its preprocessor_config.json makes {found.extractor.feature_size}."
            )
        with source.reading("generation settings and special tokens"):
            found.generation = transformers.GenerationConfig.from_model_config(found.config)
            if (folder / "generation_config.json").exists():
                found.generation = transformers.GenerationConfig.from_pretrained(folder)
            complete_generation(found.generation, found.config, found.tokenizer)
        return found

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        description = self.describe("pretrained", kept)
        self._adopt(description)
        utterances = corpus.sample()
        case = choose_case(self.options.text_case, (one.target for one in utterances))
        codes = {self.labels.code(one.language, one.place) for one in utterances if one.language}
        unmarked = [one for one in utterances if not one.language]
        default, votes = self.options.language, dict[str, int]()
        if not len(corpus):
            default = default or getattr(description.generation, "language", None)
        elif not default and len(codes) == 1 and 2 * len(unmarked) <= len(utterances):
            default = min(codes)
        elif not default and unmarked:
            if len(codes) > 1:
                raise UserError(
                    f'{unmarked[0].place} has no "language", while others have. Give it, or model.language.'
                )
            votes = self.language_votes(unmarked, seed) if self.labels.multilingual else {}
            default = next(iter(votes), "en")
            if votes and 2 * votes[default] <= sum(votes.values()):
                raise UserError(describe_disagreement(votes))
        default = default and self.labels.code(default, "model.language")
        labels = (self.labels.encode(CASES[case](one.target)) or [self.labels.end] for one in utterances)
        suppressed, used = description.generation, dict[str, set[int]](first=set(), any=set())
        for label in labels:
            used["first"].add(label[0])
            used["any"].update(label)
        if len(corpus) and self.augment.active_no_speech_share:
            used["first"].add(self.labels.end)  # an example without speech ends at once
        has_cues = any(CUES in one.extra for one in utterances)
        text = {
            "case": case,
            "language": default,
            "languages": sorted(codes | {default} if default and len(corpus) else codes),
            "heard": f"{votes[default]} of {sum(votes.values())} clips" if default in votes else "",
            "votes": votes,
            "timed": has_cues and self._can_time and self.options.timestamp_share > 0,
            "no_speech": True,
            # Whisper is kept from writing brackets, quotes and the like. What it is trained to write is let through.
            "suppress_tokens": sorted(set(suppressed.suppress_tokens or ()) - used["any"]),
            "begin_suppress_tokens": sorted(set(suppressed.begin_suppress_tokens or ()) - used["first"]),
        }
        return {"pretrained.zip": description.to_bytes(), TEXT_FILE: json.dumps(text).encode()}

    def language_votes(self, utterances: Sequence[Utterance], seed: int) -> dict[str, int]:
        """It loads the weights of the base model, which must be multilingual."""
        whisper, _ = self.source("pretrained").model(_KIND, self.options.allow_pickle)
        network = Network(whisper, LogMel(self.extractor, self.augment)).eval()
        spoken = [utterance for utterance in utterances if utterance.target] or utterances
        return language_votes(network, self.labels, self.windows, self.sample_rate, spoken, seed)

    def _adopt(self, description: Description) -> None:
        self.described["pretrained"], self.extractor = description, description.extractor
        self.windows = Windows(description.config, self.extractor, self.options.margin_seconds)
        frame_seconds = self.windows.full_seconds / self.windows.full
        self.labels = Labels(description.tokenizer, description.generation, self.options.borrow_language, frame_seconds)
        self._can_time = description.config.vocab_size > self.labels.first_time + self.windows.full
        self.sample_rate, self.most_seconds = self.extractor.sampling_rate, self.windows.full_seconds
        self.least_seconds = self.most_seconds if self.options.window == "full" else 0.0
        self._positions = description.config.max_target_positions

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        self._adopt(self.described["pretrained"])
        self.text = json.loads(assets[TEXT_FILE])
        self.language: str | None = self.text["language"]  # of rows that name none; None lets the model decide
        if self.options.language or not self.labels.multilingual:
            self.language = self.labels.code(self.options.language or "en", "model.language")
        self.is_timed: bool = self.text.get("timed", False)
        sizes = self._positions, self.windows.full
        case, no_speech = CASES[self.text["case"]], self.text.get("no_speech", False)
        self._examples = Examples(self.labels, case, *sizes, self.is_timed, no_speech)
        self.generation = copy.deepcopy(self.described["pretrained"].generation)
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            setattr(self.generation, name, self.text[name])

    def check(self, corpus: Corpus) -> None:
        for one in {one.language: one for one in reversed(corpus.sample())}.values():
            self._code(one)

    def check_decoding(self, settings: WhisperDecoding) -> None:
        if settings.timestamps is True and not self._can_time:
            raise UserError("decode.timestamps is true, but this Whisper has no timestamp tokens.")

    def notes(self) -> list[str]:
        heard = f", as Whisper heard in {self.text['heard']}; model.language sets it" if self.text["heard"] else ""
        notes = [f"language: {format_list(self.languages, 12)}{heard}", f"window: {self.options.window}"]
        if len(votes := self.text.get("votes", {})) > 1 and not self.options.language:
            notes.insert(1, f"Warning: Every row is trained as {self.language}. {describe_disagreement(votes)}")
        if self.text["case"] != "keep":
            notes.append(f'transcripts are learnt in {self.text["case"]} case; model.text_case = "keep" does not')
        if share := self.augment.active_no_speech_share:
            notes.append(f"{share:.0%} more examples have no speech, which keeps it quiet in silence and noise")
        if self.is_timed:
            shares = self.options.timestamp_share, self.options.prompt_share
            return [*notes, "of the windows with cues, {:.0%} have timestamps and {:.0%} a prompt".format(*shares)]
        return [*notes, "no timings are trained; subtitles or timed rows have them"]

    @property
    def languages(self) -> list[str]:
        return self.text["languages"]

    def card_remarks(self) -> list[str]:
        return [
            *super().card_remarks(),
            f"Trained on the {self.options.window} window. The scores are for the full window.",
            "Trained with timestamps." if self.is_timed else "Trained without timestamps.",
            *(f"For {new}, ask for the language {old}." for new, old in self.options.borrow_language.items()),
        ]

    def _code(self, utterance: Utterance) -> str | None:
        return self.labels.code(utterance.language, utterance.place) if utterance.language else self.language

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        if seconds > self.most_seconds + 1e-3:
            reason = f'longer than the {self.most_seconds:g} s that Whisper takes ("offset" and "duration" split it)'
            return Problem(reason, f"{seconds:.2f} s")
        if found := SPECIAL_TOKEN.search(utterance.target):
            return Problem("with Whisper's special tokens in the text", found[0])
        if problem := self._examples.problem(utterance):
            return problem
        if (length := len(self._examples.untimed(utterance, self._code(utterance))[0])) > self._positions:
            return Problem(f"with more than the {self._positions} tokens that Whisper takes", f"{length} tokens")
        return None

    def build(self) -> Network:
        whisper = self.skeleton(_KIND, self.described["pretrained"].config)
        return self.adapted(Network(whisper, LogMel(self.extractor, self.augment)), parts_of(whisper))

    def weights_of(self, key: str) -> Iterator[tuple[str, Tensor]]:
        whisper, absent = self.source(key).model(_KIND, self.options.allow_pickle)
        return tensors_of(whisper, absent, parts_of(whisper))

    def draw(self, utterance: Utterance, wave: audio_io.Wave, stretch: float) -> tuple[Utterance, audio_io.Wave]:
        if self.augment.active_no_speech_share:
            utterance = quiet.in_training(utterance)
        if not {CUES, PREVIOUS} & utterance.extra.keys() or not self.text.get("no_speech"):
            return utterance, wave
        samples = self.windows.full * self.windows.frame_samples
        options = self.options if self.is_timed else self.options.model_copy(update={"timestamp_share": 0.0})
        return timing.drawn(utterance, wave, stretch, options, self.sample_rate, samples)

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave]) -> Inputs:
        drawn_full = random.random() < self.options.full_share
        share = self.augment.active_no_speech_share
        return self._collate(*quiet.with_drawn_examples(utterances, waves, share, self.sample_rate), drawn_full)

    def collate_largest(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave]) -> Inputs:
        prompted = [replace(one, extra={**one.extra, timing.PROMPT: cues_of(one, PREVIOUS)}) for one in utterances]
        is_cut = (
            self.is_timed
            and self.options.cut_share > 0
            and timing.may_be_cut(len(waves[0]) / self.sample_rate, self.most_seconds)
        )
        rows = list(prompted if self.is_timed else utterances)
        added = quiet.most_examples(len(rows), self.augment.active_no_speech_share)
        rows += [quiet.without_text(rows[-1])] * added
        return self._collate(rows, [*waves, *waves[:added]], self.options.full_share > 0 or is_cut)

    def _collate(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave], drawn_full: bool) -> Inputs:
        full = self.options.window == "full" or drawn_full
        frames = self.windows.full if full else self.windows.trimmed(max(map(len, waves)))
        inputs, targets = zip(*(self._examples.of(one, self._code(one)) for one in utterances), strict=True)
        return {
            **self.windows.pad(waves, frames),
            "tokens": tokens.padded(inputs, self.labels.end),
            **tokens.scored(targets),
            "languages": [self._code(one) for one in utterances],
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    def count(self, inputs: Inputs) -> int:
        return len(inputs["targets"])

    def least_decoded_seconds(self, settings: Any) -> float:
        return self.most_seconds * _DECODING_SHARE

    def decode(self, model: Network, inputs: Inputs, settings: WhisperDecoding) -> Sequence[str | Transcript]:
        """On the full window, as every other runtime will."""
        waves, samples = inputs["waves"], self.windows.full * self.windows.frame_samples
        encoded = inputs["encoded"] = model.encode(F.pad(waves, (0, samples - waves.shape[1])), inputs["speech"])
        codes = inputs["languages"]
        if None in codes:
            known = self.languages or list(self.labels.languages)
            odds = model.language_odds(encoded, self.labels.start, [self.labels.languages[code] for code in known])
            codes = [code or known[heard] for code, heard in zip(codes, odds.argmax(-1).tolist(), strict=True)]
        timed = self.is_timed if settings.timestamps == "auto" else settings.timestamps
        prompts = torch.tensor([self.labels.prompt(code, timed) for code in codes], device=encoded.device)
        if self.labels.multilingual:
            inputs["tokens"][:, 1] = prompts[:, 1]  # so that the loss too goes by the language heard
        limits = [min(tokens.most_tokens(one), self._positions - prompts.shape[1]) for one in inputs["seconds"]]
        search = transformers.GenerationConfig(
            max_new_tokens=max(limits),
            num_beams=settings.beam if settings.method == "beam" else 1,
            decoder_start_token_id=self.labels.start,
            eos_token_id=self.labels.end,
            pad_token_id=self.labels.end,
            suppress_tokens=self.generation.suppress_tokens or None,
            begin_suppress_tokens=self.generation.begin_suppress_tokens or None,
        )
        found = model.generate(encoded, prompts, search, timing.rules(self.labels, prompts.shape[1]) if timed else None)
        end, first_time = self.labels.end, self.labels.first_time
        rows = [tokens.written(row, end, limit, first_time) for row, limit in zip(found, limits, strict=True)]
        if not timed:
            return list(map(self.labels.decode, rows))
        segmented = [
            timing.segments_in(row, self.labels, seconds) for row, seconds in zip(rows, inputs["seconds"], strict=True)
        ]
        return [Transcript(scoring.join(text for *_, text in segments), segments) for segments in segmented]

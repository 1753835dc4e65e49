"""Whisper as a family."""

import contextlib
import copy
import json
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from accel_asr.data import audio
from accel_asr.data.batches import Inputs
from accel_asr.data.corpus import Corpus
from accel_asr.data.manifest import Utterance
from accel_asr.data.selection import Problem
from accel_asr.errors import UserError, listed
from accel_asr.models.pretrained import tokens
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.family import CASES, PretrainedFamily, choose_case, names_in, tensors_of, uses_lora
from accel_asr.models.pretrained.options import BeamSection
from accel_asr.models.whisper.encoding import LogMel, Windows
from accel_asr.models.whisper.labels import SPECIAL_TOKEN, Labels, complete_generation
from accel_asr.models.whisper.network import Network, parts_of
from accel_asr.models.whisper.options import WhisperOptions
from accel_asr.seeding import Stream, generator

TEXT_FILE = "text.json"

_KIND = transformers.AutoModelForSpeechSeq2Seq
_LISTENED = 6  # utterances that decide the language of a job that names none
_DECODING_SHARE = 1 / 4  # of the memory that a window takes in training


class WhisperFamily(PretrainedFamily):
    Options, Decode = WhisperOptions, BeamSection
    adaptable = ("encoder", "decoder")
    decoding_options = ("language",)
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {TEXT_FILE: ()}  # it follows the data, not the weights
    options: WhisperOptions

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        frozen = list(cls.adaptable) if uses_lora(model) else names_in(model.get("freeze"))
        return super().defaults(model) | {
            "data.batch_seconds": 240.0 if str(model.get("window")).lower() == "full" else 60.0,
            "optim.lr": 5e-4 if uses_lora(model) else 3e-5,
            "checkpoint.exclude": frozen,
        }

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
        default, heard = self.options.language, ""
        if not len(corpus):
            default = default or getattr(description.generation, "language", None)
        elif not default and len(codes) == 1:
            default = min(codes)
        elif not default and (unmarked := [one for one in utterances if not one.language]):
            if codes:
                raise UserError(
                    f'{unmarked[0].place} has no "language", while others have. Give it, or model.language.'
                )
            default, heard = self._listen(unmarked, seed)
        default = default and self.labels.code(default, "model.language")
        labels = (self.labels.encode(CASES[case](one.target)) or [self.labels.end] for one in utterances)
        suppressed, used = description.generation, dict[str, set[int]](first=set(), any=set())
        for label in labels:
            used["first"].add(label[0])
            used["any"].update(label)
        text = {
            "case": case,
            "language": default,
            "languages": sorted(codes | {default} if default and len(corpus) else codes),
            "heard": heard,
            # Whisper is kept from writing brackets, quotes and the like. What it is trained to write is let through.
            "suppress_tokens": sorted(set(suppressed.suppress_tokens or ()) - used["any"]),
            "begin_suppress_tokens": sorted(set(suppressed.begin_suppress_tokens or ()) - used["first"]),
        }
        return {"pretrained.zip": description.to_bytes(), TEXT_FILE: json.dumps(text).encode()}

    @torch.no_grad()
    def _listen(self, utterances: Sequence[Utterance], seed: int) -> tuple[str, str]:
        """The language that the pretrained model hears, and how sure that is, in words."""
        if not self.labels.multilingual:
            return "en", ""
        whisper, _ = self.source("pretrained").model(_KIND, self.options.allow_pickle)
        network, codes, odds = Network(whisper, LogMel(self.extractor, self.augment)).eval(), self.labels.languages, []
        for row in generator(seed, Stream.FIT).permutation(len(utterances))[:_LISTENED]:
            with contextlib.suppress(audio.AudioError):  # training names such a file when it reaches it
                wave = audio.load(utterances[row], self.sample_rate)
                encoded = network.encode(**self.windows.pad([wave], self.windows.full))
                odds.append(network.language_odds(encoded, self.labels.start, list(codes.values()))[0])
        if not odds:
            raise UserError("No audio could be read to tell its language by. Set model.language.")
        best = int(torch.stack(odds).sum(0).argmax())
        return list(codes)[best], f"{Counter(int(one.argmax()) for one in odds)[best]} of {len(odds)} clips"

    def _adopt(self, description: Description) -> None:
        self.described["pretrained"], self.extractor = description, description.extractor
        self.labels = Labels(description.tokenizer, description.generation, self.options.borrow_language)
        self.windows = Windows(description.config, self.extractor, self.options.margin_seconds)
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
        self.generation = copy.deepcopy(self.described["pretrained"].generation)
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            setattr(self.generation, name, self.text[name])

    def check(self, corpus: Corpus) -> None:
        for one in {one.language: one for one in reversed(corpus.sample())}.values():
            self._code(one)

    def notes(self) -> list[str]:
        heard = f", as Whisper heard in {self.text['heard']}; model.language sets it" if self.text["heard"] else ""
        notes = [f"language: {listed(self.languages, 12)}{heard}", f"window: {self.options.window}"]
        if self.text["case"] != "keep":
            notes.append(f'transcripts are learnt in {self.text["case"]} case; model.text_case = "keep" does not')
        return notes

    @property
    def languages(self) -> list[str]:
        return self.text["languages"]

    def remarks(self) -> list[str]:
        return [
            *super().remarks(),
            f"Trained on the {self.options.window} window, and without timestamps. The scores are for the full window.",
            *(f"For {new}, ask for the language {old}." for new, old in self.options.borrow_language.items()),
        ]

    def _code(self, utterance: Utterance) -> str | None:
        return self.labels.code(utterance.language, utterance.place) if utterance.language else self.language

    def _example(self, utterance: Utterance) -> tuple[list[int], list[int]]:
        code = self._code(utterance)
        inputs, targets = self.labels.example(code or "en", CASES[self.text["case"]](utterance.target))
        return inputs, targets if code else [tokens.UNSCORED, *targets[1:]]

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        if seconds > self.most_seconds + 1e-3:
            reason = f'longer than the {self.most_seconds:g} s that Whisper takes ("offset" and "duration" split it)'
            return Problem(reason, f"{seconds:.2f} s")
        if found := SPECIAL_TOKEN.search(utterance.target):
            return Problem("with Whisper's special tokens in the text", found[0])
        if (length := len(self._example(utterance)[0])) > self._positions:
            return Problem(f"with more than the {self._positions} tokens that Whisper takes", f"{length} tokens")
        return None

    def build(self) -> Network:
        whisper = self.skeleton(_KIND, self.described["pretrained"].config)
        return self.adapted(Network(whisper, LogMel(self.extractor, self.augment)), parts_of(whisper))

    def weights_of(self, key: str) -> Iterator[tuple[str, Tensor]]:
        whisper, absent = self.source(key).model(_KIND, self.options.allow_pickle)
        return tensors_of(whisper, absent, parts_of(whisper))

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[audio.Wave]) -> Inputs:
        return self._collate(utterances, waves, random.random() < self.options.full_share)

    def collate_largest(self, utterances: Sequence[Utterance], waves: Sequence[audio.Wave]) -> Inputs:
        return self._collate(utterances, waves, self.options.full_share > 0)

    def _collate(self, utterances: Sequence[Utterance], waves: Sequence[audio.Wave], drawn_full: bool) -> Inputs:
        full = self.options.window == "full" or drawn_full
        frames = self.windows.full if full else self.windows.trimmed(max(map(len, waves)))
        inputs, targets = zip(*map(self._example, utterances), strict=True)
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

    def decode(self, model: Network, inputs: Inputs, settings: BeamSection) -> list[str]:
        """On the full window, as every other runtime will."""
        waves, samples = inputs["waves"], self.windows.full * self.windows.frame_samples
        encoded = inputs["encoded"] = model.encode(F.pad(waves, (0, samples - waves.shape[1])), inputs["speech"])
        codes = inputs["languages"]
        if None in codes:
            known = self.languages or list(self.labels.languages)
            odds = model.language_odds(encoded, self.labels.start, [self.labels.languages[code] for code in known])
            codes = [code or known[heard] for code, heard in zip(codes, odds.argmax(-1).tolist(), strict=True)]
        prompts = torch.tensor([self.labels.prompt(code) for code in codes], device=encoded.device)
        inputs["tokens"][:, : prompts.shape[1]] = prompts  # so that the loss too goes by the language heard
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
        found = zip(model.generate(encoded, prompts, search), limits, strict=True)
        return [self.labels.decode(tokens.until(row[:limit], self.labels.end)) for row, limit in found]

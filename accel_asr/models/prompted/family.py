"""The base class of the families that fine-tune one published model, which writes a transcript after a prompt.

A family is the code for one kind of model, and `Family` in `models/family.py` documents its methods. A job is the TOML
file that configures a run.

The model reads a prompt, and then writes its answer: the transcript and an end token. Only the answer has a loss.
Each checkpoint stores two assets, which are files that `fit` makes when the run begins. One is the description of the
pretrained model (all but its weights). The other is `text.json`, with what the run has decided about its transcripts.
"""

import json
import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.family import StreamingExporter
from accel_asr.models.pretrained.building import build_for_training
from accel_asr.models.pretrained.description import Description, description_file
from accel_asr.models.pretrained.family import AutoregressiveFamily
from accel_asr.models.pretrained.languages import find_codes
from accel_asr.models.pretrained.options import BeamSection, parse_names, uses_lora
from accel_asr.models.pretrained.search import read_hypotheses, search_arguments
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.pretrained.subwords import TranscriptEncoder
from accel_asr.models.pretrained.text_case import choose_subword_case, convert_case, describe_case
from accel_asr.models.pretrained.tokens import join_answer, pad_rows, select_targets
from accel_asr.models.prompted import export
from accel_asr.models.prompted.network import PromptedNetwork
from accel_asr.models.prompted.options import PromptedOptions
from accel_asr.models.transcript import Transcript
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.utils.text import format_list

TEXT_FILE = "text.json"

_MIN_SECONDS = 0.1  # shorter audio is padded to this, since the feature extractors fail on much less
_MAX_LISTED_LANGUAGES = 12


class Prompt(NamedTuple):
    """The text that comes before a transcript."""

    text: str
    tag: str = ""  # starts the answer of a model that names the language there, and so has a loss
    is_tag_known: bool = False  # whether decoding gives the model that tag, and does not leave it to the model

    @property
    def for_decoding(self) -> str:
        return self.text + self.tag if self.is_tag_known else self.text


class _Row(NamedTuple):
    """The tokens of one utterance, without the end token."""

    prompt: list[int]
    answer: list[int]
    decoding_start: int  # how many tokens of both the model is given when it decodes: the prompt, and a known tag


class PromptedFamily(AutoregressiveFamily):
    """Fine-tunes a model of transformers' `AutoModelForSpeechSeq2Seq`, wholly or with LoRA."""

    Decode = BeamSection
    auto_class: ClassVar[Any] = transformers.AutoModelForSpeechSeq2Seq
    model_types: ClassVar[Collection[str]]  # the values of `model_type` in a config.json that the family takes
    # No tensor depends on this asset, so a run with `model.init_from` makes it anew from its own data.
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {TEXT_FILE: ()}
    exporters: ClassVar[Mapping[str, StreamingExporter]] = {
        "hf": StreamingExporter(export.write_hf),
        "peft": StreamingExporter(export.write_peft),
    }
    options: PromptedOptions

    # These are set by `restore`.
    text_settings: dict[str, Any]  # the contents of text.json
    language: str | None  # the model's code for the rows that name no language

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        frozen = parse_names(model.get("freeze"))
        if uses_lora(model):
            frozen += [*cls.adaptable_parts, "head"]
        return super().defaults(model) | {
            "data.batch_seconds": 30.0,
            "optim.lr": cls.lora_lr if uses_lora(model) else cls.full_lr,
            "checkpoint.exclude": list(dict.fromkeys(frozen)),  # frozen tensors never change, so they are not saved
        }

    # ---- What a subclass defines

    # The default learning rates, which are rules of thumb. LoRA's small adapters usually take a higher one.
    full_lr: ClassVar[float]
    lora_lr: ClassVar[float]

    @property
    @abstractmethod
    def parts(self) -> Mapping[str, str]:
        """Maps the name of each of the network's parts to the path of its module in the transformers model."""

    @abstractmethod
    def wrap(self, hf_model: Any) -> PromptedNetwork:
        """Returns the network around the transformers model."""

    @abstractmethod
    def find_language_codes(self) -> Collection[str]:
        """Returns the codes of the languages that a prompt can name. There are none if it names no language."""

    @abstractmethod
    def write_prompt(self, utterance: Utterance | None) -> Prompt:
        """Returns the utterance's prompt. For None, it returns the prompt for audio of which nothing is known."""

    def encode_prompt(self, text: str, samples: int) -> list[int]:
        """Returns the tokens of a prompt's text, for a wave of that many samples."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def extract_features(self, wave: Wave) -> tuple[Tensor, Tensor]:
        """Returns the features of one wave, of shape (frames, width), and the mask of the frames that hold audio."""
        batch = self.description.extractor(
            [wave], sampling_rate=self.sample_rate, padding=True, return_attention_mask=True, return_tensors="pt"
        )
        return batch["input_features"][0].float(), batch["attention_mask"][0].long()

    @property
    def end_token(self) -> int:
        """The token that ends an answer. It also serves as padding."""
        return self.tokenizer.eos_token_id

    @property
    def tag_end(self) -> str:
        """The text with which the tag at the start of an answer ends. It is empty if answers have no tag."""
        return ""

    # ---- Assets

    @property
    def description(self) -> Description:
        """The pretrained model's config, feature extractor and tokenizer."""
        return self.descriptions["pretrained"]

    @property
    def tokenizer(self) -> Any:
        return self.description.tokenizer

    def read_description(self, key: str) -> Description:
        source = self.source(key)
        folder = source.folder()
        description = Description.read_config(source, folder)
        if description.config.model_type not in self.model_types:
            raise source.wrong_family_error(description.config.model_type, f"one of {format_list(self.model_types)}")
        tokenizer = source.read_tokenizer(folder)
        with source.reading("chat template"):  # the processor's own template may lie in a file of its own
            processor_settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
        tokenizer.chat_template = processor_settings.get("chat_template") or tokenizer.chat_template
        if not tokenizer.chat_template:
            raise UserError(f"{source} has no chat template, which its prompts are made with.")
        return replace(description, extractor=source.read_feature_extractor(folder), tokenizer=tokenizer)

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        self.descriptions["pretrained"] = self.find_description("pretrained", kept)
        self._apply_description()
        settings = self.choose_text_settings(corpus.sample(), seed)
        if not len(corpus):  # a command that only decodes prompts an export as its run did
            settings |= export.read_prompt_settings(self.source("pretrained"), self.decoding_options)
        return {description_file("pretrained"): self.description.to_bytes(), TEXT_FILE: json.dumps(settings).encode()}

    def choose_text_settings(self, utterances: Sequence[Utterance], seed: int) -> dict[str, Any]:
        """Returns the contents of text.json. A command that only decodes a pretrained model has no utterances."""
        row_codes = [self._row_language(utterance) for utterance in utterances]
        codes = {code for code in row_codes if code}
        default = self.language_code(self.options.language, "model.language")
        if default is None and len(codes) == 1:
            (default,) = codes
        if default is None and codes and None in row_codes:
            place = utterances[row_codes.index(None)].place
            raise UserError(f'{place} has no "language", while others have. Give it, or model.language.')
        if default is not None and None in row_codes:
            codes.add(default)
        case = choose_subword_case(self.options.text_case, (utterance.target for utterance in utterances))
        return {"case": case, "language": default, "languages": sorted(codes)}

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        self._apply_description()
        self.text_settings = json.loads(assets[TEXT_FILE])
        self.language = self.language_code(self.prompt_setting("language"), "model.language")

    def prompt_setting(self, name: str) -> Any:
        """Returns the value of one of the `decoding_options`: the job's if it sets one, and else the stored choice."""
        value = getattr(self.options, name)
        return self.text_settings.get(name) if value in (None, "auto") else value

    def _apply_description(self) -> None:
        """Sets the attributes that follow from the pretrained model alone."""
        self.sample_rate = self.description.extractor.sampling_rate
        text_config = self.description.config.get_text_config(decoder=True)
        self.max_positions: int = text_config.max_position_embeddings  # for the prompt and the answer together
        self._transcript_encoder = TranscriptEncoder(self.tokenizer)
        self._language_codes = self.find_language_codes()
        self._code_by_spelling: dict[str, str] = {}

    # ---- Languages

    def language_code(self, language: str | None, place: str) -> str | None:
        """Returns the model's code for a language, such as "de" for "German". `place` starts any error."""
        if not language or not self._language_codes:
            return None
        if language not in self._code_by_spelling:
            codes = find_codes(language, self._language_codes)
            if not codes:
                raise UserError(f'{place}: the model has no language "{language}". Give a code such as "en" or "de".')
            self._code_by_spelling[language] = codes[0]
        return self._code_by_spelling[language]

    def named_language(self, utterance: Utterance) -> str | None:
        """Returns the spoken language as the row spells it, if it names one."""
        return utterance.language

    def _row_language(self, utterance: Utterance) -> str | None:
        return self.language_code(self.named_language(utterance), utterance.place)

    def spoken_language(self, utterance: Utterance | None) -> str | None:
        """Returns the code of the utterance's language, or None if neither the row nor the job tells it."""
        return (self._row_language(utterance) if utterance else None) or self.language

    @property
    def languages(self) -> list[str]:
        return self.text_settings["languages"]

    def notes(self) -> list[str]:
        notes = [f"language: {format_list(self.languages, _MAX_LISTED_LANGUAGES)}"] if self.languages else []
        return notes + describe_case(self.text_settings["case"])

    # ---- The network

    @property
    def default_lora_parts(self) -> list[str]:
        return self.parts_outside_freeze(self.adaptable_parts)

    def build(self) -> PromptedNetwork:
        network = self.wrap(build_for_training(self.auto_class, self.description.config, self.options))
        return self.apply_lora(network, frozen_parts=[*self.adaptable_parts, "head"])

    def read_weights(self, key: str) -> Iterator[tuple[str, LazyTensor]]:
        stored = StoredModel.open(self.source(key), self.auto_class, self.options.allow_pickle)
        return stored.pretrained_tensors({name: stored.model.get_submodule(path) for name, path in self.parts.items()})

    # ---- Micro-batches

    def check(self, corpus: Corpus) -> None:
        """Raises `UserError` for the first row in a language that the model lacks."""
        for utterance in corpus.sample():
            self._row_language(utterance)

    def _encode_transcript(self, utterance: Utterance) -> list[int]:
        """Returns the transcript's tokens. Text that spells out a special token is tokenized as plain text."""
        text = convert_case(utterance.target, self.text_settings["case"])
        return self._transcript_encoder.encode(text)

    def _encode_row(self, utterance: Utterance, samples: int) -> _Row:
        prompt = self.write_prompt(utterance)
        prompt_tokens = self.encode_prompt(prompt.text, max(samples, self._min_samples))
        tag_tokens = self.tokenizer.encode(prompt.tag, add_special_tokens=False)
        decoding_start = len(prompt_tokens) + (len(tag_tokens) if prompt.is_tag_known else 0)
        return _Row(prompt_tokens, tag_tokens + self._encode_transcript(utterance), decoding_start)

    @property
    def _min_samples(self) -> int:
        return math.ceil(_MIN_SECONDS * self.sample_rate)

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        prompt, answer, _ = self._encode_row(utterance, round(seconds * self.sample_rate))
        length = len(prompt) + len(answer)
        if length > self.max_positions:
            return Problem(f"with more than the {self.max_positions} tokens that the model takes", f"{length} tokens")
        unknown_token = self.tokenizer.unk_token_id
        if unknown_token in answer and unknown_token != self.end_token:  # some tokenizers use one token for both
            return Problem("with characters outside the model's vocabulary", has_loss=True)
        return None

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        token_rows = []
        target_rows = []
        decoding_starts = []
        for utterance, wave in zip(utterances, waves, strict=True):
            prompt, answer, decoding_start = self._encode_row(utterance, len(wave))
            tokens, targets = join_answer(prompt, answer, self.end_token, max(self.max_positions, decoding_start))
            token_rows.append(tokens)
            target_rows.append(targets)
            decoding_starts.append(decoding_start)
        return {
            **self.collate_features(waves),
            "tokens": pad_rows(token_rows, self.end_token),
            **select_targets(target_rows),
            "decoding_starts": decoding_starts,
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    def collate_features(self, waves: Sequence[Wave]) -> Inputs:
        """Returns the inputs that the network's `encode` reads."""
        padded_waves = (np.pad(wave, (0, max(0, self._min_samples - len(wave)))) for wave in waves)
        features, masks = zip(*map(self.extract_features, padded_waves), strict=True)
        return {
            "features": pad_sequence(list(features), batch_first=True),
            "feature_mask": pad_sequence(list(masks), batch_first=True),
            "feature_lengths": [len(row) for row in features],
        }

    # ---- Decoding

    def complete_prompts(self, model: Any, inputs: Inputs) -> None:
        """Writes into `inputs["tokens"]` what only the encoded speech can tell, such as its language."""

    def generation_config(self, **settings: Any) -> transformers.GenerationConfig:
        """Returns plain generation settings. A language model's own may be made for chatting, and may sample."""
        config = self.description.config
        own_ends = getattr(config, "eos_token_id", None) or []
        return transformers.GenerationConfig(
            eos_token_id=list(dict.fromkeys([self.end_token, *np.atleast_1d(own_ends).tolist()])),
            pad_token_id=self.end_token,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
            **settings,
        )

    def decode(self, model: PromptedNetwork, inputs: Inputs, settings: BeamSection) -> Sequence[str | Transcript]:
        inputs["encoded"] = model.encode(inputs)  # the validation loss reuses it
        self.complete_prompts(model, inputs)
        free_positions = self.max_positions - max(inputs["decoding_starts"])
        search = self.generation_config(**search_arguments(settings, inputs["seconds"], free_positions))
        generated = model.generate(inputs["encoded"], inputs, search)
        return read_hypotheses(self.tokenizer, generated, inputs["seconds"], search.eos_token_id, self.tag_end)

"""The `speech-llm` family, which joins a speech encoder to a language model.

A family is the code for one kind of model, and `Family` in `models/family.py` documents its methods. A job is the TOML
file that configures a run.

A projector turns the output of a pretrained speech encoder into embeddings, which are called speech tokens here. They
go into the prompt of a pretrained causal language model, which then writes the transcript.
Each checkpoint stores three assets, which are files that `fit` makes when the run begins: a description of each of the
two models (all but its weights), and the letter case that transcripts are converted to.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
import transformers

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.builtin import RowCheck
from accel_asr.models.family import StreamingExporter
from accel_asr.models.pretrained import causal_lm, ctc_models
from accel_asr.models.pretrained.building import build_for_training
from accel_asr.models.pretrained.description import Description, description_file
from accel_asr.models.pretrained.family import AutoregressiveFamily
from accel_asr.models.pretrained.options import BeamSection, find_covered_parts, parse_names, uses_lora
from accel_asr.models.pretrained.search import read_hypotheses, search_arguments
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.pretrained.text_case import choose_subword_case, convert_case, describe_case
from accel_asr.models.pretrained.tokens import count_seconds_that_fit, join_answer, pad_rows, select_targets
from accel_asr.models.speech_llm import export
from accel_asr.models.speech_llm.encoder_adapters import EncoderAdapter, create_encoder_adapter
from accel_asr.models.speech_llm.network import Network, Projector
from accel_asr.models.speech_llm.options import AUDIO_PLACEHOLDER, DEFAULT_FREEZE, SpeechLlmOptions
from accel_asr.models.suggestions import (
    CommentedKeys,
    InitContext,
    refuse_missing_model,
    suggest_fine_tuning,
    suggest_max_seconds,
)
from accel_asr.models.transcript import Transcript
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.models.whisper.encoder import LENGTH_TOLERANCE_SECONDS, check_published_window

TEXT_FILE = "text.json"

_LLM_CLASS = transformers.AutoModelForCausalLM
_DEFAULT_ENCODER = "openai/whisper-small"
_DEFAULT_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Prompt(NamedTuple):
    """The tokens of the prompt, on either side of the speech."""

    before: list[int]
    after: list[int]

    @property
    def length(self) -> int:
        return len(self.before) + len(self.after)


class SpeechLlmFamily(AutoregressiveFamily):
    """Trains a projector between a speech encoder and a language model, and optionally those models too."""

    Options = SpeechLlmOptions
    Decode = BeamSection
    source_keys = ("encoder", "llm")
    adaptable_parts = ("llm", "encoder")
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        TEXT_FILE: (),  # no tensor depends on it, so a run with `model.init_from` makes it anew from its own data
        description_file("encoder"): ("encoder",),
        description_file("llm"): ("llm",),
    }
    exporters: ClassVar[Mapping[str, StreamingExporter]] = {
        "hf": StreamingExporter(export.write_hf),
        "peft": StreamingExporter(export.write_peft),
    }
    options: SpeechLlmOptions

    # These are set by `restore`.
    encoder_adapter: EncoderAdapter
    tokenizer: Any  # the language model's tokenizer
    end_token: int  # it also serves as padding, and as the placeholder for a speech token
    prompt: Prompt
    text_case: str  # what transcripts are converted to: "keep", "lower" or "upper"
    max_positions: float  # the language model's maximum sequence length, or infinity if its config names none

    # ---- The job's keys

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        frozen = parse_names(model.get("freeze", DEFAULT_FREEZE))
        if uses_lora(model):  # a model that gets LoRA adapters has its own weights frozen too
            lora_table = model["lora"] if isinstance(model["lora"], dict) else {}
            frozen += parse_names(lora_table.get("parts")) or ["llm"]
        are_both_frozen = find_covered_parts(frozen, cls.adaptable_parts) == list(cls.adaptable_parts)
        # The numbers are rules of thumb. With both models frozen, only the new projector and any adapters are trained.
        # Those take a higher learning rate than pretrained weights do.
        return super().defaults(model) | {
            # On Whisper's full window every utterance counts as 30 s, so 240 s are eight utterances.
            "data.batch_seconds": 240.0 if str(model.get("window")).lower() == "full" else 20.0,
            "optim.lr": 1e-3 if are_both_frozen else 1e-4,
            "checkpoint.exclude": list(dict.fromkeys(frozen)),  # frozen tensors never change, so they are not saved
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        refuse_missing_model(context.settings.get("model.llm"))  # `init` itself checks only `model.pretrained`
        return {
            **suggest_max_seconds(context),
            "model.encoder": (_DEFAULT_ENCODER, ""),
            **suggest_fine_tuning(context, "model.llm", _DEFAULT_LLM),
        }

    def row_check_without_model(self) -> RowCheck | None:
        """Applies Whisper's 30 s limit if the encoder's name suggests a Whisper. Its config cannot be read here."""
        return check_published_window if "whisper" in str(self.options.encoder).lower() else None

    @property
    def trained_source_keys(self) -> list[str]:
        unfrozen = self.parts_outside_freeze(self.source_keys)
        return [key for key in self.source_keys if key in unfrozen or key in self.lora_parts]

    def notes(self) -> list[str]:
        return describe_case(self.text_case)

    # ---- Assets

    def read_description(self, key: str) -> Description:
        source = self.source(key)
        folder = source.folder()
        description = Description.read_config(source, folder)
        config = description.config
        if key == "encoder" and config.model_type == "whisper":
            return replace(description, extractor=source.read_feature_extractor(folder))
        if key == "encoder":
            return ctc_models.complete_description(description, source, folder)

        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise UserError(f"{source} is a {config.model_type} model, not a causal language model.")
        tokenizer = source.read_tokenizer(folder)
        if tokenizer.eos_token_id is None:
            raise UserError(f"{source} has no token that ends a text.")
        return replace(description, tokenizer=tokenizer)

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        case = choose_subword_case(self.options.text_case, (utterance.target for utterance in corpus.sample()))
        assets = {description_file(key): self.find_description(key, kept).to_bytes() for key in self.source_keys}
        return {**assets, TEXT_FILE: json.dumps({"case": case}).encode()}

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        encoder = self.descriptions["encoder"]
        llm = self.descriptions["llm"]
        self.encoder_adapter = create_encoder_adapter(encoder, self.options)
        self.sample_rate = encoder.extractor.sampling_rate
        self.text_case = json.loads(assets[TEXT_FILE])["case"]
        self.tokenizer = llm.tokenizer
        self.end_token = llm.tokenizer.eos_token_id
        self.prompt = self._encode_prompt()
        self.max_positions = getattr(llm.config.get_text_config(), "max_position_embeddings", None) or math.inf

        speech_tokens_per_second = self._count_speech_tokens(self.sample_rate)
        llm_seconds = count_seconds_that_fit(self.max_positions - self.prompt.length, speech_tokens_per_second)
        self.most_seconds = min(self.encoder_adapter.max_seconds, llm_seconds)
        self.least_seconds = self.encoder_adapter.max_seconds if self.options.window == "full" else 0.0

    def _encode_prompt(self) -> Prompt:
        text = self.options.prompt
        if self.options.chat:
            if not self.tokenizer.chat_template:
                raise UserError(f"model.chat is true, but {self.source('llm')} has no chat template.")
            conversation = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        before, after = (
            self.tokenizer.encode(side, add_special_tokens=False) for side in text.split(AUDIO_PLACEHOLDER)
        )
        # Some models expect every text to begin with a start token. A chat template has already added it.
        # Encoding an arbitrary text shows whether this tokenizer adds one.
        start_token = self.tokenizer.bos_token_id
        if not self.options.chat and self.tokenizer.encode("a")[:1] == [start_token]:
            before = [start_token, *before]
        return Prompt(before, after)

    # ---- The network

    @property
    def default_lora_parts(self) -> list[str]:
        return ["llm"]

    def build(self) -> Network:
        encoder = self.encoder_adapter.build_encoder()
        llm = build_for_training(_LLM_CLASS, self.descriptions["llm"].config, self.options)
        llm_width = llm.get_input_embeddings().embedding_dim
        projector = Projector(self.encoder_adapter.width, self.options.stack, self.options.projector_width, llm_width)
        network = Network(self.encoder_adapter.build_runner(self.augment), encoder, projector, llm)
        return self.apply_lora(network, frozen_parts=self.lora_parts)

    def read_weights(self, key: str) -> Iterator[tuple[str, LazyTensor]]:
        if key == "encoder":
            return self.encoder_adapter.read_weights(self.source(key))
        stored = StoredModel.open(self.source(key), _LLM_CLASS, self.options.allow_pickle)
        return stored.pretrained_tensors({"llm": stored.model})

    # ---- Micro-batches

    def _count_speech_tokens(self, samples: int) -> int:
        return math.ceil(self.encoder_adapter.count_frames(samples) / self.options.stack)

    def _encode_transcript(self, utterance: Utterance) -> list[int]:
        """Returns the transcript's tokens. Text that spells out a special token is tokenized as plain text."""
        text = convert_case(utterance.target, self.text_case)
        if text and not self.options.chat and not self.options.prompt[-1].isspace():
            text = f" {text}"  # the transcript continues the prompt's last line
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        encoder_seconds = self.encoder_adapter.max_seconds
        if seconds > encoder_seconds + LENGTH_TOLERANCE_SECONDS:
            return Problem(f"longer than the {encoder_seconds:g} s that the encoder takes", f"{seconds:.2f} s")
        label = self._encode_transcript(utterance)
        length = self.prompt.length + self._count_speech_tokens(round(seconds * self.sample_rate)) + len(label)
        if length > self.max_positions:
            return Problem(f"with more than the {self.max_positions} tokens that the LM takes", f"{length} tokens")
        unknown_token = self.tokenizer.unk_token_id
        if unknown_token in label and unknown_token != self.end_token:  # some tokenizers use one token for both
            return Problem("with characters outside the LM's vocabulary (see model.text_case)", has_loss=True)
        return None

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        before, after = self.prompt
        token_rows = []
        target_rows = []
        is_speech_rows = []
        prompt_lengths = []
        for utterance, wave in zip(utterances, waves, strict=True):
            speech_tokens = self._count_speech_tokens(len(wave))
            prompt = before + [self.end_token] * speech_tokens + after
            label = self._encode_transcript(utterance)
            tokens, targets = join_answer(prompt, label, self.end_token, self.max_positions)
            token_rows.append(tokens)
            target_rows.append(targets)
            text_after = len(tokens) - len(before) - speech_tokens
            is_speech_rows.append([False] * len(before) + [True] * speech_tokens + [False] * text_after)
            prompt_lengths.append(len(prompt))
        frames = [self.encoder_adapter.count_frames(len(wave)) for wave in waves]
        return {
            "audio": self.encoder_adapter.collate(waves),
            "frames": torch.tensor(frames),
            "max_frames": max(frames),
            "tokens": pad_rows(token_rows, self.end_token),
            "is_speech": pad_rows(is_speech_rows, False),
            "speech_start": len(before),
            **select_targets(target_rows),
            "prompt_lengths": prompt_lengths,
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    # ---- Decoding

    def least_decoded_seconds(self, settings: BeamSection) -> float:
        return self.least_seconds

    def generation_config(self, **settings: Any) -> transformers.GenerationConfig:
        """Returns plain generation settings. The language model's own are made for chatting, and may sample."""
        return transformers.GenerationConfig(eos_token_id=self.end_token, pad_token_id=self.end_token, **settings)

    def decode(self, model: Network, inputs: Inputs, settings: BeamSection) -> Sequence[str | Transcript]:
        inputs["embedded"] = model.embed(inputs)  # the validation loss reuses it
        prompt_lengths = inputs["prompt_lengths"]
        free_positions = self.max_positions - max(prompt_lengths)
        search = self.generation_config(**search_arguments(settings, inputs["seconds"], free_positions))
        generated = causal_lm.generate(model.llm, inputs["embedded"], prompt_lengths, search)
        return read_hypotheses(self.tokenizer, generated, inputs["seconds"], [self.end_token])

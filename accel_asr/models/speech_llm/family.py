"""A speech LLM as a family."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.builtin import RowCheck
from accel_asr.models.family import Exporter
from accel_asr.models.pretrained import acoustic, prompted, tokens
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
from accel_asr.models.pretrained.options import BeamSection
from accel_asr.models.speech_llm import export
from accel_asr.models.speech_llm.encoder_adapters import AcousticEncoderAdapter, WhisperEncoderAdapter
from accel_asr.models.speech_llm.network import Network, Projector
from accel_asr.models.speech_llm.options import AUDIO, SpeechLlmOptions
from accel_asr.models.suggestions import (
    CommentedKeys,
    InitContext,
    refuse_missing_model,
    suggest_fine_tuning,
    suggest_max_seconds,
)
from accel_asr.models.whisper.encoding import check_published_window

TEXT_FILE = "text.json"
LLM = transformers.AutoModelForCausalLM
_DEFAULT_ENCODER = "openai/whisper-small"
_DEFAULT_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class SpeechLlmFamily(PretrainedFamily):
    Options, Decode = SpeechLlmOptions, BeamSection
    source_keys, adaptable = ("encoder", "llm"), ("llm", "encoder")
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        TEXT_FILE: (),  # it follows the data, not the weights
        "encoder.zip": ("encoder",),
        "llm.zip": ("llm",),
    }
    exporters: ClassVar[Mapping[str, Exporter]] = {"hf": export.write_hf}
    options: SpeechLlmOptions

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        frozen = names_in(model.get("freeze", ["encoder", "llm"]))
        if uses_lora(model):
            frozen += names_in(model["lora"].get("parts") if isinstance(model["lora"], dict) else None) or ["llm"]
        return super().defaults(model) | {
            "data.batch_seconds": 240.0 if str(model.get("window")).lower() == "full" else 20.0,
            "optim.lr": 1e-3 if parts_in(frozen, cls.adaptable) == list(cls.adaptable) else 1e-4,
            "checkpoint.exclude": list(dict.fromkeys(frozen)),
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        refuse_missing_model(context.settings.get("model.llm"))
        return {
            **suggest_max_seconds(context),
            "model.encoder": (_DEFAULT_ENCODER, ""),
            **suggest_fine_tuning(context, "model.llm", _DEFAULT_LLM),
        }

    def row_check_without_model(self) -> RowCheck | None:
        return check_published_window if "whisper" in str(self.options.encoder).lower() else None

    @property
    def decodes_token_by_token(self) -> bool:
        return True

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc",)

    @property
    def methods(self) -> tuple[str, ...]:
        return ("greedy", "beam")

    @property
    def lora_parts(self) -> list[str]:
        return self.options.lora.parts or ["llm"] if self.options.lora else []

    @property
    def regularised_keys(self) -> list[str]:
        frozen = parts_in(self.options.freeze, self.source_keys)
        return [key for key in self.source_keys if key not in frozen or key in self.lora_parts]

    def fetch(self, key: str) -> Description:
        source = self.source(key)
        found, folder = Description.fetch(source)
        if key == "llm":
            if type(found.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or found.config.is_encoder_decoder:
                raise UserError(f"{source} is a {found.config.model_type} model, not a causal language model.")
            found.tokenizer = source.read(folder, transformers.AutoTokenizer, "tokenizer")
            if found.tokenizer.eos_token_id is None:
                raise UserError(f"{source} has no token that ends a text.")
        elif found.config.model_type == "whisper":
            found.extractor = source.read(folder, transformers.AutoFeatureExtractor, "preprocessor_config.json")
        else:
            found.extractor = acoustic.read_extractor(source, folder, found.config)
        return found

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        text = {"case": choose_case(self.options.text_case, (one.target for one in corpus.sample()))}
        described = {f"{key}.zip": self.describe(key, kept).to_bytes() for key in self.source_keys}
        return {**described, TEXT_FILE: json.dumps(text).encode()}

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        encoder, llm, full = self.described["encoder"], self.described["llm"], self.options.window == "full"
        kind = WhisperEncoderAdapter if encoder.config.model_type == "whisper" else AcousticEncoderAdapter
        if full and kind is not WhisperEncoderAdapter:
            raise UserError("model.window has no effect: the encoder is no Whisper. Remove it.")
        with torch.device("meta"):
            hollow = self.skeleton(kind.kind, encoder.config)
        self.listener: WhisperEncoderAdapter | AcousticEncoderAdapter = kind(hollow, encoder.extractor, full)
        self.sample_rate, self.most_seconds = encoder.extractor.sampling_rate, self.listener.most_seconds
        self.least_seconds = self.most_seconds if full else 0.0
        self.case, self.tokenizer = json.loads(assets[TEXT_FILE])["case"], llm.tokenizer
        self.before, self.after, self.end = *self._prompt(), self.tokenizer.eos_token_id
        self._positions = getattr(llm.config.get_text_config(), "max_position_embeddings", None) or math.inf
        # With room for its transcript, at an ordinary pace.
        per_second = self._speech_tokens(self.sample_rate) + 10
        self.most_seconds = min(self.most_seconds, (self._positions - len(self.before + self.after)) / per_second)

    def _prompt(self) -> tuple[list[int], list[int]]:
        """The tokens before the speech, and after it."""
        prompt, start = self.options.prompt, self.tokenizer.bos_token_id
        if self.options.chat:
            if not self.tokenizer.chat_template:
                raise UserError(f"model.chat is true, but {self.source('llm')} has no chat template.")
            turn = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        before, after = (self.tokenizer.encode(text, add_special_tokens=False) for text in prompt.split(AUDIO))
        needs_start = not self.options.chat and self.tokenizer.encode("a")[:1] == [start]
        return [start] * needs_start + before, after

    def notes(self) -> list[str]:
        case = f'transcripts are learnt in {self.case} case; model.text_case = "keep" does not'
        return [] if self.case == "keep" else [case]

    def _speech_tokens(self, samples: int) -> int:
        return math.ceil(self.listener.frames(samples) / self.options.stack)

    def _label(self, utterance: Utterance) -> list[int]:
        """A transcript that spells out a special token is text all the same."""
        space = " " if utterance.target and not (self.options.chat or self.options.prompt[-1].isspace()) else ""
        text = space + CASES[self.case](utterance.target)
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        if seconds > self.listener.most_seconds + 1e-3:
            return Problem(
                f"longer than the {self.listener.most_seconds:g} s that the encoder takes", f"{seconds:.2f} s"
            )
        label = self._label(utterance)
        length = len(self.before + self.after + label) + self._speech_tokens(round(seconds * self.sample_rate))
        if length > self._positions:
            return Problem(f"with more than the {self._positions} tokens that the LM takes", f"{length} tokens")
        if self.tokenizer.unk_token_id in label and self.tokenizer.unk_token_id != self.end:
            return Problem("with characters outside the LM's vocabulary (see model.text_case)", has_loss=True)
        return None

    def build(self) -> Network:
        options, listener = self.options, self.listener
        encoder = listener.encoder_of(self.skeleton(listener.kind, self.described["encoder"].config))
        llm = self.skeleton(LLM, self.described["llm"].config)
        width = llm.get_input_embeddings().embedding_dim
        projector = Projector(listener.width, options.stack, options.projector_width, width)
        return self.adapted(Network(listener.reader(self.augment), encoder, projector, llm), self.lora_parts)

    def weights_of(self, key: str) -> Iterator[tuple[str, Tensor]]:
        source = self.source(key)
        if key == "llm":
            llm, absent = source.model(LLM, self.options.allow_pickle)
            return tensors_of(llm, absent, {"llm": llm})
        return self.listener.weights(source, self.options.allow_pickle)

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        rows, targets, is_speech, prompt_lengths = [], [], [], []
        for utterance, wave in zip(utterances, waves, strict=True):
            speech = self._speech_tokens(len(wave))
            prompt = [*self.before, *[self.end] * speech, *self.after]
            # Only an utterance that is decoded, and has no loss, can be too long for its label.
            label = self._label(utterance)[: int(min(self._positions - len(prompt), 1e9))]
            rows.append([*prompt, *label])
            targets.append([*[tokens.UNSCORED] * (len(prompt) - 1), *label, self.end])
            is_speech.append([False] * len(self.before) + [True] * speech + [False] * len(self.after + label))
            prompt_lengths.append(len(prompt))
        frames = [self.listener.frames(len(wave)) for wave in waves]
        return {
            "audio": self.listener.collate(waves),
            "frames": torch.tensor(frames),
            "most_frames": max(frames),
            "tokens": tokens.padded(rows, self.end),
            "is_speech": tokens.padded(is_speech, False),
            "speech_start": len(self.before),
            **tokens.scored(targets),
            "prompt_lengths": prompt_lengths,
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    def count(self, inputs: Inputs) -> int:
        return len(inputs["targets"])

    def least_decoded_seconds(self, settings: Any) -> float:
        return self.least_seconds

    def generation(self, **settings: Any) -> transformers.GenerationConfig:
        """In place of the LM's own, which are made for chatting."""
        return transformers.GenerationConfig(eos_token_id=self.end, pad_token_id=self.end, **settings)

    def decode(self, model: Network, inputs: Inputs, settings: BeamSection) -> list[str]:
        inputs["embedded"], lengths = model.embed(inputs), inputs["prompt_lengths"]
        limits = [tokens.most_tokens(seconds) for seconds in inputs["seconds"]]
        search = self.generation(
            max_new_tokens=int(max(min(max(limits), self._positions - max(lengths)), 1)),
            num_beams=settings.beam if settings.method == "beam" else 1,
        )
        found = zip(prompted.generate(model.llm, inputs["embedded"], lengths, search), limits, strict=True)
        texts = (
            self.tokenizer.decode(tokens.written(row, self.end, most), skip_special_tokens=True) for row, most in found
        )
        return [" ".join(text.split()) for text in texts]

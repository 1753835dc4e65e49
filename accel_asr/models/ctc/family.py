"""The `ctc` family: fine-tuning the CTC models of transformers, such as wav2vec2, MMS, Parakeet and Granite Speech 5.

A family is the code for one kind of model, and `Family` in `models/family.py` documents its methods. A job is the TOML
file that configures a run.

Each checkpoint stores two assets, which are files that `fit` makes when the run begins. One is the pretrained model's
description, with its config and its feature extractor. The other is the vocabulary.
The network has two parts: `encoder`, and the output layer `ctc`, which is called the head.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.biasing.bias import load_bias
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.builtin import NewEntries
from accel_asr.models.components.ctc_alignment import CtcAligner
from accel_asr.models.components.ctc_search import Tokens, ctc_beam, ctc_greedy
from accel_asr.models.components.vocabulary import min_ctc_frames
from accel_asr.models.ctc import export, head, language_adapters
from accel_asr.models.ctc.fitting import fit_vocabulary
from accel_asr.models.ctc.network import Network
from accel_asr.models.ctc.options import CtcDecoding, CtcOptions
from accel_asr.models.ctc.sherpa_export import SHERPA_EXPORTER
from accel_asr.models.ctc.vocabulary import Vocabulary
from accel_asr.models.deployment.exporter import RuntimeExporter
from accel_asr.models.family import StreamingExporter
from accel_asr.models.key_rules import VOCABULARY_IS_INHERITED, Rule, RunFacts
from accel_asr.models.pretrained import ctc_models
from accel_asr.models.pretrained.building import build_for_training, build_without_weights
from accel_asr.models.pretrained.description import Description, description_file
from accel_asr.models.pretrained.encoder_inputs import EncoderCollator, EncoderRunner
from accel_asr.models.pretrained.family import PretrainedFamily
from accel_asr.models.pretrained.options import parse_names, uses_lora
from accel_asr.models.pretrained.tokens import pad_rows
from accel_asr.models.pretrained.vocabulary_checks import check_inherited_vocabulary, unknown_characters_problem
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_fine_tuning, suggest_max_seconds
from accel_asr.models.transcript import Transcript
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.models.weights.tensors import allocate
from accel_asr.utils.patterns import matches
from accel_asr.utils.text import format_count, format_list

MODEL_FILE = description_file("pretrained")
VOCABULARY_FILE = "vocabulary.zip"

_DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_MAX_LISTED_CHARACTERS = 12


class CtcFamily(PretrainedFamily):
    """A pretrained encoder with a CTC head."""

    Options = CtcOptions
    Decode = CtcDecoding
    adaptable_parts = ("encoder",)
    decoding_options = ("language",)
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {VOCABULARY_FILE: head.HEAD_NAMES, MODEL_FILE: ("encoder",)}
    exporters: ClassVar[Mapping[str, StreamingExporter | RuntimeExporter]] = {
        "hf": StreamingExporter(export.write_hf),
        "peft": StreamingExporter(export.write_peft),
        "sherpa-onnx": SHERPA_EXPORTER,
    }
    options: CtcOptions

    # These are set by `restore`.
    vocabulary: Vocabulary
    config: Any  # the pretrained model's config, changed to fit the vocabulary
    extractor: Any  # transformers' feature extractor
    collator: EncoderCollator

    # ---- The job's keys

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        # The numbers are rules of thumb. LoRA trains only small adapters, which usually take a higher learning rate.
        return super().defaults(model) | {
            "data.batch_seconds": 30.0,
            "optim.lr": 5e-4 if uses_lora(model) else 1e-4,
            # Frozen tensors never change, so checkpoints leave them out. LoRA freezes the encoder.
            "checkpoint.exclude": ["encoder"] if uses_lora(model) else parse_names(model.get("freeze")),
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        yield from super().training_key_rules(job, facts)
        is_frozen = any(matches(pattern, "encoder.feature_extractor") for pattern in self.options.freeze)
        yield Rule("model.train_feature_encoder", is_frozen, "since model.freeze covers it")
        if facts is not None:
            reads_samples = hasattr(self.config, "conv_dim")  # the widths of the convolutions over the samples
            yield Rule("model.train_feature_encoder", not reads_samples, "since the model reads features, not samples")
            is_inherited = VOCABULARY_FILE in facts.inherited_assets
            yield Rule("model.vocabulary model.text_case", is_inherited, VOCABULARY_IS_INHERITED)

    def notes(self) -> list[str]:
        layout = self.vocabulary.head
        summary = f"vocabulary: {format_count(layout.rows, 'token')}, "
        summary += "the model's own" if layout.pretrained_rows else "new"
        if layout.added_characters:
            summary += f", and {format_list(map(repr, layout.added_characters), _MAX_LISTED_CHARACTERS)}"
        if self.vocabulary.case != "keep":
            summary += f"; transcripts are read in {self.vocabulary.case} case"
        notes = [summary]
        if language := self.descriptions["pretrained"].metadata.get(language_adapters.LANGUAGE):
            notes.append(f"language adapter: {language}; model.language chooses it")
        if self.options.lora and self.options.train_feature_encoder:
            notes.append("model.train_feature_encoder has no effect: model.lora freezes the whole encoder")
        return notes

    # ---- Assets

    def read_description(self, key: str) -> Description:
        source = self.source(key)
        folder = source.folder()
        return ctc_models.complete_description(Description.read_config(source, folder), source, folder)

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        description = self.find_description("pretrained", kept)
        self.descriptions["pretrained"] = description  # so that the other files are read from the same hub revision
        if MODEL_FILE not in kept:
            source = self.source("pretrained")
            description = language_adapters.choose_adapter(description, source, self.options, corpus.sample())
        assets = {MODEL_FILE: description.to_bytes()}
        if VOCABULARY_FILE in kept:  # the run inherits the vocabulary of `model.init_from`
            check_inherited_vocabulary(self.options.vocabulary, head.vocabulary_layers(description.config))
            return assets
        # A command that only decodes passes an empty corpus.
        text = " ".join(utterance.target for utterance in corpus.sample()) if len(corpus) else None
        vocabulary = fit_vocabulary(self.source("pretrained"), description, self.options, text)
        return {**assets, VOCABULARY_FILE: vocabulary.to_bytes()}

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        description = self.descriptions["pretrained"]
        language_adapters.check_requested_language(description, self.options.language)
        self.vocabulary = Vocabulary.from_bytes(assets[VOCABULARY_FILE])
        self.extractor = description.extractor
        self.config = copy.deepcopy(description.config)
        head.resize_config(self.config, self.vocabulary.head)
        if self.vocabulary.head.pretrained_rows:
            language_adapters.record_in_config(self.config, description)
        self.collator = EncoderCollator(build_without_weights(ctc_models.AUTO_CLASS, self.config), self.extractor)
        self.sample_rate = self.collator.sample_rate

    # ---- The network

    def build(self) -> Network:
        head.check_frozen_layers(self.config, self.vocabulary.head, self.options)
        hf_model = build_for_training(ctc_models.AUTO_CLASS, self.config, self.options)
        ctc_models.freeze_untrained_parameters(hf_model, self.options.train_feature_encoder)
        ctc_models.skip_block_padding(hf_model)
        network = Network(
            hf_model, EncoderRunner(self.config, self.extractor, self.collator.frame_seconds, self.augment)
        )
        for parameter in network.ctc.parameters():
            allocate(parameter)
        network.ctc.reset_parameters()  # a head for a new vocabulary gets no pretrained weights
        self.apply_lora(network, frozen_parts=["encoder"])
        if not self.vocabulary.head.is_pretrained:  # a head that the encoder shares has just been frozen with it
            network.ctc.requires_grad_(True)
        return network

    def read_weights(self, key: str) -> Iterator[tuple[str, LazyTensor]]:
        source = self.source(key)
        description = self.descriptions[key]
        stored = ctc_models.open_model(source, self.options.allow_pickle)
        stored = language_adapters.with_adapter(stored, description, source)
        weights = dict(ctc_models.encoder_tensors(stored))
        weights.update(stored.pretrained_tensors({"ctc": ctc_models.find_parts(stored.model).head}))
        if self.vocabulary.head.pretrained_rows and "ctc.weight" not in weights:
            raise UserError(f'{source} lacks the weights of its CTC head. Set model.vocabulary = "new".')
        yield from head.resize_weights(weights, self.vocabulary.head, description.config.pad_token_id).items()

    def new_token_entries(self) -> dict[str, NewEntries]:
        return head.find_new_entries(self.vocabulary.head)

    # ---- Micro-batches and decoding

    def check(self, corpus: Corpus) -> None:
        description = self.descriptions["pretrained"]
        follows_rows = not self.options.language and self.options.vocabulary != "new"
        if language_adapters.LANGUAGE in description.metadata and follows_rows:
            language_adapters.check_row_languages(description, corpus.sample())

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        frames = self.collator.count_frames(round(seconds * self.sample_rate))
        needed_frames = min_ctc_frames(self.vocabulary.encode(utterance.target))
        if frames < needed_frames:
            detail = f"{format_count(frames, 'frame')}, needs {needed_frames}"
            return Problem("too short for CTC to align the text", detail)
        return unknown_characters_problem(self.options.vocabulary, self.vocabulary.unknown_characters(utterance.target))

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        labels = [self.vocabulary.encode(utterance.target) for utterance in utterances]
        return {
            **self.collator.collate(waves),
            # The extra column keeps the tensor from being empty when no row has any text.
            "labels": pad_rows([[*label, 0] for label in labels], 0),
            "label_lengths": [len(label) for label in labels],
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    def count(self, inputs: Inputs) -> int:
        """Counts the tokens, plus one for each utterance so that an utterance without text counts too."""
        return sum(inputs["label_lengths"]) + len(inputs["label_lengths"])

    @property
    def methods(self) -> tuple[str, ...]:
        return ("greedy", "beam")  # without hotwords or a language model, a beam hardly changes the text

    @property
    def biased_methods(self) -> tuple[str, ...]:
        return ("beam",)

    @property
    def token_texts(self) -> TokenTexts:
        return self.vocabulary.token_texts

    def decode(self, model: Network, inputs: Inputs, settings: CtcDecoding) -> list[str]:
        inputs["log_probs"] = model.log_probs(**inputs)  # the validation loss reuses them
        return list(map(self.vocabulary.detokenize, self._search(inputs["log_probs"], inputs["frames"], settings)))

    def _search(self, log_probs: Tensor, frames: Sequence[int], settings: CtcDecoding) -> list[Tokens]:
        if settings.method != "beam":
            return ctc_greedy(log_probs, frames, self.vocabulary.head.blank)
        return ctc_beam(log_probs, frames, settings.beam, load_bias(settings, self.token_texts))

    @property
    def has_word_times(self) -> bool:
        return True

    def decode_with_words(self, model: Network, inputs: Inputs, settings: CtcDecoding) -> list[Transcript]:
        log_probs = model.log_probs(**inputs)
        return self._align(log_probs, self._search(log_probs, inputs["frames"], settings), inputs)

    def align(self, model: Network, inputs: Inputs) -> list[Transcript]:
        rows = zip(inputs["labels"].tolist(), inputs["label_lengths"], strict=True)
        return self._align(model.log_probs(**inputs), [label[:length] for label, length in rows], inputs)

    def _align(self, log_probs: Tensor, token_rows: Sequence[Sequence[int]], inputs: Inputs) -> list[Transcript]:
        vocabulary = self.vocabulary
        aligner = CtcAligner(
            vocabulary.head.blank, vocabulary.detokenize, self.collator.frame_seconds, space=vocabulary.word_delimiter
        )
        rows = zip(log_probs, inputs["frames"], token_rows, inputs["seconds"], strict=True)
        return [
            aligner.align(row_log_probs[:frames], vocabulary.text_tokens(tokens), seconds)
            for row_log_probs, frames, tokens, seconds in rows
        ]

"""The `transducer` family: fine-tuning the Parakeet models of transformers, with the RNN-T or the TDT loss.

A family is the code for one kind of model, and `Family` in `models/family.py` documents its methods. A job is the TOML
file that configures a run.

Each checkpoint stores two assets, which are files that `fit` makes when the run begins. One is the pretrained model's
description, with its config and its feature extractor. The other is the vocabulary.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import transformers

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
from accel_asr.models.deployment.exporter import RuntimeExporter
from accel_asr.models.family import StreamingExporter
from accel_asr.models.key_rules import VOCABULARY_IS_INHERITED, Rule, RunFacts
from accel_asr.models.pretrained.building import build_for_training, build_without_weights
from accel_asr.models.pretrained.description import Description, description_file
from accel_asr.models.pretrained.encoder_inputs import EncoderCollator, EncoderRunner
from accel_asr.models.pretrained.family import PretrainedFamily
from accel_asr.models.pretrained.options import parse_names, uses_lora
from accel_asr.models.pretrained.stored_model import StoredModel
from accel_asr.models.pretrained.text_case import describe_case
from accel_asr.models.pretrained.tokens import pad_rows
from accel_asr.models.pretrained.vocabulary_checks import check_inherited_vocabulary, unknown_characters_problem
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_fine_tuning, suggest_max_seconds
from accel_asr.models.transcript import Transcript
from accel_asr.models.transducer import export, resizing
from accel_asr.models.transducer.beam_search import beam_search
from accel_asr.models.transducer.fitting import fit_vocabulary
from accel_asr.models.transducer.greedy_search import greedy_search
from accel_asr.models.transducer.network import PARTS, Network, durations_of
from accel_asr.models.transducer.options import TransducerDecoding, TransducerOptions
from accel_asr.models.transducer.sherpa_export import SHERPA_EXPORTER
from accel_asr.models.transducer.vocabulary import Vocabulary
from accel_asr.models.transducer.word_times import align_labels, to_transcript
from accel_asr.models.weights.lazy import LazyTensor, LazyTensors
from accel_asr.utils.patterns import matches
from accel_asr.utils.text import format_count, format_list

MODEL_FILE = description_file("pretrained")
VOCABULARY_FILE = "vocabulary.zip"

# By the config's `model_type`.
AUTO_CLASSES = {"parakeet_tdt": transformers.AutoModelForTDT, "parakeet_rnnt": transformers.AutoModelForRNNT}

_DEFAULT_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
_MAX_LISTED_CHARACTERS = 12


class TransducerFamily(PretrainedFamily):
    """A pretrained encoder, an LSTM decoder over the text so far, and a joint network that combines the two."""

    Options = TransducerOptions
    Decode = TransducerDecoding
    adaptable_parts = ("encoder",)
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {VOCABULARY_FILE: resizing.VOCABULARY_LAYERS}
    exporters: ClassVar[Mapping[str, StreamingExporter | RuntimeExporter]] = {
        "hf": StreamingExporter(export.write_hf),
        "peft": StreamingExporter(export.write_peft),
        "sherpa-onnx": SHERPA_EXPORTER,
    }
    options: TransducerOptions

    # These are set by `restore`.
    vocabulary: Vocabulary
    config: Any  # the pretrained model's config, changed to fit the vocabulary
    extractor: Any  # transformers' feature extractor
    collator: EncoderCollator

    # ---- The job's keys

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        frozen = parse_names(model.get("freeze"))
        if uses_lora(model):
            frozen.append("encoder")
        # The numbers are rules of thumb. LoRA trains only small adapters, which usually take a higher learning rate.
        return super().defaults(model) | {
            "data.batch_seconds": 30.0,
            "optim.lr": 5e-4 if uses_lora(model) else 1e-4,
            "checkpoint.exclude": list(dict.fromkeys(frozen)),  # frozen tensors never change, so they are not saved
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        yield from super().training_key_rules(job, facts)
        if facts is not None:
            is_inherited = VOCABULARY_FILE in facts.inherited_assets
            yield Rule("model.vocabulary model.vocabulary_size model.text_case", is_inherited, VOCABULARY_IS_INHERITED)
            yield Rule("model.vocabulary_size", self.vocabulary.layout.origin != "new", "unless the vocabulary is new")

    def notes(self) -> list[str]:
        layout = self.vocabulary.layout
        summary = f"vocabulary: {format_count(layout.rows, 'token')}, "
        summary += "new" if layout.origin == "new" else "the model's own"
        if layout.origin == "extended":
            summary += f", and {format_list(map(repr, self.vocabulary.added_tokens), _MAX_LISTED_CHARACTERS)}"
        return [summary, *describe_case(self.vocabulary.case)]

    # ---- Assets

    def read_description(self, key: str) -> Description:
        source = self.source(key)
        folder = source.folder()
        description = Description.read_config(source, folder)
        config = description.config
        if config.model_type not in AUTO_CLASSES:
            raise source.wrong_family_error(config.model_type, f"one of {format_list(AUTO_CLASSES)}")
        if not 0 <= config.blank_token_id < config.vocab_size:
            raise UserError(f"{source}: the blank_token_id in its config.json must be below its vocab_size.")
        durations = durations_of(config)
        if durations and (sorted(set(durations)) != list(durations) or durations[:2] != (0, 1)):
            raise UserError(f"{source}: the durations in its config.json must start with 0 and 1, and rise.")
        return replace(description, extractor=source.read_feature_extractor(folder))

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        description = self.find_description("pretrained", kept)
        if description.config.model_type not in AUTO_CLASSES:
            raise UserError(f"model.init_from is a {description.config.model_type} model, not a transducer.")
        self.descriptions["pretrained"] = description  # so that the tokenizer is read from the same hub revision
        assets = {MODEL_FILE: description.to_bytes()}
        if VOCABULARY_FILE in kept:  # the run inherits the vocabulary of `model.init_from`
            check_inherited_vocabulary(self.options.vocabulary, resizing.VOCABULARY_LAYERS)
            return assets
        transcripts = [utterance.target for utterance in corpus.sample()]
        vocabulary = fit_vocabulary(self.source("pretrained"), description.config, self.options, transcripts)
        return {**assets, VOCABULARY_FILE: vocabulary.to_bytes()}

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        description = self.descriptions["pretrained"]
        self.vocabulary = Vocabulary.from_bytes(assets[VOCABULARY_FILE])
        self.extractor = description.extractor
        self.config = copy.deepcopy(description.config)
        self.config.update(resizing.config_changes(self.vocabulary.layout))
        self.collator = EncoderCollator(build_without_weights(self.auto_class, self.config), self.extractor)
        self.sample_rate = self.collator.sample_rate

    # ---- The network

    @property
    def auto_class(self) -> Any:
        """The class of transformers that loads this model."""
        return AUTO_CLASSES[self.config.model_type]

    def build(self) -> Network:
        is_head_frozen = any(matches(pattern, f"{resizing.HEAD}.weight") for pattern in self.options.freeze)
        if is_head_frozen and self.vocabulary.layout.origin != "kept":
            raise UserError(
                f"model.freeze covers {resizing.HEAD}, so the model could never write its new tokens. "
                'Let it train, or set model.vocabulary = "keep".'
            )
        hf_model = build_for_training(self.auto_class, self.config, self.options)
        runner = EncoderRunner(self.config, self.extractor, self.collator.frame_seconds, self.augment)
        return self.apply_lora(Network(hf_model, runner), frozen_parts=["encoder"])

    def read_weights(self, key: str) -> Iterator[tuple[str, LazyTensor]]:
        stored = StoredModel.open(self.source(key), self.auto_class, self.options.allow_pickle)
        weights = dict(stored.pretrained_tensors({name: stored.model.get_submodule(name) for name in PARTS}))
        yield from resizing.resize_weights(weights, self.vocabulary.layout, stored.model.config.vocab_size).items()

    def pretrained_weights(self, pinned_only: bool = False) -> LazyTensors:
        weights = super().pretrained_weights(pinned_only)
        if not pinned_only:
            return weights
        # Another machine may round the rows of new tokens differently, so a run stores them even if they are frozen.
        return weights.select(name for name in weights if not resizing.is_resized(name, self.vocabulary.layout))

    def new_token_entries(self) -> dict[str, NewEntries]:
        return resizing.find_new_entries(self.vocabulary.layout)

    # ---- Micro-batches

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        frames = self.collator.count_frames(round(seconds * self.sample_rate))
        tokens = len(self.vocabulary.encode(utterance.target))
        if tokens > frames * self.config.max_symbols_per_step:
            detail = f"{format_count(tokens, 'token')} in {format_count(frames, 'frame')}"
            return Problem("with more text than the model can write for so little audio", detail)
        return unknown_characters_problem(self.options.vocabulary, self.vocabulary.unknown_characters(utterance.target))

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        labels = [self.vocabulary.encode(utterance.target) for utterance in utterances]
        return {
            **self.collator.collate(waves),
            "labels": pad_rows(labels, self.vocabulary.layout.blank).long(),  # without any text, it would be float
            "label_lengths": [len(label) for label in labels],
            "seconds": [len(wave) / self.sample_rate for wave in waves],
        }

    def count(self, inputs: Inputs) -> int:
        """Counts the tokens, plus one for each utterance so that an utterance without text counts too."""
        return sum(inputs["label_lengths"]) + len(inputs["label_lengths"])

    # ---- Decoding

    @property
    def methods(self) -> tuple[str, ...]:
        return ("greedy", "beam")

    @property
    def biased_methods(self) -> tuple[str, ...]:
        return ("beam",)

    @property
    def token_texts(self) -> TokenTexts:
        return self.vocabulary.token_texts

    def decode(self, model: Network, inputs: Inputs, settings: TransducerDecoding) -> list[Transcript]:
        inputs["encoded"] = model.encode(inputs)  # the validation loss reuses it
        if settings.method == "beam":
            bias = load_bias(settings, self.token_texts)
            rows = beam_search(model, inputs["encoded"], inputs["frames"], settings.beam, bias)
        else:
            rows = greedy_search(model, inputs["encoded"], inputs["frames"])
        return [
            to_transcript(tokens, self.vocabulary.tokenizer, self.collator.frame_seconds, seconds)
            for tokens, seconds in zip(rows, inputs["seconds"], strict=True)
        ]

    @property
    def has_word_times(self) -> bool:
        return True

    def align(self, model: Network, inputs: Inputs) -> list[Transcript]:
        labels = inputs["labels"]
        lengths = (inputs["frames"], inputs["label_lengths"])
        lattices, _, _ = model.joint.score_lattices(model.encode(inputs), model.read_labels(labels), labels, *lengths)
        transcripts = []
        for scores, label, frames, length, seconds in zip(
            lattices, labels.tolist(), *lengths, inputs["seconds"], strict=True
        ):
            tokens = align_labels(scores[:frames, : length + 1], label[:length], model.joint.durations)
            transcripts.append(to_transcript(tokens, self.vocabulary.tokenizer, self.collator.frame_seconds, seconds))
        return transcripts

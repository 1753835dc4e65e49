"""The Conformer as a family."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from rich.filesize import decimal
from torch.nn import functional as F

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.builtin import BuiltinFamily, LateSuggestions
from accel_asr.models.components import features, vocabulary
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.conformer import export, search, suggestions
from accel_asr.models.conformer.encoder import ConformerEncoder, Encoder
from accel_asr.models.conformer.network import PADDING, Network
from accel_asr.models.conformer.options import ConformerOptions, SearchSection
from accel_asr.models.family import Exporter, Family
from accel_asr.models.family_table import import_class
from accel_asr.models.key_rules import VOCABULARY_IS_INHERITED, Rule, RunFacts
from accel_asr.models.suggestions import (
    CommentedKeys,
    InitContext,
)
from accel_asr.utils.text import format_count, format_list

STATISTICS_FILE = "features.json"

_LABEL_STEP = 16
_TOKEN_TENSORS = ("ctc", "decoder.embedding", "decoder.output")
_SIZE_DEFAULTS = {  # padded seconds per micro-batch, peak learning rate
    "tiny": (30.0, 2e-3),
    "small": (100.0, 1.5e-3),
    "base": (200.0, 1e-3),
    "large": (200.0, 5e-4),
}


class ConformerFamily(BuiltinFamily):
    Options, Augment, Decode = ConformerOptions, SpecAugmentSection, SearchSection
    sample_rate = features.SAMPLE_RATE
    resumable_options = ("dropout", "label_smoothing", "intermediate_ctc")
    weight_options = ("heads", "feature_mean")
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        vocabulary.TOKENS_FILE: _TOKEN_TENSORS,
        vocabulary.PIECES_FILE: _TOKEN_TENSORS,
        STATISTICS_FILE: ("encoder",),
    }
    exporters: ClassVar[Mapping[str, Exporter]] = {"onnx": export.write_onnx}
    options: ConformerOptions

    def __init__(self, options: ConformerOptions, augment: SpecAugmentSection) -> None:
        super().__init__(options, augment)
        self.encoder: type[Encoder] = ConformerEncoder
        if options.encoder is not None:
            self.encoder = import_class(options.encoder, Encoder, options.code_dir, "model.encoder")
        self.has_few_shapes = options.encoder is None  # padding may change what a user's encoder computes
        self.margin = round(options.pad_seconds * self.sample_rate)

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        batch_seconds, lr = _SIZE_DEFAULTS.get(str(model.get("size")).lower(), _SIZE_DEFAULTS["tiny"])
        return {"data.batch_seconds": batch_seconds, "optim.lr": lr}

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return super().suggest(context) | suggestions.suggest_model_keys(context)

    @classmethod
    def suggest_after_checks(cls, context: InitContext, fitted_family: Family | None, seed: int) -> LateSuggestions:
        return LateSuggestions({}, suggestions.notes_on_data(context))

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        options = self.options
        has_no_decoder = options.ctc_weight == 1
        no_decoder = "with model.ctc_weight = 1, which builds no decoder"
        yield Rule("model.label_smoothing", has_no_decoder, no_decoder)
        yield Rule("model.decoder_layers", has_no_decoder and options.is_resized("decoder_layers"), no_decoder)
        has_no_convolutions = options.subsampling == 1 and options.encoder is None
        yield Rule(
            "model.subsampling_channels",
            has_no_convolutions and options.is_resized("subsampling_channels"),
            "with model.subsampling = 1",
        )
        if facts is not None:
            is_inherited = vocabulary.TOKENS_FILE in facts.inherited_assets
            yield Rule("model.vocabulary_size", is_inherited, VOCABULARY_IS_INHERITED)

    def decoding_key_rules(self, methods: Collection[str]) -> Iterator[Rule]:
        yield Rule("decode.ctc_weight", "rescore" not in methods, "unless decode.method is rescore")

    @property
    def metrics(self) -> tuple[str, ...]:
        weight = self.options.ctc_weight
        return ("acc", "attention_loss") * (weight < 1) + ("ctc_loss",) * (weight > 0)

    @property
    def methods(self) -> tuple[str, ...]:
        return ("rescore", "beam", "greedy") if 0 < self.options.ctc_weight < 1 else ("beam", "greedy")

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        options, assets = self.options, {}
        if STATISTICS_FILE not in kept:
            assets[STATISTICS_FILE] = features.Statistics.measure(
                features.some_waves(corpus, seed, self.sample_rate), options.mel_bins
            ).to_bytes()
        if vocabulary.TOKENS_FILE in kept:
            self._refuse_another_vocabulary(kept)
            return assets
        if options.vocabulary_file is not None:
            return assets | vocabulary.read_vocabulary(options.vocabulary_file)
        texts = (utterance.target for utterance in corpus.sample())
        return assets | vocabulary.build_vocabulary(texts, options.vocabulary, options.vocabulary_size)

    def _refuse_another_vocabulary(self, kept: Mapping[str, bytes]) -> None:
        file = self.options.vocabulary_file
        if (file is not None and vocabulary.read_vocabulary(file).items() - kept.items()) or (
            self.options.vocabulary != "char" and vocabulary.PIECES_FILE not in kept
        ):
            raise UserError(
                "The job asks for another vocabulary than that of model.init_from. To start the parts that depend "
                f"on it afresh, set model.init_exclude = {json.dumps(_TOKEN_TENSORS)}."
            )

    def restore(self, assets: Mapping[str, bytes]) -> None:
        self.vocabulary = vocabulary.Vocabulary(assets)
        self.statistics = features.Statistics.from_bytes(assets[STATISTICS_FILE])
        if len(self.statistics.mean) != self.options.mel_bins:
            raise UserError(f"model.mel_bins must be {len(self.statistics.mean)}, as in the model it starts from.")

    def _frames(self, samples: int) -> int:
        return max(1, features.frame_count(samples + 2 * self.margin))

    @property
    def _vocabulary_origin(self) -> str:
        if self.options.vocabulary_file is not None:
            return "from model.vocabulary_file"
        built = "built from the training data when the run began"
        return f"from model.init_from, or {built}" if self.options.init_from else f"which was {built}"

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        samples = round(seconds * self.sample_rate)
        if samples < features.WINDOW:
            return Problem("shorter than one 25 ms frame", f"{seconds * 1000:.0f} ms")
        label = self.vocabulary.encode(utterance.target)
        needed = vocabulary.ctc_frames(label)
        frames = self.encoder.output_frames(self._frames(samples), self.options)
        if frames < max(needed * (self.options.ctc_weight > 0), 1):
            return Problem(
                "too short for CTC to align the text (see model.subsampling, model.pad_seconds, model.vocabulary)",
                f"{format_count(frames, 'frame')}, needs {needed}",
            )
        if vocabulary.UNKNOWN in label:
            return Problem(
                f"with characters outside the vocabulary ({self._vocabulary_origin})",
                format_list(f'"{token}"' for token in self.vocabulary.unknown(utterance.target)),
                has_loss=True,
            )
        return None

    def build(self) -> Network:
        if (size := 4 * self.options.least_parameters) > (room := psutil.virtual_memory().total):
            raise UserError(
                f"The model's weights would take over {decimal(size)}, and this machine has {decimal(room)} of memory. "
                "Lower model.width, model.feed_forward, model.layers or model.subsampling_channels."
            )
        return Network(self.options, self.augment, self.encoder(self.options), self.statistics, len(self.vocabulary))

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave]) -> Inputs:
        encoded = [self.vocabulary.encode(utterance.target) for utterance in utterances]
        samples = np.zeros((len(waves), max(features.WINDOW, max(map(len, waves)) + 2 * self.margin)), np.float32)
        labels = np.full((len(waves), max(1, *map(len, encoded))), PADDING, np.int64)
        for row, (wave, label) in enumerate(zip(waves, encoded, strict=True)):
            samples[row, self.margin : self.margin + len(wave)] = wave
            labels[row, : len(label)] = label
        frames = [self._frames(len(wave)) for wave in waves]
        return {
            "waves": torch.from_numpy(samples),
            "frames": torch.tensor(frames),
            "labels": torch.from_numpy(labels),
            "output_frames": [self.encoder.output_frames(count, self.options) for count in frames],
            "label_lengths": [len(label) for label in encoded],
        }

    def widen(self, inputs: Inputs, samples: int) -> Inputs:
        waves, labels = inputs["waves"], inputs["labels"]
        waves = F.pad(waves, (0, max(samples + 2 * self.margin - waves.shape[1], 0)))
        # The decoder adds a boundary, and kernels like multiples of 8.
        return {
            **inputs,
            "waves": waves,
            "labels": F.pad(labels, (0, (-1 - labels.shape[1]) % _LABEL_STEP), value=PADDING),
        }

    def add_rows(self, inputs: Inputs, count: int) -> Inputs:
        """The decoder's length also rises to a power of two, since each length needs a graph of its own."""
        labels = inputs["labels"]
        length = 1 << labels.shape[1].bit_length()  # with the boundary
        return {
            **inputs,
            "spare_rows": count,
            "labels": F.pad(labels, (0, length - 1 - labels.shape[1]), value=PADDING),
        }

    def count(self, inputs: Inputs) -> int:
        """Tokens, and one end mark per utterance, so that silence counts too."""
        return sum(inputs["label_lengths"]) + len(inputs["label_lengths"])

    def decode(self, model: Network, inputs: Inputs, settings: SearchSection) -> list[str]:
        memory, inside = model.encode(inputs["waves"], inputs["frames"])
        greedy = settings.method == "greedy"
        if model.ctc is None:
            assert model.decoder is not None
            found = search.attention_beam(model.decoder, memory, inside, 1 if greedy else settings.beam)
        elif greedy:
            found = search.ctc_greedy(model.ctc_log_probs(memory), inputs["output_frames"])
        else:
            candidates = search.ctc_prefix_beam(model.ctc_log_probs(memory), inputs["output_frames"], settings.beam)
            found = [hypotheses[0][0] for hypotheses in candidates]
            if model.decoder is not None and settings.method == "rescore":
                found = search.rescore(model.decoder, memory, inside, candidates, settings.ctc_weight)
        return [self.vocabulary.decode(tokens) for tokens in found]

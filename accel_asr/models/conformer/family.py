"""`ConformerFamily`, which connects this project's own Conformer to the trainer.

A *family* adapts one type of model to the trainer, and `models/family.py` says what each overridden member is for.
The *job* is the user's TOML file of settings. This family's *assets*, the small files that every checkpoint stores, are
its vocabulary, the settings of its features, and the statistics that normalise them.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import psutil
import torch
from rich.filesize import decimal
from torch.nn import functional as F

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs, PaddedWaves
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.models.biasing.bias import load_bias
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.builtin import BuiltinFamily, LateSuggestions
from accel_asr.models.components import ctc_search, features, vocabulary
from accel_asr.models.components.ctc_alignment import CtcAligner
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.conformer import export, search, suggestions
from accel_asr.models.conformer.encoder import ConformerEncoder, Encoder
from accel_asr.models.conformer.network import PADDING, Lengths, Network
from accel_asr.models.conformer.options import ConformerOptions, SearchSection, read_size_name
from accel_asr.models.family import Family
from accel_asr.models.key_rules import VOCABULARY_IS_INHERITED, Rule, RunFacts
from accel_asr.models.registry import import_class
from accel_asr.models.suggestions import CommentedKeys, InitContext
from accel_asr.models.transcript import Transcript
from accel_asr.utils.text import format_count, format_list

STATISTICS_FILE = "features.json"
FEATURE_SETTINGS_FILE = "filter-bank.json"

_VOCABULARY_TENSORS = ("ctc", "decoder.embedding", "decoder.output")  # these have one row for each token
_DECODER_LENGTH_MULTIPLE = 16  # GPU kernels are fastest on multiples of 8, and 16 gives fewer distinct shapes
_FP32_BYTES = 4


class _TrainingDefaults(NamedTuple):
    batch_seconds: float
    lr: float


# Rules of thumb: a larger model gets a lower learning rate and, up to a point, larger batches.
_DEFAULTS_BY_SIZE = {
    "tiny": _TrainingDefaults(batch_seconds=30.0, lr=2e-3),
    "small": _TrainingDefaults(batch_seconds=100.0, lr=1.5e-3),
    "base": _TrainingDefaults(batch_seconds=200.0, lr=1e-3),
    "large": _TrainingDefaults(batch_seconds=200.0, lr=5e-4),
}


class ConformerFamily(BuiltinFamily):
    """Trains a Conformer, or a user's own encoder in its place, with CTC, an attention decoder, or both."""

    Options = ConformerOptions
    Augment = SpecAugmentSection
    Decode = SearchSection
    sample_rate = features.SAMPLE_RATE
    resumable_options = ("dropout", "fast_dropout", "label_smoothing", "intermediate_ctc", "ctc_consistency")
    weight_options = ("heads", "feature_mean")
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        vocabulary.TOKENS_FILE: _VOCABULARY_TENSORS,
        vocabulary.PIECES_FILE: _VOCABULARY_TENSORS,
        STATISTICS_FILE: ("encoder",),
        FEATURE_SETTINGS_FILE: ("encoder",),
    }
    exporters = export.EXPORTERS
    options: ConformerOptions

    def __init__(self, options: ConformerOptions, augment: SpecAugmentSection) -> None:
        super().__init__(options, augment)
        self.encoder_class: type[Encoder] = ConformerEncoder
        if options.encoder is not None:
            self.encoder_class = import_class(options.encoder, Encoder, options.code_dir, "model.encoder")
        # This lets the trainer pad batches to a few fixed shapes with `widen`. A user's encoder is not padded so, since
        # the extra padding might change what it computes.
        self.has_few_shapes = options.encoder is None

    # ---- The job's keys

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        defaults = _DEFAULTS_BY_SIZE[read_size_name(model)]
        return {"data.batch_seconds": defaults.batch_seconds, "optim.lr": defaults.lr}

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return super().suggest(context) | suggestions.suggest_model_keys(context)

    @classmethod
    def suggest_after_checks(cls, context: InitContext, fitted_family: Family | None, seed: int) -> LateSuggestions:
        return LateSuggestions({}, suggestions.notes_on_data(context))

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        """Yields rules that warn of job keys with no effect. Each has the keys, its condition, and the reason to give.

        `model.size` gives every dimension a value. So a dimension gets a warning only if it differs (`is_resized`).
        """
        options = self.options
        has_no_decoder = options.ctc_weight == 1
        no_decoder = "with model.ctc_weight = 1, which builds no decoder"
        yield Rule("model.label_smoothing", has_no_decoder, no_decoder)
        yield Rule("model.decoder_layers", has_no_decoder and options.is_resized("decoder_layers"), no_decoder)
        has_no_attention = has_no_decoder and not options.attention and options.encoder is None
        yield Rule(
            "model.heads", has_no_attention and options.is_resized("heads"), "without model.attention and a decoder"
        )
        # A user's own encoder may read `subsampling_channels` whatever the subsampling is.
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

    # ---- Assets

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns the features' settings and statistics, and the vocabulary, as assets.

        `kept` holds the assets that come from the checkpoint in `model.init_from`. They are neither made nor returned.
        """
        options = self.options
        assets = self._choose_feature_settings(kept)
        if STATISTICS_FILE not in kept:
            settings = _read_feature_settings(assets)
            waves = features.load_sample_waves(corpus, seed, self.sample_rate)
            assets[STATISTICS_FILE] = features.Statistics.measure(waves, options.mel_bins, settings).to_bytes()
        if vocabulary.TOKENS_FILE in kept:
            self._check_inherited_vocabulary(kept)
        elif options.vocabulary_file is not None:
            assets |= vocabulary.read_vocabulary(options.vocabulary_file)
        else:
            texts = (utterance.target for utterance in corpus.sample())
            assets |= vocabulary.build_vocabulary(texts, options.vocabulary, options.vocabulary_size)
        return assets

    def _choose_feature_settings(self, inherited: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns the asset with the settings, or nothing if the features are inherited or Hamming's."""
        kind = self.options.features
        if kind == "hamming" and FEATURE_SETTINGS_FILE in inherited:
            raise UserError('model.features is "hamming", but model.init_from has the features of sherpa-onnx.')
        if kind == "sherpa-onnx" or (kind == "auto" and STATISTICS_FILE not in inherited):
            return {FEATURE_SETTINGS_FILE: features.SHERPA_FEATURES.to_bytes()}
        return {}

    def _check_inherited_vocabulary(self, inherited: Mapping[str, bytes]) -> None:
        """Raises `UserError` if the job asks for another vocabulary than the one of `model.init_from`."""
        if self.options.vocabulary_file is not None:
            wanted = vocabulary.read_vocabulary(self.options.vocabulary_file)
            conflicts = any(inherited.get(name) != content for name, content in wanted.items())
        else:
            # "char" is the default, so it is not taken as a request: it accepts inherited subwords too.
            conflicts = self.options.vocabulary != "char" and vocabulary.PIECES_FILE not in inherited
        if conflicts:
            raise UserError(
                "The job asks for another vocabulary than that of model.init_from. To start the parts that depend "
                f"on it afresh, set model.init_exclude = {json.dumps(_VOCABULARY_TENSORS)}."
            )

    def restore(self, assets: Mapping[str, bytes]) -> None:
        self.vocabulary = vocabulary.Vocabulary(assets)
        self.statistics = features.Statistics.from_bytes(assets[STATISTICS_FILE])
        if len(self.statistics.mean) != self.options.mel_bins:
            raise UserError(f"model.mel_bins must be {len(self.statistics.mean)}, as in the model it starts from.")
        self.feature_settings = _read_feature_settings(assets)
        unit = features.HOP_SAMPLES if self.feature_settings.pads_whole_frames else 1
        self.pad_samples = round(self.options.pad_seconds * self.sample_rate / unit) * unit  # at each end of a wave

    # ---- The data that the model takes

    def _count_frames(self, samples: int) -> int:
        """Returns the number of feature frames of a wave, with its silence at both ends. It is at least 1."""
        return max(1, features.frame_count(samples + 2 * self.pad_samples))

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        """Returns why training must leave the utterance out, or None if it can be trained on."""
        samples = round(seconds * self.sample_rate)
        if samples < features.FRAME_SAMPLES:
            return Problem("shorter than one 25 ms frame", f"{seconds * 1000:.0f} ms")
        label = self.vocabulary.encode(utterance.target)
        needed_frames = vocabulary.min_ctc_frames(label)
        # Attention needs one frame, even for an empty transcript. Only CTC needs more for a longer one.
        min_frames = max(needed_frames, 1) if self.options.ctc_weight > 0 else 1
        frames = self.encoder_class.output_frames(self._count_frames(samples), self.options)
        if frames < min_frames:
            return Problem(
                "too short for CTC to align the text (see model.subsampling, model.pad_seconds, model.vocabulary)",
                f"{format_count(frames, 'frame')}, needs {needed_frames}",
            )
        if vocabulary.UNKNOWN in label:
            return Problem(
                f"with characters outside the vocabulary ({self._describe_vocabulary_source()})",
                format_list(f'"{token}"' for token in self.vocabulary.find_unknown(utterance.target)),
                has_loss=True,  # validation can still compute its loss, with <unk> in the label
            )
        return None

    def _describe_vocabulary_source(self) -> str:
        if self.options.vocabulary_file is not None:
            return "from model.vocabulary_file"
        if self.options.init_from:
            return "from model.init_from, or built from the training data when the run began"
        return "which was built from the training data when the run began"

    # ---- The network and its inputs

    def build(self) -> Network:
        # A mistyped dimension could fill the memory until the process is killed, so it is refused before allocating.
        weight_bytes = _FP32_BYTES * self.options.min_parameter_count
        memory_bytes = psutil.virtual_memory().total
        if weight_bytes > memory_bytes:
            raise UserError(
                f"The model's weights would take over {decimal(weight_bytes)}, and this machine has "
                f"{decimal(memory_bytes)} of memory. "
                "Lower model.width, model.feed_forward, model.layers or model.subsampling_channels."
            )
        encoder = self.encoder_class(self.options)
        utterance_mean = self.options.feature_mean == "utterance"
        feature_layer = features.Features(self.statistics, self.feature_settings, utterance_mean, self.pad_samples)
        return Network(self.options, self.augment, encoder, feature_layer, len(self.vocabulary))

    @property
    def metrics(self) -> tuple[str, ...]:
        names = []
        if self.options.ctc_weight < 1:
            names += ["acc", "attention_loss"]
        if self.options.ctc_weight > 0:
            names.append("ctc_loss")
        return tuple(names)

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave]) -> Inputs:
        """Returns the arguments of `Network.forward`. The batch has at least one frame and one column of labels."""
        labels = [self.vocabulary.encode(utterance.target) for utterance in utterances]
        label_lengths = [len(label) for label in labels]
        batch_samples = max(len(wave) for wave in waves) + 2 * self.pad_samples
        padded_waves = np.zeros((len(waves), max(batch_samples, features.FRAME_SAMPLES)), np.float32)
        padded_labels = np.full((len(waves), max(1, *label_lengths)), PADDING, np.int64)
        for row, (wave, label) in enumerate(zip(waves, labels, strict=True)):
            padded_waves[row, self.pad_samples : self.pad_samples + len(wave)] = wave
            padded_labels[row, : len(label)] = label
        frames = [self._count_frames(len(wave)) for wave in waves]
        output_frames = [self.encoder_class.output_frames(count, self.options) for count in frames]
        return {
            "waves": torch.from_numpy(padded_waves),
            "frames": torch.tensor(frames),
            "labels": torch.from_numpy(padded_labels),
            "lengths": Lengths(output_frames, label_lengths),
        }

    @property
    def padded_waves(self) -> PaddedWaves:
        return PaddedWaves("waves", self.pad_samples)

    def count(self, inputs: Inputs) -> int:
        """Returns the number of targets that the batch's loss is summed over."""
        return inputs["lengths"].count_targets()

    def widen(self, inputs: Inputs, samples: int) -> Inputs:
        """Pads the waves as if the longest had `samples` samples, and the decoder's length to a multiple of 16."""
        missing_samples = max(samples + 2 * self.pad_samples - inputs["waves"].shape[1], 0)
        decoder_length = inputs["labels"].shape[1] + 1  # the decoder's input has a start token before the label
        missing_tokens = -decoder_length % _DECODER_LENGTH_MULTIPLE
        return {
            **inputs,
            "waves": F.pad(inputs["waves"], (0, missing_samples)),
            "labels": F.pad(inputs["labels"], (0, missing_tokens), value=PADDING),
        }

    def add_rows(self, inputs: Inputs, count: int) -> Inputs:
        """Asks the network for `count` empty rows, and pads the decoder's length to a power of two.

        The trainer adds rows to reach a batch size for which it has recorded a CUDA graph. Each decoder length also
        needs a graph of its own, so there must be few lengths.
        """
        label_length = inputs["labels"].shape[1]
        decoder_length = 1 << label_length.bit_length()  # the smallest power of two with room for the start token
        labels = F.pad(inputs["labels"], (0, decoder_length - 1 - label_length), value=PADDING)
        return {**inputs, "spare_rows": count, "labels": labels}

    # ---- Decoding

    @property
    def methods(self) -> tuple[str, ...]:
        has_ctc_and_decoder = 0 < self.options.ctc_weight < 1
        return ("rescore", "beam", "greedy") if has_ctc_and_decoder else ("beam", "greedy")

    @property
    def biased_methods(self) -> tuple[str, ...]:
        return tuple(method for method in self.methods if method != "greedy" and self.options.ctc_weight > 0)

    @property
    def token_texts(self) -> TokenTexts:
        return self.vocabulary.token_texts

    def decode(self, model: Network, inputs: Inputs, settings: SearchSection) -> list[str]:
        encoded, frame_mask = model.encode(inputs["waves"], inputs["frames"])
        return list(map(self.vocabulary.decode, self._search(model, encoded, frame_mask, inputs, settings)))

    def _search(
        self, model: Network, encoded: torch.Tensor, frame_mask: torch.Tensor, inputs: Inputs, settings: SearchSection
    ) -> list[ctc_search.Tokens]:
        """Returns each row's best tokens. `greedy` and `beam` use the CTC head or, without one, the decoder."""
        if model.ctc is None:
            assert model.decoder is not None
            beam = 1 if settings.method == "greedy" else settings.beam
            return search.attention_beam(model.decoder, encoded, frame_mask, beam)

        log_probs = model.ctc_log_probs(encoded)
        output_frames = inputs["lengths"].output_frames
        if settings.method == "greedy":
            return ctc_search.ctc_greedy(log_probs, output_frames, vocabulary.BLANK)
        bias = load_bias(settings, self.token_texts)
        candidates = ctc_search.ctc_prefix_beam(log_probs, output_frames, settings.beam, bias)
        del log_probs  # rescoring needs the memory for its own logits
        if model.decoder is not None and settings.method == "rescore":
            return search.rescore(model.decoder, encoded, frame_mask, candidates, settings.ctc_weight)
        return [hypotheses[0].tokens for hypotheses in candidates]

    @property
    def has_word_times(self) -> bool:
        return self.options.ctc_weight > 0

    def decode_with_words(self, model: Network, inputs: Inputs, settings: SearchSection) -> list[Transcript]:
        encoded, frame_mask = model.encode(inputs["waves"], inputs["frames"])
        return self._align(model, encoded, self._search(model, encoded, frame_mask, inputs, settings), inputs)

    def align(self, model: Network, inputs: Inputs) -> list[Transcript]:
        encoded, _ = model.encode(inputs["waves"], inputs["frames"])
        rows = zip(inputs["labels"].tolist(), inputs["lengths"].labels, strict=True)
        labels = [[token for token in label[:length] if token != vocabulary.UNKNOWN] for label, length in rows]
        return self._align(model, encoded, labels, inputs)

    def _align(
        self, model: Network, encoded: torch.Tensor, token_rows: Sequence[Sequence[int]], inputs: Inputs
    ) -> list[Transcript]:
        hop_seconds = features.HOP_SAMPLES / self.sample_rate
        pad_seconds = self.pad_samples / self.sample_rate
        aligner = CtcAligner(
            vocabulary.BLANK, self.vocabulary.decode, self.options.subsampling * hop_seconds, -pad_seconds
        )
        log_probs = model.ctc_log_probs(encoded)
        transcripts = []
        for row, input_frames in enumerate(inputs["frames"].tolist()):
            seconds = max(input_frames * hop_seconds - 2 * pad_seconds, 0.0)
            frames = inputs["lengths"].output_frames[row]
            transcripts.append(aligner.align(log_probs[row, :frames], token_rows[row], seconds))
        return transcripts


def _read_feature_settings(assets: Mapping[str, bytes]) -> features.FeatureSettings:
    if FEATURE_SETTINGS_FILE in assets:
        return features.FeatureSettings.from_bytes(assets[FEATURE_SETTINGS_FILE])
    return features.HAMMING_FEATURES

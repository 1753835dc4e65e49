"""Exports a Conformer's encoder and CTC head to ONNX, for ONNX Runtime or for sherpa-onnx.

For ONNX Runtime, the graph computes the features from samples. sherpa-onnx computes them itself.
The attention decoder is not exported.
"""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.errors import UserError
from accel_asr.models.components import features, vocabulary
from accel_asr.models.conformer.network import Network
from accel_asr.models.deployment import sherpa
from accel_asr.models.deployment.exporter import Deployment, RuntimeExporter
from accel_asr.models.deployment.int8 import quantize_graphs
from accel_asr.models.deployment.onnx_graph import Graph, make_noise, require_onnx, write_graph
from accel_asr.models.weights.lazy import UnreadWeights
from accel_asr.models.weights.tensors import fill

if TYPE_CHECKING:
    from accel_asr.models.conformer.family import ConformerFamily

_ONNX_FILE = "model.onnx"
# The lengths of the rows of three batches of noise, in samples. They are arbitrary, but give each batch another shape.
_EXAMPLE_SAMPLES = [(16_000, 12_345), (3_000,), (40_000, 7_777, 21_000)]

# The card's code decodes greedily. It keeps only ids above 2, because 0 to 2 are the special tokens <blank>, <unk> and
# <sos/eos>. "▁" is SentencePiece's mark for the start of a word.
_LOAD_CODE = """\
import itertools, json, pathlib, numpy, onnxruntime

session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
tokens = json.loads(pathlib.Path(folder, "vocabulary.json").read_bytes())
"""
_TRANSCRIBE_CODE = """\
# A batch is padded with zeros, and `lengths` holds the samples of each row.
log_probs, frames = session.run(None, {"waves": wave[None], "lengths": numpy.array([len(wave)])})
best = [token for token, _ in itertools.groupby(log_probs[0, : frames[0]].argmax(-1))]
text = "".join(tokens[token] for token in best if token > 2).replace("▁", " ")  # 0 is the blank; 1 and 2 are no text
"""


class _FromSamples(nn.Module):
    """The graph for ONNX Runtime. It adds silence and counts frames, as `ConformerFamily.collate` does in training."""

    def __init__(self, network: Network, pad_samples: int) -> None:
        super().__init__()
        self.network = network
        self.pad_samples = pad_samples

    def forward(self, waves: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (batch, frames, vocabulary size) log-probabilities, and each row's number of frames.

        `waves` is (batch, samples), and `lengths` has each row's number of samples.
        """
        padded_lengths = lengths + 2 * self.pad_samples
        frames = ((padded_lengths - features.FRAME_SAMPLES) // features.HOP_SAMPLES + 1).clamp_min(1)
        # The filter bank fails on a wave that is shorter than one frame, so a frame's worth of zeros is appended.
        waves = F.pad(waves, (self.pad_samples, self.pad_samples + features.FRAME_SAMPLES))
        encoded, frame_mask = self.network.encode(waves, frames)
        return self.network.ctc_log_probs(encoded), frame_mask.sum(1)


class _FromSherpaFeatures(nn.Module):
    """The graph for sherpa-onnx, which runs it as a Zipformer CTC model. That type has the runtime's own features."""

    def __init__(self, network: Network, text_only: sherpa.TextOnly) -> None:
        super().__init__()
        self.network = network
        self.text_only = text_only

    def forward(self, log_mel: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Maps (batch, frames, bins) features and each row's length to what `_FromSamples` returns."""
        network = self.network
        silent_frames = network.features.silent_frames
        log_mel = log_mel + math.log(features.PCM_SCALE**2)  # the runtime's waves lie between -1 and 1
        # Our features lack the runtime's first and last frame. `normalize` fills the padding with silence.
        log_mel = F.pad(log_mel, (0, 0, silent_frames, silent_frames + 2))[:, 1:]
        frames = (frames - 2 + 2 * silent_frames).clamp_min(1)
        encoded = network.encoder(network.features.normalize(log_mel, frames), frames)
        return self.text_only(network.ctc_log_probs(encoded)), network.encoder.output_frames(frames, network.options)


def _require_ctc(family: "ConformerFamily", format_name: str) -> None:
    if family.options.ctc_weight == 0:
        raise UserError(f"The {format_name} format holds the CTC path, and this model has none (model.ctc_weight = 0).")


def _require_for_onnx(family: "ConformerFamily") -> None:
    _require_ctc(family, "onnx")
    require_onnx("onnx")


def _write_onnx(family: "ConformerFamily", network: Network, weights: UnreadWeights, folder: Path) -> Deployment:
    fill(weights)
    examples = []
    for samples in _EXAMPLE_SAMPLES:
        lengths = torch.tensor(samples)
        waves = make_noise(len(samples), max(samples)) / 10
        examples.append((waves * features.length_mask(lengths, max(samples)), lengths))
    module = _FromSamples(network, family.pad_samples)
    inputs = {"waves": (0, 1), "lengths": (0,)}
    write_graph(Graph(module, inputs, ["log_probs", "frames"], examples), folder / _ONNX_FILE)
    (folder / vocabulary.TOKENS_FILE).write_bytes(family.vocabulary.to_bytes())
    return Deployment(_LOAD_CODE, _TRANSCRIBE_CODE, functools.partial(quantize_graphs, folder))


def _require_for_sherpa(family: "ConformerFamily") -> None:
    _require_ctc(family, sherpa.FORMAT)
    if family.feature_settings != features.SHERPA_FEATURES:
        raise UserError(
            "This Conformer was trained on features with a Hamming window, which sherpa-onnx cannot compute. "
            'Use --format onnx, or tune it for some epochs in a job with model.features = "sherpa-onnx" and '
            "model.init_from."
        )
    sherpa.require_packages()


def _write_sherpa(family: "ConformerFamily", network: Network, weights: UnreadWeights, folder: Path) -> Deployment:
    fill(weights)
    bins = family.options.mel_bins
    examples = []
    for samples in _EXAMPLE_SAMPLES:
        frames = torch.tensor(samples) // features.HOP_SAMPLES
        examples.append((make_noise(len(frames), int(frames.max()), bins) - 8, frames))  # about as loud as speech
    module = _FromSherpaFeatures(network, sherpa.TextOnly(family.token_texts, vocabulary.BLANK))
    metadata = {"model_type": "zipformer2_ctc", "subsampling_factor": family.options.subsampling}
    graph = Graph(module, {"x": (0, 1), "x_lens": (0,)}, ["log_probs", "log_probs_len"], examples, metadata)
    write_graph(graph, folder / _ONNX_FILE)
    sherpa.write_ctc_tokens(folder, family.token_texts, vocabulary.BLANK)
    return sherpa.describe(folder, "from_zipformer_ctc", {"feature_dim": bins})


EXPORTERS = {
    "onnx": RuntimeExporter(_write_onnx, _require_for_onnx),
    sherpa.FORMAT: RuntimeExporter(_write_sherpa, _require_for_sherpa, is_checked=True),
}

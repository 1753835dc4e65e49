"""Exports Parakeet CTC for sherpa-onnx, which runs it as one of NeMo's CTC models."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.errors import UserError
from accel_asr.models.ctc.network import Network
from accel_asr.models.deployment import parakeet, sherpa
from accel_asr.models.deployment.exporter import Deployment, RuntimeExporter
from accel_asr.models.deployment.onnx_graph import Graph, write_graph
from accel_asr.models.pretrained.lora import load_merged
from accel_asr.models.weights.lazy import UnreadWeights

if TYPE_CHECKING:
    from accel_asr.models.ctc.family import CtcFamily


class _CtcModel(nn.Module):
    def __init__(self, family: "CtcFamily", network: Network) -> None:
        super().__init__()
        self.encoder = parakeet.Encoder(network.encoder)
        self.head = network.ctc
        self.text_only = sherpa.TextOnly(family.token_texts, network.blank)
        self.subsampling: int = family.config.encoder_config.subsampling_factor

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor]:
        encoded, output_frames = self.encoder(features, frames)
        log_probs = self.text_only(self.head(encoded).log_softmax(-1))
        return (drop_a_spare_frame(log_probs, output_frames, frames // self.subsampling),)


def drop_a_spare_frame(log_probs: Tensor, frames: Tensor, read_frames: Tensor) -> Tensor:
    """Keeps the runtime from losing a token on the last frame.

    The model rounds its number of `frames` up, and the runtime rounds it down, to `read_frames`. Where they differ, the
    last frame that only repeats the best token of the one before it is dropped, and the later ones move up.
    """
    best = log_probs.argmax(-1)
    positions = torch.arange(log_probs.shape[1])
    is_spare = (best == F.pad(best, (1, 0), value=-1)[:, :-1]) & (positions < frames[:, None])
    last_spare = positions.where(is_spare, -1).amax(1, keepdim=True)
    moves_up = (positions >= last_spare) & (last_spare >= 0) & (read_frames < frames)[:, None]
    return F.pad(log_probs, (0, 0, 0, 1))[:, 1:].where(moves_up[..., None], log_probs)


def _require(family: "CtcFamily") -> None:
    if family.config.model_type != "parakeet_ctc":
        raise UserError(
            "Of the pretrained CTC models, only Parakeet exports to sherpa-onnx, and this is "
            f"{family.config.model_type}. Use --format hf."
        )
    parakeet.require_runtime_features(family.extractor)
    sherpa.require_packages()


def _write(family: "CtcFamily", network: Network, weights: UnreadWeights, folder: Path) -> Deployment:
    load_merged(network, weights)
    bins = family.extractor.feature_size
    metadata = {"model_type": "EncDecCTCModelBPE", "vocab_size": len(family.token_texts)}
    metadata |= parakeet.make_metadata(family.config)
    graph = Graph(_CtcModel(family, network), parakeet.INPUTS, ["log_probs"], parakeet.make_examples(bins), metadata)
    write_graph(graph, folder / "model.onnx")
    sherpa.write_ctc_tokens(folder, family.token_texts, network.blank)
    return sherpa.describe(folder, "from_nemo_ctc", {"feature_dim": bins}, sherpa.ALIGNING_CODE)


SHERPA_EXPORTER = RuntimeExporter(_write, _require, is_checked=True)

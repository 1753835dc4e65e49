"""The Conformer's CTC path for ONNX Runtime, from samples to log-probabilities."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.errors import RunError, UserError, import_extra
from accel_asr.models.components import features, vocabulary
from accel_asr.models.conformer.network import Network

if TYPE_CHECKING:
    from accel_asr.models.conformer.family import ConformerFamily

_FILE = "model.onnx"
_MOST_DIFFERENCE = 0.01  # in a probability

_USAGE = """\
import itertools, json, pathlib, numpy, onnxruntime

session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
tokens = json.loads(pathlib.Path(folder, "vocabulary.json").read_bytes())
# A batch is padded with zeros, and `lengths` holds the samples of each row.
log_probs, frames = session.run(None, {"waves": wave[None], "lengths": numpy.array([len(wave)])})
best = [token for token, _ in itertools.groupby(log_probs[0, : frames[0]].argmax(-1))]
text = "".join(tokens[token] for token in best if token > 2).replace("▁", " ")  # 0 is the blank; 1 and 2 are no text
"""


class _CtcPath(nn.Module):
    def __init__(self, network: Network, margin: int) -> None:
        super().__init__()
        self.network, self.margin = network, margin

    def forward(self, waves: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, samples) and (batch) to (batch, frames, tokens) and (batch)."""
        frames = ((lengths + 2 * self.margin - features.WINDOW) // features.HOP + 1).clamp_min(1)
        encoded, inside = self.network.encode(F.pad(waves, (self.margin, self.margin + features.WINDOW)), frames)
        return self.network.ctc_log_probs(encoded), inside.sum(1)


def _noise(*lengths: int) -> tuple[Tensor, Tensor]:
    waves = torch.randn(len(lengths), max(lengths), generator=torch.Generator().manual_seed(0)) / 10
    return waves * features.length_mask(torch.tensor(lengths), max(lengths)), torch.tensor(lengths)


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def write_onnx(family: "ConformerFamily", model: Network, folder: Path) -> str:
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    if model.ctc is None:
        raise UserError("The onnx format holds the CTC path, and this model has none (model.ctc_weight = 0).")
    path, any_size = _CtcPath(model, family.margin).eval(), torch.export.Dim.DYNAMIC
    try:
        with _without_chatter():
            program = torch.onnx.export(
                path,
                _noise(16_000, 12_345),
                input_names=["waves", "lengths"],
                output_names=["log_probs", "frames"],
                dynamic_shapes=({0: any_size, 1: any_size}, {0: any_size}),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"ONNX cannot express this model: {str(error.__cause__ or error).splitlines()[0]}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(folder / _FILE)

    session = runtime.InferenceSession(folder / _FILE, providers=["CPUExecutionProvider"])
    for waves, lengths in (_noise(3_000), _noise(40_000, 7_777, 21_000)):
        found, _ = session.run(None, {"waves": waves.numpy(), "lengths": lengths.numpy()})
        if not np.allclose(np.exp(found), path(waves, lengths)[0].exp().numpy(), atol=_MOST_DIFFERENCE):
            raise RunError("ONNX Runtime gives other results than the model at another length, so nothing is written.")
    (folder / vocabulary.TOKENS_FILE).write_bytes(family.vocabulary.to_bytes())
    return _USAGE

"""Exports a Conformer to ONNX: its features, encoder and CTC head, from audio samples to log-probabilities.

The attention decoder is not exported.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.errors import RunError, UserError, import_extra
from accel_asr.models.components import features, vocabulary
from accel_asr.models.conformer.network import Network

if TYPE_CHECKING:
    from accel_asr.models.conformer.family import ConformerFamily

logger = logging.getLogger(__name__)

_ONNX_FILE = "model.onnx"
_MAX_PROBABILITY_ERROR = 0.01  # a loose limit, meant to catch a wrong graph and not rounding
# A batch of noise is described by the length of each of its rows, in samples. The model is traced with one such batch,
# and the export is then checked on two others. The numbers are arbitrary, but give each batch another shape.
_TRACED_LENGTHS = (16_000, 12_345)
_CHECKED_LENGTHS = [(3_000,), (40_000, 7_777, 21_000)]

# The usage example that goes, unchanged, into the export's README (its model card). The README tells its reader to
# define `folder`, the export's path, and `wave`, an array of samples. The example then decodes greedily into `text`.
# It keeps only ids above 2, because 0 to 2 are the special tokens <blank>, <unk> and <sos/eos>. "▁" is SentencePiece's
# mark for the start of a word.
_USAGE_CODE = """\
import itertools, json, pathlib, numpy, onnxruntime

session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
tokens = json.loads(pathlib.Path(folder, "vocabulary.json").read_bytes())
# A batch is padded with zeros, and `lengths` holds the samples of each row.
log_probs, frames = session.run(None, {"waves": wave[None], "lengths": numpy.array([len(wave)])})
best = [token for token, _ in itertools.groupby(log_probs[0, : frames[0]].argmax(-1))]
text = "".join(tokens[token] for token in best if token > 2).replace("▁", " ")  # 0 is the blank; 1 and 2 are no text
"""


class _CtcModel(nn.Module):
    """The exported module. It also adds silence and counts frames, as `ConformerFamily.collate` does in training."""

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


@torch.no_grad()
def write_onnx(family: "ConformerFamily", model: Network, folder: Path) -> str:
    """Writes `model.onnx` and `vocabulary.json` into the folder, and returns the example code for the model card.

    `folder` is temporary: the caller moves it to the user's path on success, and deletes it if this raises. So a model
    that is saved here but fails its check leaves nothing written.
    """
    import_extra("onnxscript", "onnx")  # torch's exporter needs it; if it is missing, this says what to install
    onnxruntime = import_extra("onnxruntime", "onnx")
    if model.ctc is None:
        raise UserError("The onnx format holds the CTC path, and this model has none (model.ctc_weight = 0).")
    ctc_model = _CtcModel(model, family.pad_samples).eval()
    _trace_and_save(ctc_model, folder / _ONNX_FILE)
    session = onnxruntime.InferenceSession(folder / _ONNX_FILE, providers=["CPUExecutionProvider"])
    _check_same_output(ctc_model, session)
    (folder / vocabulary.TOKENS_FILE).write_bytes(family.vocabulary.to_bytes())
    return _USAGE_CODE


def _trace_and_save(ctc_model: _CtcModel, path: Path) -> None:
    any_size = torch.export.Dim.DYNAMIC
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                ctc_model,
                _make_noise_batch(_TRACED_LENGTHS),
                input_names=["waves", "lengths"],
                output_names=["log_probs", "frames"],
                dynamic_shapes=({0: any_size, 1: any_size}, {0: any_size}),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        logger.debug("torch.onnx.export failed", exc_info=True)
        cause = str(error.__cause__ or error).splitlines()[0]
        raise RunError(f"ONNX cannot express this model: {cause}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.save(path)


def _check_same_output(ctc_model: _CtcModel, session: Any) -> None:
    """Raises `RunError` unless ONNX Runtime agrees with torch on batches of other shapes than the traced one.

    Tracing can silently fix a length into the graph, above all in a user's own encoder. The file is saved by now, but
    only in a temporary folder that the error discards, so the message can say that nothing is written.
    """
    for row_lengths in _CHECKED_LENGTHS:
        waves, lengths = _make_noise_batch(row_lengths)
        onnx_log_probs, _ = session.run(None, {"waves": waves.numpy(), "lengths": lengths.numpy()})
        torch_log_probs, _ = ctc_model(waves, lengths)
        if not np.allclose(np.exp(onnx_log_probs), torch_log_probs.exp().numpy(), atol=_MAX_PROBABILITY_ERROR):
            raise RunError("ONNX Runtime gives other results than the model at another length, so nothing is written.")


def _make_noise_batch(row_lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Returns zero-padded (batch, samples) waves of noise, and their lengths."""
    lengths = torch.tensor(row_lengths)
    samples = max(row_lengths)
    waves = torch.randn(len(lengths), samples, generator=torch.Generator().manual_seed(0)) / 10
    return waves * features.length_mask(lengths, samples), lengths


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hides the many warnings and log lines of torch's exporter, none of which a user can act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)

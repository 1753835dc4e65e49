"""Traces a module into an ONNX file, and checks that file on inputs of other shapes."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from accel_asr.errors import RunError, import_extra
from accel_asr.utils.terminal import show_progress

logger = logging.getLogger(__name__)

# These loose limits are meant to catch a wrong graph, and not rounding.
_MAX_RELATIVE_ERROR = 0.005  # as a share of an output's largest value
_MAX_PROBABILITY_ERROR = 0.01
# Outputs with these names score the tokens. Their largest values belong to tokens that do not matter, so they are also
# compared as probabilities.
_TOKEN_SCORES = ("log_probs", "logits")
_OPSET = 18  # it is fixed, so that a newer torch does not make the files need a newer runtime


@dataclass(frozen=True)
class Graph:
    """A module that becomes one ONNX file. Its `forward` takes tensors, and returns a tuple of tensors."""

    module: nn.Module
    inputs: Mapping[str, Sequence[int]]  # each input's name, and those of its dimensions that may have any size
    outputs: Sequence[str]
    # Sets of inputs. The first is traced, and must have no size of 1 in a free dimension. The others check the file.
    examples: Sequence[tuple[Tensor, ...]]
    metadata: Mapping[str, object] = field(default_factory=dict)


def require_onnx(extra: str) -> None:
    """Raises `UserError` unless the packages that write and run a graph are installed."""
    import_extra("onnxscript", extra)
    import_extra("onnxruntime", extra)


@torch.no_grad()
def write_graph(graph: Graph, path: Path) -> None:
    """Writes the file. Weights of over 2 GB go beside it, into a file whose name ends in ".data"."""
    show_progress(f"Writing {path.name}")
    graph.module.eval()
    _trace_and_save(graph, path)
    _check_same_output(graph, path)


def _trace_and_save(graph: Graph, path: Path) -> None:
    free_dimensions = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in graph.inputs.values())
    try:
        with silence_libraries():
            program = torch.onnx.export(
                graph.module,
                graph.examples[0],
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=free_dimensions,
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        logger.debug("torch.onnx.export failed", exc_info=True)
        cause = str(error.__cause__ or error).splitlines()[0]
        raise RunError(f"ONNX cannot express this model: {cause}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    program.model.metadata_props.update({name: str(value) for name, value in graph.metadata.items()})
    with silence_libraries():
        program.save(path)


def _check_same_output(graph: Graph, path: Path) -> None:
    """Raises `RunError` unless ONNX Runtime agrees with torch.

    Tracing can silently fix a length into the graph, above all in a user's own encoder. The file is saved by now, but
    only in a temporary folder that the error discards, so the message can say that nothing is written.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for example in graph.examples[1:]:
        feeds = {name: tensor.numpy() for name, tensor in zip(graph.inputs, example, strict=True)}
        try:
            outputs = session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors have no other base class
            raise RunError(f"ONNX Runtime fails at another length, so nothing is written: {error}") from None
        for name, found, wanted in zip(graph.outputs, outputs, graph.module(*example), strict=True):
            if not _is_close(name, torch.from_numpy(found).double(), wanted.double()):
                raise RunError(
                    "ONNX Runtime gives other results than the model at another length, so nothing is written."
                )


def _is_close(name: str, found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    if name in _TOKEN_SCORES and (found.softmax(-1) - wanted.softmax(-1)).abs().max() > _MAX_PROBABILITY_ERROR:
        return False
    largest = float(wanted.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(found, wanted, rtol=0, atol=_MAX_RELATIVE_ERROR * largest)


def make_noise(*shape: int) -> Tensor:
    """Returns an example input, which is the same each time."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def silence_libraries() -> Iterator[None]:
    """Hides the many warnings and log lines of the exporter and the quantiser, none of which a user can act on."""
    logging.disable(logging.WARNING)
    # Importing the quantiser calls `logging.basicConfig`, which does nothing while the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(logging.NOTSET)

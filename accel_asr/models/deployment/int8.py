"""Quantises the weights of ONNX files to 8 bits.

Each block of a weight matrix has its own scale, and so has each block of the layer's input when it runs. ONNX Runtime's
usual dynamic quantisation has one scale for the whole input, and changes more of Parakeet's words.
"""

from pathlib import Path
from typing import Any

from accel_asr.models.deployment.onnx_graph import silence_libraries

_BLOCK_SIZE = 64
_MULTIPLY_IN_INT8 = 4  # ONNX Runtime's `accuracy_level`


def quantize_graphs(folder: Path) -> None:
    """Replaces each ONNX file in the folder."""
    for path in sorted(folder.glob("*.onnx")):
        with silence_libraries():
            _quantize_graph(path)


def _quantize_graph(path: Path) -> None:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    model = onnx.load(path)
    config = DefaultWeightOnlyQuantConfig(_BLOCK_SIZE, is_symmetric=True, accuracy_level=_MULTIPLY_IN_INT8, bits=8)
    quantizer = MatMulNBitsQuantizer(model, algo_config=config, nodes_to_exclude=_find_filter_banks(model.graph))
    quantizer.process()
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)
    quantization.quantize_dynamic(quantizer.model.model, path, ["Gather"])  # these nodes are the embeddings


def _find_filter_banks(graph: Any) -> list[str]:
    """Returns the matrix products that compute features, which must stay exact. Only they have no negative weight."""
    from onnx.numpy_helper import to_array

    matrices = {tensor.name: tensor for tensor in graph.initializer}
    products = (node for node in graph.node if node.op_type == "MatMul" and node.input[1] in matrices)
    return [node.name for node in products if to_array(matrices[node.input[1]]).min() >= 0]

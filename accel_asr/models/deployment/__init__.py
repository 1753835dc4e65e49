"""What the families share to export a model for a deployed runtime, such as sherpa-onnx.

- `exporter.py` is the protocol between those exporters and the `export` command.
- `onnx_graph.py` traces a module into an ONNX file, and `int8.py` quantises such files.
- `sherpa.py` has the files and the code that sherpa-onnx needs besides the graphs.
- `parakeet.py` adapts Parakeet's encoder, which the `ctc` and `transducer` families both have.
"""

"""The `funasr` family: trains the models of the FunASR toolkit, such as Paraformer and SenseVoice.

The networks and tokenizers are FunASR's own classes, built from its YAML configs. The data pipeline, the features and
the training loop are this project's.

A published FunASR model is a folder with a `config.yaml`, the weights in `model.pt`, the feature statistics in
`am.mvn`, and a tokenizer's files. Start reading at `family.py`. `origin.py` finds that folder, `fitting.py` collects
its files for a new run, `building.py` calls FunASR's constructors, and `architectures/` holds what differs by model.
"""

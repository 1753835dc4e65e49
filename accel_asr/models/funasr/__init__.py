"""The `funasr` family: trains the models of the FunASR toolkit, such as Paraformer and SenseVoice.

The networks and tokenizers are FunASR's own classes, built from its YAML configs. The data pipeline, the features and
the training loop are this project's.
"""

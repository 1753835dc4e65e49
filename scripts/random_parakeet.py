"""Saves a small Parakeet with random weights and no vocabulary, which examples/transducer-fsdd.toml trains.

python -m scripts.random_parakeet FOLDER [--kind rnnt]
"""

from pathlib import Path
from typing import Any, Literal

import torch
import transformers
import typer
from torch import nn

Kind = Literal["tdt", "rnnt"]

_ENCODER = {
    "hidden_size": 144,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 576,
    "subsampling_conv_channels": 64,
    "scale_input": False,
}
# The vocabulary has only a place for the blank, since a run builds its own.
_SETTINGS: dict[str, Any] = {
    "vocab_size": 32,
    "blank_token_id": 31,
    "decoder_hidden_size": 128,
    "num_decoder_layers": 1,
}


def save_random_parakeet(folder: Path, kind: Kind = "tdt") -> None:
    """Writes the model, which is the same each time, and its feature extractor."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(f"parakeet_{kind}", encoder_config=dict(_ENCODER), **_SETTINGS)
    model = transformers.AutoModel.from_config(config)
    # transformers draws every weight with a deviation of 0.02. The audio then fades out in the small convolutions, and
    # the model learns only how often each word occurs. He initialisation keeps the signal's size.
    convolutions = [module for module in model.encoder.modules() if isinstance(module, nn.Conv1d | nn.Conv2d)]
    for layer in (*convolutions, model.encoder.subsampling.linear, model.joint.head):
        nn.init.kaiming_normal_(layer.weight)
    model.encoder_projector.reset_parameters()
    model.save_pretrained(folder)
    transformers.ParakeetFeatureExtractor().save_pretrained(folder)


if __name__ == "__main__":
    typer.run(save_random_parakeet)

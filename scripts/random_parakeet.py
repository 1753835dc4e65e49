"""Saves a small Parakeet with random weights and no vocabulary, which examples/transducer-fsdd.toml trains.

python -m scripts.random_parakeet FOLDER [--kind rnnt]
"""

from pathlib import Path
from typing import Any, Literal

import torch
import transformers
import typer

Kind = Literal["tdt", "rnnt"]

_ENCODER = {
    "hidden_size": 144,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 576,
    "subsampling_factor": 4,
    "subsampling_conv_channels": 32,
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
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.ParakeetFeatureExtractor().save_pretrained(folder)


if __name__ == "__main__":
    typer.run(save_random_parakeet)

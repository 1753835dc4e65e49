"""Fits a pretrained transducer's config and weights to the vocabulary of a run.

Two layers have a row for each token: the decoder's embedding, and the joint's head. The head of a TDT model goes on
with a row for each duration, and those stay last.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel_asr.models.builtin import NewEntries
from accel_asr.models.transducer.vocabulary import TokenLayout
from accel_asr.models.weights.lazy import LazyTensor

EMBEDDING = "decoder.embedding"
HEAD = "joint.head"
VOCABULARY_LAYERS = (EMBEDDING, HEAD)


def config_changes(layout: TokenLayout) -> dict[str, Any]:
    """Returns the settings of the model's config that follow from the vocabulary."""
    return {"vocab_size": layout.rows, "blank_token_id": layout.blank, "pad_token_id": layout.padding}


def is_resized(tensor_name: str, layout: TokenLayout) -> bool:
    """Returns whether this vocabulary changes the pretrained tensor of that name."""
    return layout.origin != "kept" and tensor_name.rpartition(".")[0] in VOCABULARY_LAYERS


def resize_weights(pretrained: Mapping[str, LazyTensor], layout: TokenLayout, old_rows: int) -> dict[str, LazyTensor]:
    """Returns the pretrained tensors with their rows in the vocabulary's order. The old one had `old_rows` tokens."""
    weights = dict(pretrained)
    for name, tensor in pretrained.items():
        if is_resized(name, layout):
            shape = (tensor.shape[0] - old_rows + layout.rows, *tensor.shape[1:])
            read = functools.partial(_read_resized, tensor, layout, old_rows, is_embedding=name.startswith(EMBEDDING))
            weights[name] = LazyTensor(shape, tensor.dtype, read)
    return weights


def find_new_entries(layout: TokenLayout) -> dict[str, NewEntries]:
    """Returns the rows that `resize_weights` makes up. The layers of a new vocabulary count as wholly new."""
    if layout.origin == "kept":
        return {}
    tokens = [token for token, old_id in enumerate(layout.pretrained_ids) if old_id is None]
    entries: NewEntries = ... if layout.origin == "new" else tokens
    return {f"{layer}.{kind}": entries for layer in VOCABULARY_LAYERS for kind in ("weight", "bias")}


def _read_resized(pretrained: LazyTensor, layout: TokenLayout, old_rows: int, is_embedding: bool) -> Tensor:
    """A new token's row of the head is the mean of the old ones. Its logit then never wins, so decoding is unchanged.

    Its embedding is random, with the spread of the old ones.
    """
    old = pretrained.read()
    tokens = old[:old_rows]
    durations = old[old_rows:]
    rows = tokens.mean(0).expand(layout.rows, *old.shape[1:]).clone()
    if is_embedding:
        rows += tokens.std() * torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
    kept = {token: old_id for token, old_id in enumerate(layout.pretrained_ids) if old_id is not None}
    rows[list(kept)] = tokens[list(kept.values())]
    return torch.cat([rows, durations])

"""Fits the pretrained weights that depend on the vocabulary to the vocabulary of a run.

The head is the output layer. Granite Speech 5 is self-conditioned: its encoder runs that same head halfway up, under
the name `out`, and feeds the tokens' probabilities back in through the layer `out_mid`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel_asr.errors import UserError
from accel_asr.models.builtin import NewEntries
from accel_asr.models.ctc.options import CtcOptions
from accel_asr.models.ctc.vocabulary import HeadLayout
from accel_asr.models.pretrained.options import find_covered_parts
from accel_asr.models.weights.lazy import LazyTensor
from accel_asr.utils.patterns import matches

# The head's names in the network, without ".weight" and ".bias". Only a self-conditioned model has the second.
HEAD_NAMES = ("ctc", "encoder.out")
FEEDBACK_LAYER = "encoder.out_mid"


def is_self_conditioned(config: Any) -> bool:
    return config.model_type == "granite_speech5_ctc"


def vocabulary_layers(config: Any) -> list[str]:
    """Returns the layers whose shape depends on the vocabulary, by the names that checkpoints store them under."""
    return [HEAD_NAMES[1], FEEDBACK_LAYER] if is_self_conditioned(config) else [HEAD_NAMES[0]]


def check_frozen_layers(config: Any, head: HeadLayout, options: CtcOptions) -> None:
    """Raises `UserError` if `model.freeze` reaches a shared head through the encoder, though that head must learn."""
    is_head_frozen = any(matches(pattern, f"{HEAD_NAMES[1]}.weight") for pattern in options.freeze)
    is_all_there_is = options.lora is None and bool(find_covered_parts(options.freeze, ["encoder"]))
    if is_self_conditioned(config) and is_head_frozen and (is_all_there_is or not head.is_pretrained):
        raise UserError(
            "model.freeze covers the head, which this model's encoder shares, so the head could not learn. "
            'To freeze the rest of the encoder, set model.freeze = ["encoder.input_linear", "encoder.layers"].'
        )


def resize_config(config: Any, head: HeadLayout) -> None:
    """Writes the vocabulary into the model's config."""
    config.vocab_size = head.rows
    config.pad_token_id = head.blank  # transformers takes the padding token as the blank
    if is_self_conditioned(config):
        config.encoder_config.vocab_size = head.rows
    if not head.pretrained_rows:  # a new vocabulary has neither of these tokens
        config.bos_token_id = None
        config.eos_token_id = None


def resize_weights(pretrained: Mapping[str, LazyTensor], head: HeadLayout, old_blank: int) -> dict[str, LazyTensor]:
    """Returns the network's pretrained tensors for this vocabulary. A new vocabulary's head is not among them."""
    weights = dict(pretrained)
    if head.is_pretrained:
        return weights
    for name, tensor in pretrained.items():
        layer, _, kind = name.rpartition(".")
        if layer in HEAD_NAMES and not head.pretrained_rows:
            del weights[name]
        elif layer in HEAD_NAMES:
            weights[name] = LazyTensor.of(_add_rows(tensor.read(), head.rows, is_bias=kind == "bias"))
        elif layer == FEEDBACK_LAYER and kind == "weight":
            weights[name] = LazyTensor.of(_add_columns(tensor.read(), head, old_blank))
    return weights


def find_new_entries(head: HeadLayout) -> dict[str, NewEntries]:
    """Returns the rows and columns that `resize_weights` adds."""
    if head.is_pretrained:
        return {}
    tokens = list(range(head.pretrained_rows, head.rows))
    rows: dict[str, NewEntries] = {f"{layer}.{kind}": tokens for layer in HEAD_NAMES for kind in ("weight", "bias")}
    return rows | {f"{FEEDBACK_LAYER}.weight": (slice(None), tokens)}


def _add_rows(tensor: Tensor, rows: int, is_bias: bool) -> Tensor:
    """A new token starts with zero weights and the lowest bias. It is unlikely, so the model decodes as it did."""
    fill_value = float(tensor.min()) if is_bias else 0.0
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), fill_value)])


def _add_columns(weight: Tensor, head: HeadLayout, old_blank: int) -> Tensor:
    """A new token feeds back what the blank did, which is what the upper layers have seen most often."""
    added = weight[:, [old_blank]].expand(-1, head.rows - head.pretrained_rows)
    return torch.cat([weight[:, : head.pretrained_rows], added], dim=1)

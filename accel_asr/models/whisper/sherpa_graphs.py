"""Whisper's encoder and decoder, with the inputs and outputs that sherpa-onnx expects. Each takes one utterance."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.whisper.encoder import run_encoder
from accel_asr.models.whisper.network import Network

# In Whisper's scaled features, silence lies this far below the loudest point, and never below the second value.
_DYNAMIC_RANGE = 2.0
_MIN_FEATURE = -1.5


class Encoder(nn.Module):
    """Encodes the full window, and returns the keys and the values for each cross-attention of the decoder."""

    def __init__(self, network: Network, window_features: int) -> None:
        super().__init__()
        self.encoder = network.encoder
        self.attentions: Any = nn.ModuleList(layer.encoder_attn for layer in network.decoder.layers)
        self.window_features = window_features

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Maps (1, mel bins, any frames) to two tensors of (layers, 1, heads, encoder frames, head width)."""
        # The runtime pads with 10 s of zeros, which are loud noise to Whisper. It was trained on 30 s with silence.
        features = F.pad(features, (0, self.window_features))[..., torch.arange(self.window_features)]
        is_padding = features.abs().amax(1, keepdim=True) == 0
        loudest = features.masked_fill(is_padding, _MIN_FEATURE).amax((1, 2), keepdim=True)
        silence = (loudest - _DYNAMIC_RANGE).clamp_min(_MIN_FEATURE)
        encoded = run_encoder(self.encoder, silence.where(is_padding, features))
        keys = [_split_heads(attention, attention.k_proj(encoded)) for attention in self.attentions]
        values = [_split_heads(attention, attention.v_proj(encoded)) for attention in self.attentions]
        return torch.stack(keys), torch.stack(values)


class Decoder(nn.Module):
    """Reads the prefix or one more token. The runtime suppresses no token, so the graph does."""

    suppressed: Tensor
    suppressed_at_start: Tensor

    def __init__(self, network: Network, suppressed: Collection[int], suppressed_at_start: Collection[int]) -> None:
        super().__init__()
        self.decoder = network.decoder
        self.head = network.head
        tokens = torch.arange(self.head.out_features)
        self.register_buffer("suppressed", torch.isin(tokens, torch.tensor(list(suppressed))))
        self.register_buffer("suppressed_at_start", torch.isin(tokens, torch.tensor(list(suppressed_at_start))))

    def forward(
        self, tokens: Tensor, keys: Tensor, values: Tensor, cross_keys: Tensor, cross_values: Tensor, offset: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns (1, positions, vocabulary) logits, and the caches with these tokens.

        `keys` and `values` are the caches of self-attention, (layers, 1, maximum length, width). `offset` holds the
        number of tokens in them.
        """
        decoder = self.decoder
        positions = offset + torch.arange(tokens.shape[1])
        is_visible = torch.arange(keys.shape[2]) <= positions[:, None]
        x = decoder.embed_tokens(tokens) + F.embedding(positions, decoder.embed_positions.weight)
        new_keys = []
        new_values = []
        for depth, layer in enumerate(decoder.layers):
            attention = layer.self_attn
            normed = layer.self_attn_layer_norm(x)
            new_keys.append(keys[depth, 0].index_put((positions,), attention.k_proj(normed)[0])[None])
            new_values.append(values[depth, 0].index_put((positions,), attention.v_proj(normed)[0])[None])
            by_head = (_split_heads(attention, new_keys[-1]), _split_heads(attention, new_values[-1]))
            x = x + _attend(attention, normed, *by_head, is_visible)
            normed = layer.encoder_attn_layer_norm(x)
            x = x + _attend(layer.encoder_attn, normed, cross_keys[depth], cross_values[depth])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        is_suppressed = self.suppressed | (self.suppressed_at_start & (offset == 0))
        logits = self.head(decoder.layer_norm(x)).masked_fill(is_suppressed, -torch.inf)
        return logits, torch.stack(new_keys), torch.stack(new_values)


def _split_heads(attention: Any, x: Tensor) -> Tensor:
    """Maps (1, positions, width) to (1, heads, positions, head width)."""
    return x.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def _attend(attention: Any, x: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor | None = None) -> Tensor:
    # torch's fused attention is exported with a scaled copy of all the keys, which would be made for every token.
    scores = _split_heads(attention, attention.q_proj(x) * attention.head_dim**-0.5) @ keys.mT
    if is_visible is not None:
        scores = scores.masked_fill(~is_visible, -torch.inf)
    return attention.out_proj((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))

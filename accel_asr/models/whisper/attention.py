"""A leaner attention layer for training Whisper. It computes what transformers' layer does, with fewer copies.

transformers copies the query, the key and the value to suit its decoding cache, and autocast casts the input once for
each of the three projections. Training needs neither, and nor does the encoder.
"""

from typing import Any

from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperAttention

from accel_asr.models.components.attention import attend_by_head, autocast_type


class TrainingAttention(WhisperAttention):
    """Whisper's attention, with its own forward pass. A decoder in eval mode needs the cache of transformers' pass."""

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and no attention weights. Only cross-attention has `key_value_states`."""
        if self.is_decoder and not self.training:
            return super().forward(hidden_states, key_value_states, attention_mask=attention_mask, **kwargs)
        hidden_states = hidden_states.to(autocast_type(hidden_states))
        source = hidden_states if key_value_states is None else key_value_states
        query = self._split_heads(self.q_proj(hidden_states))
        key = self._split_heads(self.k_proj(source))
        value = self._split_heads(self.v_proj(source))
        is_causal = self.is_causal and attention_mask is None  # as in transformers, a given mask is already causal
        attended = attend_by_head(query, key, value, attention_mask, self.dropout * self.training, is_causal)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None

    def _split_heads(self, projected: Tensor) -> Tensor:
        """Views (batch, positions, width) as (batch, heads, positions, head width)."""
        return projected.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


def use_training_attention(model: nn.Module) -> None:
    """Turns each of the model's attention layers into a `TrainingAttention`. They keep their weights and names."""
    for module in model.modules():
        if type(module) is WhisperAttention:
            module.__class__ = TrainingAttention

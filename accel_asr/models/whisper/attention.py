"""Whisper's attention in training, without the copies that transformers makes for its cache."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.whisper.modeling_whisper import WhisperAttention

from accel_asr.models.components.attention import autocast_type


class TrainingAttention(WhisperAttention):
    """transformers copies the query, the key and the value, and autocast casts the input for each of the three."""

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **more: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if not self.training:
            return super().forward(hidden_states, key_value_states, attention_mask=attention_mask, **more)
        x = hidden_states.to(autocast_type(hidden_states))
        source = x if key_value_states is None else key_value_states
        query, key, value = (
            projected.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for projected in (self.q_proj(x), self.k_proj(source), self.v_proj(source))
        )
        is_causal = self.is_causal and attention_mask is None
        attended = F.scaled_dot_product_attention(query, key, value, attention_mask, self.dropout, is_causal)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None


def use_training_attention(model: nn.Module) -> None:
    """The layers keep their weights and their names."""
    for module in model.modules():
        if type(module) is WhisperAttention:
            module.__class__ = TrainingAttention

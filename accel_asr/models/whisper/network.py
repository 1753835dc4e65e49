"""Whisper, from samples to the loss or to tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from accel_asr.models.components.attention import autocast_type
from accel_asr.models.family import Output
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.pretrained.tokens import token_loss
from accel_asr.models.whisper.attention import use_training_attention
from accel_asr.models.whisper.encoding import LogMel, encode


def parts_of(whisper: Any) -> dict[str, Any]:
    return {"encoder": whisper.model.encoder, "decoder": whisper.model.decoder, "head": whisper.proj_out}


class Network(nn.Module):
    def __init__(self, whisper: Any, features: LogMel) -> None:
        super().__init__()
        use_training_attention(whisper)
        self.features = features
        self.encoder, self.decoder, self.head = parts_of(whisper).values()
        self.encoder.embed_positions.requires_grad_(False)  # sinusoids
        self.whole: Any
        vars(self)["whole"] = whisper  # shares the parts; as a child, it would give each tensor a second name

    def encode(self, waves: Tensor, speech: Tensor) -> Tensor:
        return encode(self.encoder, self.features(waves, speech))

    def forward(
        self,
        waves: Tensor,
        speech: Tensor,
        tokens: Tensor,
        places: Tensor,
        targets: Tensor,
        encoded: Tensor | None = None,
        **unused: object,
    ) -> Output:
        encoded = self.encode(waves, speech) if encoded is None else encoded
        encoded = encoded.to(autocast_type(encoded))  # or each decoder layer would keep two cast copies of it
        return token_loss(self.head(self._decoder_states(tokens, encoded).flatten(0, 1)[places]), targets)

    def _decoder_states(self, tokens: Tensor, encoded: Tensor) -> Tensor:
        """transformers' decoder waits for the GPU to see whether rows are packed. Training has no such rows."""
        decoder = self.decoder
        if not decoder.training:
            return decoder(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False).last_hidden_state
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = decoder.embed_tokens(tokens) + decoder.embed_positions(tokens, position_ids=positions)
        x = F.dropout(x, decoder.dropout)
        for layer in decoder.layers:
            if not (decoder.layerdrop and torch.rand(()) < decoder.layerdrop):
                x = layer(x, None, encoded, use_cache=False)
        return decoder.layer_norm(x)

    def language_odds(self, encoded: Tensor, start: int, languages: Sequence[int]) -> Tensor:
        """(batch, languages)."""
        tokens = torch.full((len(encoded), 1), start, device=encoded.device)
        hidden = self.decoder(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False).last_hidden_state
        return self.head(hidden[:, 0])[:, list(languages)].float().softmax(-1)

    def generate(
        self, encoded: Tensor, prompts: Tensor, settings: GenerationConfig, rules: Any = None
    ) -> list[list[int]]:
        """The tokens after the prompts. Whisper's own `generate` would encode again, and only 30 s."""
        self.whole.generation_config = settings  # or its own would fill the gaps
        with transformers_silenced():
            found: Any = GenerationMixin.generate(
                self.whole,
                generation_config=settings,
                logits_processor=rules,
                synced_gpus=False,
                encoder_outputs=BaseModelOutput(encoded),
                decoder_input_ids=prompts,
            )
        return found[:, prompts.shape[1] :].tolist()

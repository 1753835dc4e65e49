"""Whisper's network, which maps padded waves to the loss, to language probabilities or to generated tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList
from transformers.modeling_outputs import BaseModelOutput

from accel_asr.models.components.attention import autocast_type
from accel_asr.models.family import Output
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.pretrained.tokens import token_loss
from accel_asr.models.whisper.attention import use_training_attention
from accel_asr.models.whisper.encoder import LogMel, is_layer_dropped, run_encoder

AUTO_CLASS = transformers.AutoModelForSpeechSeq2Seq


def find_parts(hf_model: Any) -> dict[str, Any]:
    """Returns the modules of transformers' Whisper, by the names that they have in `Network` and in checkpoints."""
    return {"encoder": hf_model.model.encoder, "decoder": hf_model.model.decoder, "head": hf_model.proj_out}


class Network(nn.Module):
    """Wraps transformers' Whisper, so that it reads samples, accepts audio under 30 s and returns a summed loss."""

    hf_model: Any  # the wrapped model, which shares its modules with this one

    def __init__(self, hf_model: Any, features: LogMel) -> None:
        super().__init__()
        use_training_attention(hf_model)
        parts = find_parts(hf_model)
        self.features = features
        self.encoder = parts["encoder"]
        self.decoder = parts["decoder"]
        self.head = parts["head"]
        self.encoder.embed_positions.requires_grad_(False)  # they are fixed sinusoids
        # Plain assignment would register `hf_model` as a submodule, which would give each tensor a second name.
        vars(self)["hf_model"] = hf_model

    def encode(self, waves: Tensor, speech_frames: Tensor) -> Tensor:
        """Maps the result of `EncoderWindow.pad` to the encoder's output, of shape (batch, frames, width)."""
        return run_encoder(self.encoder, self.features(waves, speech_frames))

    def forward(
        self, tokens: Tensor, places: Tensor, targets: Tensor, encoded: Tensor | None = None, **inputs: Any
    ) -> Output:
        """Returns the loss on the result of `WhisperFamily.collate`.

        `tokens` are the decoder's inputs, of shape (batch, positions). For each token in `targets`, `places` holds the
        position that predicts it, in the flattened batch.
        Validation passes in `encoded`, the encoder's output that decoding has already computed.
        """
        if encoded is None:
            encoded = self.encode(inputs["waves"], inputs["speech_frames"])
        encoded = encoded.to(autocast_type(encoded))  # otherwise each decoder layer would keep two cast copies of it
        states = self._run_decoder(tokens, encoded)
        return token_loss(self.head(states.flatten(0, 1)[places]), targets)

    def _run_decoder(self, tokens: Tensor, encoded: Tensor) -> Tensor:
        """Returns the decoder's last hidden states, of shape (batch, positions, width)."""
        decoder = self.decoder
        if not decoder.training:
            return decoder(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False).last_hidden_state
        # transformers' forward pass checks whether several sequences are packed into one row, and that check makes the
        # host wait for the GPU. This package never packs sequences, so training runs the layers directly.
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = decoder.embed_tokens(tokens) + decoder.embed_positions(tokens, position_ids=positions)
        hidden = F.dropout(hidden, decoder.dropout)
        for layer in decoder.layers:
            if not is_layer_dropped(decoder):
                hidden = layer(hidden, None, encoded, use_cache=False)  # None is the mask. Attention stays causal.
        return decoder.layer_norm(hidden)

    def language_probabilities(self, encoded: Tensor, start_token: int, language_tokens: Sequence[int]) -> Tensor:
        """Returns the probability of each language token right after the start token, as (batch, languages)."""
        tokens = torch.full((len(encoded), 1), start_token, device=encoded.device)
        hidden = self.decoder(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False).last_hidden_state
        return self.head(hidden[:, 0])[:, list(language_tokens)].float().softmax(-1)

    def generate(
        self,
        encoded: Tensor,
        prefixes: Tensor,
        settings: GenerationConfig,
        processors: LogitsProcessorList | None = None,
    ) -> list[list[int]]:
        """Returns the tokens that the decoder writes after each row of `prefixes`, which is (batch, positions)."""
        # Otherwise the model's own generation config would supply whatever `settings` leaves unset.
        self.hf_model.generation_config = settings
        # This is the generic `generate`. Whisper's own would run the encoder again, and only on 30 s of audio.
        with transformers_silenced():
            generated: Any = GenerationMixin.generate(
                self.hf_model,
                generation_config=settings,
                logits_processor=processors,
                synced_gpus=False,  # each rank decodes on its own, and must not wait for the others at every token
                encoder_outputs=BaseModelOutput(encoded),
                decoder_input_ids=prefixes,
            )
        return generated[:, prefixes.shape[1] :].tolist()

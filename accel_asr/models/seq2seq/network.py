"""The network of an encoder-decoder model, whose decoder reads the prompt and attends to the encoded speech."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.family import Output
from accel_asr.models.pretrained.causal_lm import loss_at_places
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.prompted.network import PromptedNetwork


class Network(PromptedNetwork):
    """Its parts are `encoder`, `decoder` and `head`."""

    encoder: Any

    def encode(self, inputs: Inputs) -> Any:
        """Returns transformers' output of the encoder, which includes the mask of its frames."""
        return self.encoder(self.features(inputs), attention_mask=inputs["feature_mask"])

    def answer_loss(self, encoded: Any, inputs: Inputs) -> Output:
        model_inputs = {"encoder_outputs": encoded, "decoder_input_ids": inputs["tokens"]}
        return loss_at_places(self.hf_model, inputs["places"], inputs["targets"], **model_inputs)

    def next_token_logits(self, encoded: Any, prefix: list[int]) -> Tensor:
        """Returns the logits of the token that follows the same prefix in every row, as (batch, vocabulary)."""
        states = encoded.last_hidden_state
        tokens = torch.tensor([prefix] * len(states), device=states.device)
        return self.hf_model(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=False).logits[:, -1]

    def generate(self, encoded: Any, inputs: Inputs, settings: GenerationConfig) -> list[list[int]]:
        (prompt_length,) = set(inputs["decoding_starts"])  # each language and each flag is one token
        self.hf_model.generation_config = settings  # or its own would supply whatever `settings` leaves unset
        with transformers_silenced():
            generated = self.hf_model.generate(
                generation_config=settings,
                synced_gpus=False,  # each rank decodes on its own, and must not wait for the others at every token
                encoder_outputs=type(encoded)(**encoded),  # a copy, since beam search repeats its rows in place
                decoder_input_ids=inputs["tokens"][:, :prompt_length],
            )
        return generated[:, prompt_length:].tolist()

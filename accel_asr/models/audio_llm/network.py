"""The network of a published audio LLM, whose language model reads the speech as embeddings within its prompt."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.audio_llm.architectures import Architecture
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.family import Output
from accel_asr.models.pretrained import causal_lm
from accel_asr.models.prompted.network import PromptedNetwork


class Network(PromptedNetwork):
    """Its parts are `encoder`, `projector`, `llm` and `head`."""

    llm: Any

    def __init__(self, hf_model: Any, architecture: Architecture, augment: SpecAugmentSection) -> None:
        augment = augment.at_frame_rate(1, architecture.frame_seconds)
        super().__init__(hf_model, architecture.parts, architecture.extractor, augment)
        self._architecture = architecture

    def encode(self, inputs: Inputs) -> Tensor:
        """Returns the language model's input, of shape (batch, positions, width): the text with the speech in it."""
        is_speech = inputs["is_speech"]
        # The audio token may lie beyond the embeddings. Any other will do, since the speech replaces it.
        text = self.llm.get_input_embeddings()(inputs["tokens"].masked_fill(is_speech, 0))
        speech = self._encode_speech(inputs, is_speech.sum(1))
        return text.masked_scatter(is_speech[..., None], speech.to(text.dtype))

    def _encode_speech(self, inputs: Inputs, counts: Tensor) -> Tensor:
        features = self.features(inputs)
        mask = inputs["feature_mask"]
        encode = self._architecture.encode
        # Under FSDP and DeepSpeed all ranks must make the same calls, so training never goes row by row.
        if self.training or self._architecture.ignores_padding:
            return encode(self.hf_model, features, mask, counts)
        rows = []
        for row, length in enumerate(inputs["feature_lengths"]):
            rows.append(encode(self.hf_model, features[[row], :length], mask[[row], :length], counts[[row]]))
        return torch.cat(rows)

    def answer_loss(self, encoded: Tensor, inputs: Inputs) -> Output:
        return causal_lm.loss_at_places(self.hf_model, inputs["places"], inputs["targets"], inputs_embeds=encoded)

    def generate(self, encoded: Tensor, inputs: Inputs, settings: GenerationConfig) -> list[list[int]]:
        return causal_lm.generate(self.hf_model, encoded, inputs["decoding_starts"], settings)

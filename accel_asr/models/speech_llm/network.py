"""The network of a speech LLM: a speech encoder, a projector and a causal language model.

The projector turns the encoder's frames into embeddings, which take the place of placeholder tokens in the prompt.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.components.features import length_mask
from accel_asr.models.family import Output
from accel_asr.models.pretrained.causal_lm import loss_at_places, train_unfrozen_parts


class Projector(nn.Module):
    """Concatenates every `stack` encoder frames, and maps them to one embedding of the language model."""

    def __init__(self, encoder_width: int, stack: int, hidden_width: int, output_width: int) -> None:
        super().__init__()
        self.stack = stack
        self.hidden = nn.Linear(encoder_width * stack, hidden_width)
        self.output = nn.Linear(hidden_width, output_width)

    def forward(self, encoded: Tensor, frames: Tensor) -> Tensor:
        """Maps (batch, frames, encoder width) to (batch, frames / stack, output width). `frames` has the lengths."""
        batch, max_frames, width = encoded.shape
        encoded = encoded * length_mask(frames, max_frames)[..., None]  # zeroes the padding in a row's last group
        encoded = F.pad(encoded, (0, 0, 0, -max_frames % self.stack))  # up to a multiple of `stack` frames
        stacked = encoded.reshape(batch, -1, self.stack * width)
        return self.output(F.gelu(self.hidden(stacked)))


class Network(nn.Module):
    """Joins the three parts. Its inputs are the result of `SpeechLlmFamily.collate`."""

    def __init__(self, encoder_runner: nn.Module, encoder: nn.Module, projector: Projector, llm: Any) -> None:
        """`encoder_runner` has no weights. It makes the encoder's features and calls the encoder."""
        super().__init__()
        self.encoder_runner = encoder_runner
        self.encoder = encoder
        self.projector = projector
        self.llm: Any = llm

    def train(self, mode: bool = True) -> "Network":
        """Sets the mode, but keeps a frozen encoder or language model in eval mode."""
        super().train(mode)
        train_unfrozen_parts([self.encoder, self.llm], mode)
        return self

    def embed(self, inputs: Inputs) -> Tensor:
        """Returns the language model's input, of shape (batch, positions, width).

        Each row holds the prompt's start, the speech, the prompt's end, the transcript, and padding.
        """
        encoded = self.encoder_runner(self.encoder, inputs["audio"])[:, : inputs["max_frames"]]
        speech = self.projector(encoded, inputs["frames"])
        text = self.llm.get_input_embeddings()(inputs["tokens"])
        # The speech starts at the same position in every row, so padding lines it up with its placeholder tokens.
        # `is_speech` marks the placeholders, and the text embeddings fill all other positions.
        positions_before = inputs["speech_start"]
        positions_after = text.shape[1] - positions_before - speech.shape[1]
        speech = F.pad(speech, (0, 0, positions_before, positions_after)).to(text.dtype)
        return torch.where(inputs["is_speech"][..., None], speech, text)

    def forward(self, places: Tensor, targets: Tensor, embedded: Tensor | None = None, **inputs: Any) -> Output:
        """Returns the loss on the transcripts.

        For each token in `targets`, `places` holds the position that predicts it, in the flattened batch.
        Validation passes in `embedded`, the result of `embed` that decoding has already computed.
        """
        if embedded is None:
            embedded = self.embed(inputs)
        return loss_at_places(self.llm, places, targets, inputs_embeds=embedded)

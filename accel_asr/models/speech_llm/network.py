"""A speech LLM, from samples to the loss or to tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.components.features import length_mask
from accel_asr.models.family import Output
from accel_asr.models.pretrained.prompted import train_what_learns, transcript_loss


class Projector(nn.Module):
    def __init__(self, width: int, stack: int, hidden_width: int, output_width: int) -> None:
        super().__init__()
        self.stack = stack
        self.hidden = nn.Linear(width * stack, hidden_width)
        self.output = nn.Linear(hidden_width, output_width)

    def forward(self, encoded: Tensor, frames: Tensor) -> Tensor:
        x = encoded * length_mask(frames, encoded.shape[1])[..., None]
        x = F.pad(x, (0, 0, 0, -x.shape[1] % self.stack))
        return self.output(F.gelu(self.hidden(x.reshape(len(x), -1, self.stack * x.shape[2]))))


class Network(nn.Module):
    def __init__(self, reader: nn.Module, encoder: nn.Module, projector: Projector, llm: Any) -> None:
        super().__init__()
        self.reader, self.encoder, self.projector = reader, encoder, projector
        self.llm: Any = llm

    def train(self, mode: bool = True) -> "Network":
        super().train(mode)
        train_what_learns([self.encoder, self.llm], mode)
        return self

    def embed(self, inputs: Inputs) -> Tensor:
        """(batch, positions, width): the prompt's start, the speech, the prompt's end, the transcript, padding."""
        encoded = self.reader(self.encoder, inputs["audio"])[:, : inputs["most_frames"]]
        speech, text = self.projector(encoded, inputs["frames"]), self.llm.get_input_embeddings()(inputs["tokens"])
        start = inputs["speech_start"]
        speech = F.pad(speech, (0, 0, start, text.shape[1] - start - speech.shape[1])).to(text.dtype)
        return torch.where(inputs["is_speech"][..., None], speech, text)

    def forward(self, places: Tensor, targets: Tensor, embedded: Tensor | None = None, **inputs: Any) -> Output:
        return transcript_loss(self.llm, self.embed(inputs) if embedded is None else embedded, places, targets)

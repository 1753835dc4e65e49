"""The network of the `transducer` family: a Parakeet model of transformers, with a loss that needs little memory."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.family import Output
from accel_asr.models.pretrained.encoder_inputs import EncoderRunner
from accel_asr.models.transducer.joint import Joint

PARTS = ("encoder", "encoder_projector", "decoder", "joint")


def durations_of(config: Any) -> tuple[int, ...]:
    """Returns the durations that a model predicts, in frames. An RNN-T model has none."""
    return tuple(config.durations) if config.model_type == "parakeet_tdt" else ()


class DecoderState(NamedTuple):
    """What the decoder holds after reading some tokens. The first dimension of each tensor is the batch."""

    output: Tensor  # (batch, width), which the joint reads
    hidden: Tensor  # (batch, layers, width), of the LSTM
    cell: Tensor


class Network(nn.Module):
    """Its parts and tensors have the names that they have in transformers."""

    hf_model: Any  # the wrapped model, which shares its weights with this one
    decoder: Any

    def __init__(self, hf_model: Any, runner: EncoderRunner) -> None:
        super().__init__()
        config = hf_model.config
        self.runner = runner
        self.blank: int = config.blank_token_id
        self.max_symbols: int = config.max_symbols_per_step  # the most tokens that decoding writes on one frame
        self.encoder = hf_model.encoder
        self.encoder_projector = hf_model.encoder_projector
        self.decoder = hf_model.decoder
        self.joint = Joint(hf_model.joint.head, hf_model.joint.activation, self.blank, durations_of(config))
        # Plain assignment would register `hf_model` as a submodule, which would give each tensor a second name.
        vars(self)["hf_model"] = hf_model
        # On a GPU, an LSTM moves its weights into one new buffer, away from the memory that FSDP and DeepSpeed gather
        # them into. Without that, cuDNN copies them for each call, and warns of the cost, which is small here.
        self.decoder.lstm.flatten_parameters = _do_nothing
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

    def encode(self, inputs: Inputs) -> Tensor:
        """Returns the joint's input for each frame, as (batch, frames, width)."""
        return self.encoder_projector(self.runner(self.encoder, self.encoder, inputs))

    def _read_tokens(self, tokens: Tensor, memory: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Any]:
        """Returns the decoder's output after each token, and the LSTM's memory after the last."""
        # The LSTM is small, and stays in fp32: autocast's support for it differs between devices.
        with torch.autocast(tokens.device.type, enabled=False):
            states, memory = self.decoder.lstm(self.decoder.embedding(tokens), memory)
        return self.decoder.decoder_projector(states), memory

    def advance(self, tokens: Tensor, state: DecoderState | None = None) -> DecoderState:
        """Gives the decoder one more token for each row. A text starts with the blank, and with no state."""
        memory = None
        if state is not None:
            memory = (state.hidden.transpose(0, 1).contiguous(), state.cell.transpose(0, 1).contiguous())
        output, (hidden, cell) = self._read_tokens(tokens[:, None], memory)
        return DecoderState(output[:, 0], hidden.transpose(0, 1), cell.transpose(0, 1))

    def read_labels(self, labels: Tensor) -> Tensor:
        """Returns the decoder's output before each label and after the last, as (batch, labels + 1, width)."""
        decoded, _ = self._read_tokens(F.pad(labels, (1, 0), value=self.blank), None)
        return decoded

    def forward(self, labels: Tensor, label_lengths: list[int], encoded: Tensor | None = None, **inputs: Any) -> Output:
        """Returns the summed loss on the result of `TransducerFamily.collate`.

        Validation passes in the result of `encode`, which decoding has already computed.
        """
        if encoded is None:
            encoded = self.encode(inputs)
        return Output(self.joint(encoded, self.read_labels(labels), labels, inputs["frames"], label_lengths).sum())


def _do_nothing() -> None:
    pass

"""Exports a transducer for sherpa-onnx, which runs it as one of NeMo's: an encoder, a decoder and a joiner."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.deployment import parakeet, sherpa
from accel_asr.models.deployment.exporter import Deployment, RuntimeExporter
from accel_asr.models.deployment.onnx_graph import Graph, make_noise, write_graph
from accel_asr.models.pretrained.lora import load_merged
from accel_asr.models.transducer.network import Network
from accel_asr.models.weights.lazy import UnreadWeights

if TYPE_CHECKING:
    from accel_asr.models.transducer.family import TransducerFamily

_RUNTIME_MAX_HZ = 7600.0  # for a NeMo transducer, the runtime's mel filters end here and not at 8,000 Hz


class _Encoder(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.encoder = parakeet.Encoder(network.encoder, _RUNTIME_MAX_HZ)
        self.projector = network.encoder_projector

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the joiner's input as (batch, width, output frames), and each row's length in it."""
        encoded, output_frames = self.encoder(features, frames)
        return self.projector(encoded).mT, output_frames


class _Decoder(nn.Module):
    """Reads one token of one utterance, which is all that the runtime asks of it."""

    def __init__(self, network: Network, tokens: list[int]) -> None:
        """`tokens` has our id for each of the runtime's."""
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(network.decoder.embedding.weight[tokens])
        self.projector = network.decoder.decoder_projector
        self.lstm = network.decoder.lstm

    def forward(self, token: Tensor, length: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        """Returns the joiner's input as (1, width, 1), the unused length, and the two (layers, 1, width) states."""
        x = self.embedding(token)
        new_hidden = []
        new_cell = []
        # The LSTM is written out, since the quantiser takes matrix products and not ONNX's own LSTM.
        for layer, (input_weight, hidden_weight, input_bias, hidden_bias) in enumerate(self.lstm.all_weights):
            gates = F.linear(x, input_weight, input_bias) + F.linear(hidden[layer, None], hidden_weight, hidden_bias)
            input_gate, forget_gate, update, output_gate = gates.chunk(4, -1)
            new_cell.append(forget_gate.sigmoid() * cell[layer] + input_gate.sigmoid() * update.tanh())
            x = output_gate.sigmoid() * new_cell[-1].tanh()
            new_hidden.append(x)
        return self.projector(x).mT, length.clone(), torch.cat(new_hidden), torch.cat(new_cell)


class _Joiner(nn.Module):
    """Scores the tokens, and then each duration from 0 to the longest. The runtime takes a position for a duration."""

    def __init__(self, network: Network, tokens: list[int]) -> None:
        super().__init__()
        joint = network.joint
        duration_rows = {duration: joint.token_count + index for index, duration in enumerate(joint.durations)}
        durations = range(max(joint.durations, default=-1) + 1)
        rows = [*tokens, *(duration_rows.get(duration, 0) for duration in durations)]
        self.activation = joint.activation
        self.weight = nn.Parameter(joint.head.weight[rows])
        self.bias = nn.Parameter(joint.head.bias[rows])
        for duration in set(durations) - set(duration_rows):
            self.bias.data[len(tokens) + duration] = -torch.inf

    def forward(self, encoded: Tensor, decoded: Tensor) -> tuple[Tensor]:
        """Maps two (1, width, 1) tensors to (1, 1, 1, tokens and durations) logits."""
        return (F.linear(self.activation(encoded + decoded).mT, self.weight, self.bias)[None],)


def _require(family: "TransducerFamily") -> None:
    parakeet.require_runtime_features(family.extractor)
    sherpa.require_packages()


def _write(family: "TransducerFamily", network: Network, weights: UnreadWeights, folder: Path) -> Deployment:
    load_merged(network, weights)
    tokens = [token for token in range(network.joint.token_count) if token != network.blank]
    # The decoder must read a token without text, such as <unk>. tokens.txt has no empty symbol, so it becomes a space.
    symbols = [sherpa.to_symbol(family.token_texts[token]) for token in tokens]
    if sherpa.needs_guard_symbol(symbols):
        symbols.append(sherpa.GUARD_SYMBOL)
        tokens.append(tokens[0])  # it scores the same as that token, and the runtime takes the first of the two
    tokens.append(network.blank)  # the runtime needs the blank last
    sherpa.write_symbols(folder, dict(enumerate([*symbols, sherpa.BLANK_SYMBOL])))

    lstm = network.decoder.lstm
    metadata = parakeet.make_metadata(family.config) | {
        "model_type": "EncDecRNNTBPEModel",
        "vocab_size": len(symbols),
        "pred_rnn_layers": lstm.num_layers,
        "pred_hidden": lstm.hidden_size,
        "url": "tdt" if network.joint.durations else "rnnt",  # the runtime reads durations if this has "tdt" in it
    }
    bins = family.extractor.feature_size
    examples = parakeet.make_examples(bins)
    encoder = Graph(_Encoder(network), parakeet.INPUTS, ["outputs", "encoded_lengths"], examples, metadata)
    write_graph(encoder, folder / "encoder.onnx")
    write_graph(_make_decoder(network, tokens), folder / "decoder.onnx")
    write_graph(_make_joiner(network, tokens), folder / "joiner.onnx")
    arguments = {"model_type": "nemo_transducer", "feature_dim": bins}
    return sherpa.describe(folder, "from_transducer", arguments, sherpa.ALIGNING_CODE)


def _make_decoder(network: Network, tokens: list[int]) -> Graph:
    lstm = network.decoder.lstm
    states = make_noise(2, 2, lstm.num_layers, 1, lstm.hidden_size)
    length = torch.ones(1, dtype=torch.int32)
    examples = [(torch.tensor([[token]], dtype=torch.int32), length, *states[token]) for token in (0, 1)]
    inputs = dict.fromkeys(["targets", "target_length", "hidden", "cell"], ())
    return Graph(_Decoder(network, tokens), inputs, ["outputs", "length", "next_hidden", "next_cell"], examples)


def _make_joiner(network: Network, tokens: list[int]) -> Graph:
    examples = [tuple(pair) for pair in make_noise(2, 2, 1, network.joint.head.in_features, 1)]
    inputs = dict.fromkeys(["encoder_outputs", "decoder_outputs"], ())
    return Graph(_Joiner(network, tokens), inputs, ["logits"], examples)


SHERPA_EXPORTER = RuntimeExporter(_write, _require, is_checked=True)

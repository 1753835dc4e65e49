"""Decoding for FunASR's Conformer, and for its other models that have a CTC head and an attention decoder."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.components.ctc_search import ctc_greedy
from accel_asr.models.funasr import funasr_private
from accel_asr.models.funasr.architectures.base import Architecture
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.network import Network
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions


class Conformer(Architecture):
    """`beam` is FunASR's joint CTC and attention search. `greedy` uses the CTC head or, without one, a beam of 1."""

    methods = ("beam", "greedy")

    def __init__(self, config: Config, tokenizer: Any, options: FunasrOptions, place: str) -> None:
        super().__init__(config, tokenizer, options, place)
        if self.ctc_weight == 1:
            raise UserError(f"{place}: model_conf.ctc_weight is 1, which FunASR's own model cannot train with.")
        self._offer_ctc_beam()

    def decode(self, network: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        model = network.funasr_model
        encoded, lengths = self._encode_inputs(network, inputs)
        if settings.method == "greedy" and model.ctc is not None:
            hypotheses = ctc_greedy(model.ctc.log_softmax(encoded), lengths.tolist(), model.blank_id)
            return [self._decode_tokens(token_ids, model) for token_ids in hypotheses]
        # FunASR's search takes the `beam` best tokens at each step, so the beam cannot exceed the vocabulary.
        beam = min(settings.beam, model.vocab_size) if settings.method == "beam" else 1
        return self._decode_with_beam(model, encoded, lengths.tolist(), beam)

    def _decode_with_beam(self, model: Any, encoded: Tensor, lengths: list[int], beam: int) -> list[str]:
        """Runs FunASR's beam search on each row of `encoded`, (batch, frames, width), and returns the best texts."""
        search = funasr_private.take_beam_search(model, beam)
        ctc_layer = funasr_private.find_ctc_output_layer(model)
        texts = []
        with ExitStack() as hooks:
            # The search reads CTC's log-probabilities with NumPy, which has no bf16. On a GPU, autocast computes them
            # in fp32 anyway, but on a CPU it does not, so a hook casts the logits.
            if ctc_layer is not None:
                hooks.enter_context(ctc_layer.register_forward_hook(lambda layer, inputs, logits: logits.float()))
            for row, length in zip(encoded, lengths, strict=True):
                hypotheses = search(x=row[:length])  # best first, with their token ids in `yseq`
                texts.append(self._decode_tokens(hypotheses[0].yseq.tolist(), model) if hypotheses else "")
        return texts

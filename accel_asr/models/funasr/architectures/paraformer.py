"""Paraformer, a non-autoregressive model: a predictor finds the tokens' positions, and a decoder writes all at once.

The predictor gives each encoder frame a weight. Continuous integrate-and-fire (CIF) adds those weights up, and *fires*,
that is, emits one token's embedding, each time that the sum reaches 1.
"""

import contextlib
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.family import Output
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr import funasr_private
from accel_asr.models.funasr.architectures.base import Architecture
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.funasr_private import CifFunction
from accel_asr.models.funasr.network import Network
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions

# For the loss, FunASR scales a row's weights to sum to exactly its number of tokens, so rounding alone decides whether
# the last token fires. With the weights multiplied by this, it always fires.
_WEIGHT_SCALE_FOR_LOSS = 1.00001


def _run_cif_safely(
    cif: CifFunction, weight_scale: float, encoded: Tensor, weights: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Calls FunASR's `cif` in fp32 on `encoded`, (batch, frames, width), and the scaled (batch, frames) `weights`.

    `cif` fails if the batch's last row never fires, as with silence. So a row that fires once is appended to the
    batch, and removed from the results.
    """
    # Append one row to both tensors. Its first frame has the weight 1, so it fires there.
    weights = F.pad(weights.float() * weight_scale, (0, 0, 0, 1))
    weights[-1, 0] = 1
    encoded = F.pad(encoded.float(), (0, 0, 0, 0, 0, 1))
    embeddings, accumulated_weights = cif(encoded, weights, threshold)
    return embeddings[:-1], accumulated_weights[:-1]


def _use_safe_cif(weight_scale: float = 1.0) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which FunASR's predictors go through `_run_cif_safely`."""
    return funasr_private.wrap_cif(lambda cif: partial(_run_cif_safely, cif, weight_scale))


class ParaformerNetwork(Network):
    """Computes FunASR's own loss, with a CIF that accepts silent rows and does not depend on rounding."""

    def forward(self, waves: Tensor, frames: Tensor, **inputs: Any) -> Output:
        with _use_safe_cif(_WEIGHT_SCALE_FOR_LOSS):
            return super().forward(waves, frames, **inputs)


class Paraformer(Architecture):
    """Decodes in one pass, by taking the best token at each position that the predictor fires."""

    def __init__(self, config: Config, tokenizer: Any, options: FunasrOptions, place: str) -> None:
        super().__init__(config, tokenizer, options, place)
        # Despite its name, this key is 1 if the model appends an end token to each label, and otherwise 0.
        self.end_token_count = config_utils.get(config, "model_conf.predictor_bias", 0)
        if self.ctc_weight == 1:
            raise UserError(f"{place}: model_conf.ctc_weight is 1, which leaves a Paraformer no decoder.")
        self._offer_ctc_beam()

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*super().metrics, "predictor_loss")

    def build_network(self, funasr_model: Any, frontend: Frontend) -> Network:
        # The decoder's token embedding is read only by the glancing sampler, which in training replaces some of
        # the predictor's embeddings with those of the true tokens. With the sampler off (`sampling_ratio` is 0), the
        # embedding would be a trainable parameter that never gets a gradient.
        if not funasr_model.sampling_ratio and funasr_model.decoder.embed is not None:
            funasr_model.decoder.embed.requires_grad_(False)
        return ParaformerNetwork(funasr_model, frontend, self.metrics)

    def decode(self, network: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        model = network.funasr_model
        encoded, lengths = self._encode_inputs(network, inputs)
        with _use_safe_cif():
            embeddings, token_counts = model.calc_predictor(encoded, lengths)[:2]  # (batch, tokens, width), (batch,)
        token_counts = token_counts.round().long()  # the predictor's counts are floats
        max_tokens = int(token_counts.max())
        if max_tokens == 0:
            return [""] * len(token_counts)

        # A row with no tokens is decoded as if it had one, and cut to its true length below.
        decoded_counts = token_counts.clamp_min(1)
        scores, _ = model.cal_decoder_with_predictor(encoded, lengths, embeddings[:, :max_tokens], decoded_counts)
        rows = zip(scores.argmax(-1).tolist(), token_counts.tolist(), strict=True)
        return [self._decode_tokens(token_ids[:count], model) for token_ids, count in rows]

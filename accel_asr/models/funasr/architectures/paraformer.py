"""Paraformer: a predictor counts the tokens, and the decoder writes them all at once."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.family import Output
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr.architectures.base import Architecture, Network
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.options import FunasrDecoding

# For a loss, a row's weights are scaled to sum to its count of tokens, so rounding alone would decide whether the
# last token fires. This is enough to make it fire always.
FIRM = 1.00001

Fired = tuple[Tensor, Tensor]


def _fire(integrate: Callable[..., Fired], scale: float, hidden: Tensor, alphas: Tensor, threshold: float) -> Fired:
    """FunASR's integrate-and-fire fails if the last row never fires, so one that does is put after it."""
    alphas = F.pad(alphas.float() * scale, (0, 0, 0, 1))
    alphas[-1, 0] = 1
    embeddings, fires = integrate(F.pad(hidden.float(), (0, 0, 0, 0, 0, 1)), alphas, threshold)
    return embeddings[:-1], fires[:-1]


@contextlib.contextmanager
def _firing(scale: float = 1.0) -> Iterator[None]:
    from funasr.models.paraformer import cif_predictor

    theirs = {name: getattr(cif_predictor, name) for name in ("cif", "cif_v1")}
    vars(cif_predictor).update({name: partial(_fire, one, scale) for name, one in theirs.items()})
    try:
        yield
    finally:
        vars(cif_predictor).update(theirs)


class ParaformerNetwork(Network):
    def forward(self, *arguments: Any, **inputs: Any) -> Output:
        with _firing(FIRM):
            return super().forward(*arguments, **inputs)


class Paraformer(Architecture):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.end_tokens = configs.get(self.config, "model_conf.predictor_bias", 0)
        if self.ctc_weight == 1:
            raise UserError(f"{self.place}: model_conf.ctc_weight is 1, which leaves a Paraformer no decoder.")

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*super().metrics, "predictor_loss")

    def network(self, whole: Any, frontend: Frontend) -> Network:
        if not whole.sampling_ratio and whole.decoder.embed is not None:
            whole.decoder.embed.requires_grad_(False)  # only the sampler reads it
        return ParaformerNetwork(whole, frontend, self.metrics)

    def decode(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        whole = model.whole
        memory, lengths = self.encoded(whole.encode, *model.frontend(inputs["waves"], inputs["frames"]))
        with _firing():
            embeddings, counts = whole.calc_predictor(memory, lengths)[:2]
        counts = counts.round().long()
        if not (most := int(counts.max())):
            return [""] * len(counts)
        scores, _ = whole.cal_decoder_with_predictor(memory, lengths, embeddings[:, :most], torch.clamp_min(counts, 1))
        return [
            self.text(row[:size], whole) for row, size in zip(scores.argmax(-1).tolist(), counts.tolist(), strict=True)
        ]

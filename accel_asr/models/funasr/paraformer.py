"""Paraformer: a predictor counts the tokens, and the decoder writes them all at once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_asr.data.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.family import Output
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr.architecture import Architecture, Network
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.options import FunasrDecoding


@contextlib.contextmanager
def _any_row_may_be_silent() -> Iterator[None]:
    """FunASR's integrate-and-fire fails if the last row never fires, so one that does is put after it."""
    from funasr.models.paraformer import cif_predictor

    integrate = cif_predictor.cif_v1

    def with_one_more(hidden: Tensor, alphas: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        alphas = F.pad(alphas.float(), (0, 0, 0, 1))
        alphas[-1, 0] = 1
        embeddings, fires = integrate(F.pad(hidden.float(), (0, 0, 0, 0, 0, 1)), alphas, threshold)
        return embeddings[:-1], fires[:-1]

    cif_predictor.cif_v1 = with_one_more
    try:
        yield
    finally:
        cif_predictor.cif_v1 = integrate


class ParaformerNetwork(Network):
    def forward(self, *arguments: Any, **inputs: Any) -> Output:
        with _any_row_may_be_silent():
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
        with _any_row_may_be_silent():
            embeddings, counts = whole.calc_predictor(memory, lengths)[:2]
        counts = counts.round().long()
        if not (most := int(counts.max())):
            return [""] * len(counts)
        scores, _ = whole.cal_decoder_with_predictor(memory, lengths, embeddings[:, :most], torch.clamp_min(counts, 1))
        return [
            self.text(row[:size], whole) for row, size in zip(scores.argmax(-1).tolist(), counts.tolist(), strict=True)
        ]

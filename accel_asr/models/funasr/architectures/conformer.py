"""FunASR's Conformer, and the other models with CTC and an attention decoder."""

from contextlib import ExitStack
from typing import Any

from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import UserError
from accel_asr.models.conformer.search import ctc_greedy
from accel_asr.models.funasr.architectures.base import Architecture, Network
from accel_asr.models.funasr.options import FunasrDecoding


class Conformer(Architecture):
    methods = ("beam", "greedy")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.ctc_weight == 1:
            raise UserError(f"{self.place}: model_conf.ctc_weight is 1, which FunASR's own model cannot train with.")

    def decode(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        whole = model.whole
        memory, lengths = self.encoded(whole.encode, *model.frontend(inputs["waves"], inputs["frames"]))
        if settings.method == "greedy" and whole.ctc is not None:
            return [self.text(one, whole) for one in ctc_greedy(whole.ctc.log_softmax(memory), lengths.tolist())]
        whole.init_beam_search(
            token_list=[""] * whole.vocab_size,
            beam_size=min(settings.beam, whole.vocab_size) if settings.method == "beam" else 1,
            **({} if whole.ctc is not None else {"decoding_ctc_weight": 0.0}),
        )
        search, whole.beam_search = whole.beam_search, None  # as a part, it would give tensors second names
        with ExitStack() as hooks:
            # The CTC scorer reads its scores with NumPy, which has no bf16. Only a GPU's autocast makes them fp32.
            if head := getattr(whole.ctc, "ctc_lo", None):
                hooks.enter_context(head.register_forward_hook(lambda layer, inputs, logits: logits.float()))
            found = [search(x=row[:size]) for row, size in zip(memory, lengths.tolist(), strict=True)]
        return [self.text(best[0].yseq.tolist(), whole) if best else "" for best in found]

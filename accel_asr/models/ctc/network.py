"""A transformers CTC model, with the loss as a sum."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.family import Output
from accel_asr.models.pretrained.acoustic import Runner, parts_of


class Network(nn.Module):
    def __init__(self, model: Any, runner: Runner) -> None:
        super().__init__()
        self.runner, self.blank = runner, model.config.pad_token_id
        self.encoder, self.ctc = parts_of(model).values()
        self.whole: Any
        vars(self)["whole"] = model  # shares the parts; as a child, it would give each tensor a second name

    def train(self, mode: bool = True) -> "Network":
        self.whole.train(mode)
        return super().train(mode)

    def log_probs(self, **inputs: Any) -> Tensor:
        """(batch, frames, tokens)."""
        return self.runner(self.whole, self.encoder, inputs).float().log_softmax(-1)

    def forward(
        self, labels: Tensor, label_lengths: list[int], log_probs: Tensor | None = None, **inputs: Any
    ) -> Output:
        scores = (self.log_probs(**inputs) if log_probs is None else log_probs).transpose(0, 1)
        return Output(F.ctc_loss(scores, labels, inputs["frames"], label_lengths, self.blank, "sum"))  # type: ignore[arg-type]

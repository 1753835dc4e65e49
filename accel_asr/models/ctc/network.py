"""The network of the `ctc` family: a transformers CTC model whose loss is a sum over the micro-batch."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.family import Output
from accel_asr.models.pretrained.ctc_models import find_parts
from accel_asr.models.pretrained.encoder_inputs import EncoderRunner


class Network(nn.Module):
    """Wraps a transformers model, so that checkpoints call its parts `encoder` and `ctc` in every architecture."""

    hf_model: Any  # the wrapped model, which shares its modules with this one

    def __init__(self, hf_model: Any, runner: EncoderRunner) -> None:
        super().__init__()
        self.runner = runner
        self.blank = hf_model.config.pad_token_id
        self.encoder, self.ctc = find_parts(hf_model)
        # Plain assignment would register `hf_model` as a submodule, which would give each tensor a second name.
        vars(self)["hf_model"] = hf_model

    def train(self, mode: bool = True) -> "Network":
        self.hf_model.train(mode)  # it is not a registered submodule, and has a dropout layer of its own
        return super().train(mode)

    def log_probs(self, **inputs: Any) -> Tensor:
        """Returns the tokens' log-probabilities in fp32, of shape (batch, frames, tokens)."""
        return self.runner(self.hf_model, self.encoder, inputs).float().log_softmax(-1)

    def forward(
        self, labels: Tensor, label_lengths: list[int], log_probs: Tensor | None = None, **inputs: Any
    ) -> Output:
        """Returns the summed CTC loss on the result of `CtcFamily.collate`.

        `inputs["frames"]` holds each row's number of output frames. Validation passes in the `log_probs` that decoding
        has already computed.
        """
        if log_probs is None:
            log_probs = self.log_probs(**inputs)
        frames_first = log_probs.transpose(0, 1)
        loss = F.ctc_loss(frames_first, labels, inputs["frames"], label_lengths, self.blank, "sum")  # type: ignore[arg-type]
        return Output(loss)

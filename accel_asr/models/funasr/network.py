"""The module that the trainer sees: the front end and one of FunASR's models, from audio samples to the loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from accel_asr.models.family import Output
from accel_asr.models.funasr.frontend import Frontend

# For each of our metrics, its name in the statistics that FunASR's models return.
FUNASR_METRIC_NAMES = {
    "acc": "acc",
    "tag_acc": "acc_rich",  # SenseVoice's accuracy on its tags of language, emotion, event and text normalisation
    "ctc_loss": "loss_ctc",
    "attention_loss": "loss_att",
    "predictor_loss": "loss_pre",  # Paraformer's error in predicting the number of tokens
}


class Network(nn.Module):
    """Wraps a FunASR model so that its tensors keep the names that they have in FunASR's `model.pt`.

    To that end, the model's children are registered as this module's own, and `funasr_model` is not a submodule.
    """

    def __init__(self, funasr_model: nn.Module, frontend: Frontend, metrics: Sequence[str]) -> None:
        super().__init__()
        self.frontend = frontend
        self.metrics = metrics
        for name, child in funasr_model.named_children():
            self.add_module(name, child)
        self.funasr_model: Any
        vars(self)["funasr_model"] = funasr_model  # a plain assignment would register it as a submodule

    def train(self, mode: bool = True) -> "Network":
        self.funasr_model.training = mode  # it is not a submodule, so `train` reaches its children but not itself
        return super().train(mode)

    def forward(self, waves: Tensor, frames: Tensor, **inputs: Any) -> Output:
        """Returns the loss and the metrics as sums over the batch.

        `waves` is (batch, samples), and `frames` has each row's number of filter-bank frames. `inputs` holds what
        `Architecture.collate` returns: the padded labels in `text`, their `lengths`, and `count`. FunASR's losses
        are means over `count` tokens or utterances.
        """
        features, stacks = self.frontend(waves, frames)  # `stacks` has each row's length after frame stacking
        mean_loss, statistics, _ = self.funasr_model(features, stacks, inputs["text"], inputs["lengths"])
        metrics = {}
        for name in self.metrics:
            # The decoder's accuracy is always a mean over the tokens, with one end token for each row.
            count = inputs["lengths"].sum() + len(waves) if name == "acc" else inputs["count"]
            mean = statistics[FUNASR_METRIC_NAMES[name]].float().sum()  # FunASR gives scalars the shape (1,)
            metrics[name] = (mean * count, count)
        return Output(mean_loss.float().sum() * inputs["count"], metrics)

"""The base class of the networks that wrap one transformers model, which writes a transcript after a prompt."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment
from accel_asr.models.family import Output
from accel_asr.models.pretrained.causal_lm import train_unfrozen_parts


class PromptedNetwork(nn.Module):
    """Gives the model's parts the same names in every architecture. Its inputs come from `PromptedFamily.collate`."""

    hf_model: Any  # the wrapped model, which shares its modules with this one

    def __init__(self, hf_model: Any, parts: Mapping[str, str], extractor: Any, augment: SpecAugmentSection) -> None:
        """`parts` maps the name of each part to the path of its module in `hf_model`."""
        super().__init__()
        for name, path in parts.items():
            self.add_module(name, hf_model.get_submodule(path))
        # Plain assignment would register `hf_model` as a submodule, which would give each tensor a second name.
        vars(self)["hf_model"] = hf_model
        self._filter_banks = getattr(extractor, "filter_banks_per_frame", 1)
        self._augment = augment

    def train(self, mode: bool = True) -> "PromptedNetwork":
        """Sets the mode, but keeps a frozen part in eval mode."""
        self.hf_model.train(mode)
        super().train(mode)
        train_unfrozen_parts(list(self.children()), mode)
        return self

    def features(self, inputs: Inputs) -> Tensor:
        """Returns the features, of shape (batch, frames, width). In training they are masked by SpecAugment."""
        if not (self.training and self._augment.enabled):
            return inputs["features"]
        return spec_augment(inputs["features"], inputs["feature_mask"].sum(1), self._augment, self._filter_banks)

    def forward(self, encoded: Any = None, **inputs: Any) -> Output:
        """Returns the loss on the answers. Validation passes in the result of `encode`, which decoding has computed."""
        return self.answer_loss(self.encode(inputs) if encoded is None else encoded, inputs)

    def encode(self, inputs: Inputs) -> Any:
        """Runs the speech encoder, and returns whatever the next two methods need of it."""
        raise NotImplementedError

    def answer_loss(self, encoded: Any, inputs: Inputs) -> Output:
        raise NotImplementedError

    def generate(self, encoded: Any, inputs: Inputs, settings: GenerationConfig) -> list[list[int]]:
        """Returns the tokens that the model writes after the first `decoding_starts` tokens of each row."""
        raise NotImplementedError

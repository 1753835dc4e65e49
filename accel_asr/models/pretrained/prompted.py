"""A causal language model whose prompt holds speech: its loss, and the text that it goes on with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationConfig

from accel_asr.models.components.features import length_mask
from accel_asr.models.family import Output
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.pretrained.tokens import token_loss


def train_what_learns(parts: Sequence[nn.Module], mode: bool) -> None:
    """A part that learns nothing gains nothing from its dropout."""
    for part in parts:
        part.train(mode and any(parameter.requires_grad for parameter in part.parameters()))


def transcript_loss(llm: Any, embedded: Tensor, places: Tensor, targets: Tensor) -> Output:
    """Padding comes last, so causal attention needs no mask."""

    def only_the_transcript(module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        return (arguments[0].flatten(0, 1)[None, places],)

    # A hook, since some models scale or cap their logits after the head.
    with llm.get_output_embeddings().register_forward_pre_hook(only_the_transcript):
        return token_loss(llm(inputs_embeds=embedded, use_cache=False).logits[0], targets)


def generate(llm: Any, embedded: Tensor, prompt_lengths: Sequence[int], settings: GenerationConfig) -> list[list[int]]:
    width = max(prompt_lengths)
    prompts = [F.pad(row[:size], (0, 0, width - size, 0)) for row, size in zip(embedded, prompt_lengths, strict=True)]
    mask = length_mask(torch.tensor(prompt_lengths, device=embedded.device), width).flip(1).long()
    llm.generation_config = settings  # or its own would fill the gaps
    with transformers_silenced():
        return llm.generate(
            inputs_embeds=torch.stack(prompts), attention_mask=mask, generation_config=settings, synced_gpus=False
        ).tolist()

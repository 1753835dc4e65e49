"""The loss and the decoding of a causal language model whose prompt contains speech embeddings.

Its input is `embedded`, of shape (batch, positions, width). Each row holds the embeddings of the prompt with the speech
in it, then those of the transcript, and then padding.
"""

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


def train_unfrozen_parts(parts: Sequence[nn.Module], mode: bool) -> None:
    """Calls `train(mode)` on each module, but keeps a wholly frozen one in eval mode, as dropout would not help it."""
    for part in parts:
        is_trainable = any(parameter.requires_grad for parameter in part.parameters())
        part.train(mode and is_trainable)


def loss_at_places(model: Any, places: Tensor, targets: Tensor, **model_inputs: Any) -> Output:
    """Runs a transformers model that writes text, and returns its loss on the transcripts.

    `targets` holds the tokens that have a loss. For each of them, `places` holds the position that predicts it, as an
    index into the flattened (batch * positions) axis.
    """

    def select_places(head: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        (hidden_states,) = arguments
        return (hidden_states.flatten(0, 1)[None, places],)

    # Only those positions need logits. A hook on the output layer (the head) selects them. The head cannot be called
    # directly, because some models scale or cap the logits after it.
    # Padding comes last in each row, so causal attention needs no mask.
    with model.get_output_embeddings().register_forward_pre_hook(select_places):
        logits = model(**model_inputs, use_cache=False).logits[0]
        return token_loss(logits, targets)


def generate(llm: Any, embedded: Tensor, prompt_lengths: Sequence[int], settings: GenerationConfig) -> list[list[int]]:
    """Returns the tokens that the model writes after each row's prompt. The rest of each row is ignored."""
    # transformers generates after the last position, so the prompts are padded on the left.
    max_length = max(prompt_lengths)
    prompts = [
        F.pad(row[:length], (0, 0, max_length - length, 0))
        for row, length in zip(embedded, prompt_lengths, strict=True)
    ]
    mask = length_mask(torch.tensor(prompt_lengths, device=embedded.device), max_length).flip(1).long()
    llm.generation_config = settings  # otherwise the model's own config would supply whatever `settings` leaves unset
    # Each rank decodes on its own. With `synced_gpus`, transformers would make the ranks wait for each other per token.
    with transformers_silenced():
        generated = llm.generate(
            inputs_embeds=torch.stack(prompts), attention_mask=mask, generation_config=settings, synced_gpus=False
        )
    return generated.tolist()

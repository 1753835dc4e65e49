"""Scores the cells of a transducer's lattice without the (batch, frames, labels, vocabulary) tensor of logits.

The loss needs only a few log-probabilities of each cell. So the logits are computed for one chunk of cells at a time,
dropped, and computed again in the backward pass.

Under autocast the matrix products are in half precision. The softmax and all sums over chunks are in fp32.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from accel_asr.models.transducer.lattice import TOKEN_SCORES

# The logits in one chunk. A CPU is fastest if they stay in its cache, and a GPU if its kernels are few and large.
_CPU_CHUNK_LOGITS = 1 << 22
_GPU_CHUNK_LOGITS = 1 << 26
# The backward pass skips a cell whose gradient is below this share of the largest, which is fp32's rounding error.
# Almost no path goes through the corners of the lattice, so that spares much of it.
_NEGLIGIBLE_SHARE = 2.0**-24
# The backward pass scales the cells' gradients so that the largest has this size. fp16 then loses none that it keeps.
_LARGEST_GRADIENT = 256.0


@dataclass(frozen=True)
class Cells:
    """Some cells of a micro-batch's lattices. Each names a row of the encoder's states, and one of the decoder's."""

    encoder_rows: Tensor
    decoder_rows: Tensor
    tokens: Tensor  # (cells, 2): the blank, and the next label

    def __getitem__(self, index: Tensor | slice) -> "Cells":
        return Cells(self.encoder_rows[index], self.decoder_rows[index], self.tokens[index])

    def chunks(self, head_weight: Tensor) -> Iterator[slice]:
        budget = _CPU_CHUNK_LOGITS if head_weight.device.type == "cpu" else _GPU_CHUNK_LOGITS
        size = max(1, budget // max(head_weight.shape))  # a small vocabulary leaves the hidden states as the largest
        return (slice(start, start + size) for start in range(0, len(self.tokens), size))

    def add_states(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        return encoded.index_select(0, self.encoder_rows) + decoded.index_select(0, self.decoder_rows)


class _Head:
    """The joint's output layer in the type that it computes in. The tokens and the durations each have a softmax."""

    def __init__(self, weight: Tensor, bias: Tensor, token_count: int, dtype: torch.dtype) -> None:
        self._weight = weight.to(dtype)
        self._bias = bias.to(dtype)
        self._token_rows = slice(token_count)
        self._duration_rows = slice(token_count, None) if token_count < len(weight) else None

    def _logits(self, hidden: Tensor, rows: slice) -> Tensor:
        return F.linear(hidden, self._weight[rows], self._bias[rows])

    def scores(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        scores = self._logits(hidden, self._token_rows).log_softmax(1, dtype=torch.float32).gather(1, tokens)
        if self._duration_rows is None:
            return scores
        return torch.cat([scores, self._logits(hidden, self._duration_rows).log_softmax(1, dtype=torch.float32)], dim=1)

    def _logit_gradients(self, hidden: Tensor, tokens: Tensor, of_scores: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields the gradient of each softmax's logits. Through a log-softmax, g becomes g - softmax * sum(g)."""
        of_tokens = of_scores[:, :TOKEN_SCORES]
        softmax = self._logits(hidden, self._token_rows).softmax(1, dtype=torch.float32)
        yield self._token_rows, softmax.mul_(-of_tokens.sum(1, keepdim=True)).scatter_add_(1, tokens, of_tokens)
        if self._duration_rows is not None:
            of_durations = of_scores[:, TOKEN_SCORES:]
            softmax = self._logits(hidden, self._duration_rows).softmax(1, dtype=torch.float32)
            yield self._duration_rows, of_durations - softmax * of_durations.sum(1, keepdim=True)

    def backward(
        self, hidden: Tensor, tokens: Tensor, of_scores: Tensor, of_weight: Tensor | None, of_bias: Tensor | None
    ) -> Tensor:
        """Takes the gradient of `scores`, and returns that of `hidden`. It adds to those of the weight and the bias."""
        of_hidden = torch.zeros_like(hidden)
        for rows, of_logits in self._logit_gradients(hidden, tokens, of_scores):
            rounded = of_logits.to(hidden.dtype)
            of_hidden.addmm_(rounded, self._weight[rows])
            if of_bias is not None:
                of_bias[rows] += of_logits.sum(0)
            if of_weight is None:
                continue
            if hidden.dtype == torch.bfloat16:
                of_weight[rows] += rounded.T @ hidden
            else:  # this sums over all cells of the chunk, which could overflow fp16 whatever the loss scale
                of_weight[rows].addmm_(of_logits.T, hidden.float())
        return of_hidden


class ChunkedScores(torch.autograd.Function):
    """Returns each cell's log-probabilities of the blank, the next label and the durations: (cells, 2 + durations)."""

    @staticmethod
    def forward(
        ctx: Any,
        encoded: Tensor,
        decoded: Tensor,
        weight: Tensor,
        bias: Tensor,
        token_count: int,
        activation: Callable[[Tensor], Tensor],
        cells: Cells,
    ) -> Tensor:
        """`encoded` and `decoded` are (rows, width). `weight` and `bias` are those of the joint's head."""
        device_type = encoded.device.type
        ctx.dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
        ctx.token_count = token_count
        ctx.activation = activation
        ctx.cells = cells
        ctx.save_for_backward(encoded, decoded, weight, bias)

        head = _Head(weight, bias, token_count, ctx.dtype)
        scores = encoded.new_empty(len(cells.tokens), TOKEN_SCORES + len(weight) - token_count, dtype=torch.float32)
        with torch.autocast(device_type, enabled=False):
            for chunk in cells.chunks(weight):
                hidden = activation(cells[chunk].add_states(encoded, decoded)).to(ctx.dtype)
                scores[chunk] = head.scores(hidden, cells.tokens[chunk])
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_scores: Tensor) -> tuple[Tensor | None, ...]:
        """A name such as `of_scores` is the gradient of `scores`."""
        encoded, decoded, weight, bias = (tensor.detach() for tensor in ctx.saved_tensors)
        sizes = of_scores[:, :TOKEN_SCORES].abs().sum(1)
        largest = sizes.max().clamp_min(torch.finfo(torch.float32).tiny)  # all are 0 in a filler micro-batch
        kept = (sizes <= largest * _NEGLIGIBLE_SHARE).logical_not().nonzero()[:, 0]  # a NaN is kept, and shows
        cells = ctx.cells[kept]
        of_scores = of_scores[kept] / largest * _LARGEST_GRADIENT

        gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if is_needed else None
            for tensor, is_needed in zip((encoded, decoded, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        of_encoded, of_decoded, of_weight, of_bias = gradients
        head = _Head(weight, bias, ctx.token_count, ctx.dtype)
        with torch.autocast(encoded.device.type, enabled=False):
            for chunk in cells.chunks(weight):
                summed = cells[chunk].add_states(encoded, decoded).requires_grad_()
                with torch.enable_grad():  # the activation is left to autograd, since a config may name any
                    hidden = ctx.activation(summed).to(ctx.dtype)
                of_hidden = head.backward(hidden, cells.tokens[chunk], of_scores[chunk], of_weight, of_bias)
                (of_summed,) = torch.autograd.grad(hidden, summed, of_hidden)
                if of_encoded is not None:
                    of_encoded.index_add_(0, cells.encoder_rows[chunk], of_summed.float())
                if of_decoded is not None:
                    of_decoded.index_add_(0, cells.decoder_rows[chunk], of_summed.float())
        scale = largest / _LARGEST_GRADIENT
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None, None

"""The joint network of a transducer, and its loss without the (batch, frames, labels, vocabulary) tensor of logits.

The joint adds a frame of the encoder to a state of the decoder, and predicts the next token from that sum. Each such
pair is a cell of the lattice, which `lattice.py` describes. The loss needs only a few log-probabilities of each cell.
So the logits are computed for one chunk of cells at a time, dropped, and computed again in the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from accel_asr.models.transducer.lattice import TOKEN_SCORES, lattice_loss

# The logits in one chunk. A CPU is fastest if they stay in its cache, and a GPU if its kernels are few and large.
_CPU_CHUNK_LOGITS = 1 << 22
_GPU_CHUNK_LOGITS = 1 << 26
# The backward pass skips a cell if paths pass through it this much more rarely than through the first cell. That is
# fp32's rounding error, and it spares most of the lattice.
_NEGLIGIBLE_SHARE = 2.0**-24
# The backward pass scales the cells' gradients so that the largest has this size. fp16 then loses none that it keeps.
_LARGEST_GRADIENT = 256.0


class Joint(nn.Module):
    """The joint network. Its `head` has a row for each token, and then one for each duration. RNN-T has none."""

    def __init__(
        self, head: nn.Linear, activation: Callable[[Tensor], Tensor], blank: int, durations: Sequence[int]
    ) -> None:
        super().__init__()
        self.head = head
        self.activation = activation
        self.blank = blank
        self.durations = tuple(durations)
        self.token_count = head.out_features - len(durations)

    def log_probs(self, encoded: Tensor, decoded: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities of the tokens and of the durations for pairs of states, in fp32."""
        logits = self.head(self.activation(encoded + decoded)).float()
        return logits[..., : self.token_count].log_softmax(-1), logits[..., self.token_count :].log_softmax(-1)

    def forward(
        self, encoded: Tensor, decoded: Tensor, labels: Tensor, frames: Sequence[int], label_lengths: Sequence[int]
    ) -> Tensor:
        """Returns each row's loss.

        `encoded` is (batch, frames, width). `decoded` is (batch, labels + 1, width), and holds the decoder's state
        before each label and after the last. `labels` is (batch, labels). Padding is never read.
        """
        rows, frame_count, _ = encoded.shape
        width = decoded.shape[1]
        lengths = torch.tensor([frames, label_lengths], pin_memory=encoded.is_cuda)  # so that the copy does not wait
        frame_counts, label_counts = lengths.to(encoded.device, non_blocking=True)
        cell_count = sum(
            length * (label_length + 1) for length, label_length in zip(frames, label_lengths, strict=True)
        )
        row, frame, written = _list_cells(frame_counts, label_counts + 1, cell_count)
        next_labels = F.pad(labels, (0, 1))[row, written].where(written < label_counts[row], self.blank)
        cells = _Cells(
            encoder_rows=row * frame_count + frame,
            decoder_rows=row * width + written,
            tokens=torch.stack([torch.full_like(next_labels, self.blank), next_labels], dim=1),
        )
        packed = _ChunkedScores.apply(
            encoded.flatten(0, 1), decoded.flatten(0, 1), self.head.weight, self.head.bias, self, cells
        )
        scores = packed.new_zeros(rows, frame_count, width, packed.shape[1]).index_put_((row, frame, written), packed)
        return lattice_loss(scores, frame_counts, label_counts, self.durations)


def _list_cells(frames: Tensor, widths: Tensor, cell_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the row, the frame and the number of written labels of each cell that is not padding."""
    sizes = frames * widths
    row = torch.repeat_interleave(sizes, output_size=cell_count)  # the size spares the host a wait for the GPU
    within_row = torch.arange(cell_count, device=sizes.device) - (sizes.cumsum(0) - sizes)[row]
    return row, within_row // widths[row], within_row % widths[row]


@dataclass(frozen=True)
class _Cells:
    """Some cells of a micro-batch's lattices. The rows are those of the states, flattened over the batch."""

    encoder_rows: Tensor
    decoder_rows: Tensor
    tokens: Tensor  # (cells, 2): the blank, and the next label

    def __getitem__(self, index: Tensor | slice) -> "_Cells":
        return _Cells(self.encoder_rows[index], self.decoder_rows[index], self.tokens[index])

    def chunks(self, head_weight: Tensor) -> Iterator[slice]:
        budget = _CPU_CHUNK_LOGITS if head_weight.device.type == "cpu" else _GPU_CHUNK_LOGITS
        size = max(1, budget // max(head_weight.shape))  # a small vocabulary leaves the hidden states as the largest
        return (slice(start, start + size) for start in range(0, len(self.tokens), size))

    def add_states(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        return encoded.index_select(0, self.encoder_rows) + decoded.index_select(0, self.decoder_rows)


class _ChunkedScores(torch.autograd.Function):
    """Returns each cell's log-probabilities of the blank, the next label and the durations, as (cells, 2 + durations).

    Under autocast the matrix products are in half precision. The softmax and all sums over chunks are in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any, encoded: Tensor, decoded: Tensor, weight: Tensor, bias: Tensor, joint: Joint, cells: _Cells
    ) -> Tensor:
        device_type = encoded.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        ctx.dtype = torch.get_autocast_dtype(device_type) if is_autocast else weight.dtype
        ctx.joint = joint
        ctx.cells = cells
        ctx.save_for_backward(encoded, decoded, weight, bias)

        with torch.autocast(device_type, enabled=False):
            token_head, duration_head = _split_head(weight, bias, joint.token_count, ctx.dtype)
            scores = encoded.new_empty(len(cells.tokens), TOKEN_SCORES + len(joint.durations), dtype=torch.float32)
            for chunk in cells.chunks(weight):
                hidden = joint.activation(cells[chunk].add_states(encoded, decoded)).to(ctx.dtype)
                token_scores = token_head.logits(hidden).log_softmax(1, dtype=torch.float32)
                scores[chunk, :TOKEN_SCORES] = token_scores.gather(1, cells.tokens[chunk])
                if joint.durations:
                    scores[chunk, TOKEN_SCORES:] = duration_head.logits(hidden).log_softmax(1, dtype=torch.float32)
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, score_gradients: Tensor) -> tuple[Tensor | None, ...]:
        encoded, decoded, weight, bias = ctx.saved_tensors
        joint = ctx.joint
        sizes = score_gradients[:, :TOKEN_SCORES].abs().sum(1)
        largest = sizes.max().clamp_min(torch.finfo(torch.float32).tiny)  # all are 0 in a filler micro-batch
        kept = (sizes <= largest * _NEGLIGIBLE_SHARE).logical_not().nonzero()[:, 0]  # a NaN is kept, and shows
        cells = ctx.cells[kept]
        score_gradients = score_gradients[kept] / largest * _LARGEST_GRADIENT

        gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if is_needed else None
            for tensor, is_needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        ]
        encoded_gradient, decoded_gradient, weight_gradient, bias_gradient = gradients
        with torch.autocast(encoded.device.type, enabled=False):
            heads = _split_head(weight, bias, joint.token_count, ctx.dtype)
            for chunk in cells.chunks(weight):
                with torch.enable_grad():
                    summed = cells[chunk].add_states(encoded.detach(), decoded.detach()).requires_grad_()
                    hidden = joint.activation(summed).to(ctx.dtype)
                hidden_gradient = torch.zeros_like(hidden)
                for head, logit_gradient in _logit_gradients(
                    heads, hidden, cells.tokens[chunk], score_gradients[chunk]
                ):
                    if bias_gradient is not None:
                        bias_gradient[head.rows] += logit_gradient.sum(0)
                    logit_gradient = logit_gradient.to(ctx.dtype)
                    hidden_gradient.addmm_(logit_gradient, head.weight)
                    if weight_gradient is not None:
                        _add_product(weight_gradient[head.rows], logit_gradient.T, hidden)
                (summed_gradient,) = torch.autograd.grad(hidden, summed, hidden_gradient)
                if encoded_gradient is not None:
                    encoded_gradient.index_add_(0, cells.encoder_rows[chunk], summed_gradient.float())
                if decoded_gradient is not None:
                    decoded_gradient.index_add_(0, cells.decoder_rows[chunk], summed_gradient.float())
        scale = largest / _LARGEST_GRADIENT
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None


@dataclass(frozen=True)
class _HeadPart:
    """The rows of the head that share one softmax: those of the tokens, or those of the durations."""

    rows: slice
    weight: Tensor
    bias: Tensor

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias)


def _split_head(weight: Tensor, bias: Tensor, token_count: int, dtype: torch.dtype) -> list[_HeadPart]:
    parts = (slice(token_count), slice(token_count, None))
    return [_HeadPart(rows, weight[rows].to(dtype), bias[rows].to(dtype)) for rows in parts]


def _logit_gradients(
    heads: Sequence[_HeadPart], hidden: Tensor, tokens: Tensor, score_gradients: Tensor
) -> Iterator[tuple[_HeadPart, Tensor]]:
    """Yields the gradient of each part's logits. Through a log-softmax, a gradient g becomes g - softmax * sum(g)."""
    token_head, duration_head = heads
    of_tokens = score_gradients[:, :TOKEN_SCORES]
    of_durations = score_gradients[:, TOKEN_SCORES:]
    probabilities = token_head.logits(hidden).softmax(1, dtype=torch.float32)
    yield token_head, probabilities.mul_(-of_tokens.sum(1, keepdim=True)).scatter_add_(1, tokens, of_tokens)
    if of_durations.numel():
        probabilities = duration_head.logits(hidden).softmax(1, dtype=torch.float32)
        yield duration_head, of_durations - probabilities * of_durations.sum(1, keepdim=True)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds a matrix product to a sum in fp32."""
    if left.dtype == torch.bfloat16:
        total += left @ right
    else:  # a sum over all cells of a chunk could overflow fp16, whatever the loss scale
        total.addmm_(left.float(), right.float())

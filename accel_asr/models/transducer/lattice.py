"""The loss of a transducer, which sums the probabilities of all paths through its lattice.

A cell (t, u) of the lattice stands for frame t with u labels written. A path starts at (0, 0), and each of its arcs
writes either a blank or the next label. It ends with a blank that reaches (frames, labels).

- In RNN-T, a blank moves on by one frame, and a label stays on its frame.
- In TDT (the token-and-duration transducer), either moves on by a predicted duration. A blank never has duration 0.

The cells with the same t + u form a diagonal. No arc stays within one, so each is computed at once for the whole batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# The first two scores of a cell. Those of the durations follow them.
BLANK = 0
LABEL = 1
TOKEN_SCORES = 2


def lattice_loss(scores: Tensor, frames: Tensor, label_lengths: Tensor, durations: Sequence[int]) -> Tensor:
    """Returns each row's negative log-likelihood, in fp32.

    `scores` is (batch, frames, labels + 1, 2 + durations). It holds each cell's log-probabilities of the blank, of the
    next label, and of each duration. `durations` is empty for RNN-T. Scores beyond a row's lengths are never read.
    """
    # A path's log-probability runs into the hundreds, where fp32 keeps only four decimals. An Apple GPU has no fp64.
    scores = scores.to(torch.float32 if scores.is_mps else torch.float64)
    arcs = _by_diagonal(_score_arcs(scores, frames, label_lengths, durations))
    return -_SumOverPaths.apply(arcs, frames + label_lengths, label_lengths).float()


def _score_arcs(scores: Tensor, frames: Tensor, label_lengths: Tensor, durations: Sequence[int]) -> Tensor:
    """Returns the log-probabilities of the arcs that leave each cell, as (frames, reach, 2, batch, labels + 1).

    The arc at [t, k, j, row, u] leads k + 1 diagonals on, and writes j labels. It is -inf if there is no such arc.
    """
    blank, label, *duration_scores = scores.permute(3, 1, 0, 2).unbind()  # each is (frames, batch, labels + 1)
    frame_count, _, width = blank.shape
    frames_left = frames[:, None] - torch.arange(frame_count, device=scores.device)[:, None, None]
    labels_left = label_lengths[:, None] - torch.arange(width, device=scores.device)
    impossible = blank.new_full((), -math.inf).expand_as(blank)

    # These map a duration to the scores of the arcs that have it.
    blank_arcs = {1: blank}
    label_arcs = {0: label}
    if durations:
        by_duration = dict(zip(durations, duration_scores, strict=True))
        blank_arcs = {duration: blank + score for duration, score in by_duration.items() if duration}
        label_arcs = {duration: label + score for duration, score in by_duration.items()}

    reach = max(label_arcs) + 1
    arcs = [[impossible, impossible] for _ in range(reach)]
    for duration, score in blank_arcs.items():
        arcs[duration - 1][BLANK] = score.where((duration <= frames_left) & (labels_left >= 0), impossible)
    for duration, score in label_arcs.items():  # a label must leave a frame for the last blank
        arcs[duration][LABEL] = score.where((duration < frames_left) & (labels_left > 0), impossible)
    return torch.stack([arc for pair in arcs for arc in pair], dim=1).unflatten(1, (reach, 2))


def _by_diagonal(arcs: Tensor) -> Tensor:
    """Moves the arcs of cell (t, u) from index t of the first dimension to index t + u."""
    frame_count, *_, width = arcs.shape
    diagonals = torch.arange(frame_count + width - 1, device=arcs.device)
    frame = diagonals[:, None, None, None, None] - torch.arange(width, device=arcs.device)
    in_lattice = frame.clamp(0, frame_count - 1)
    return arcs.gather(0, in_lattice.expand(-1, *arcs.shape[1:])).masked_fill_(frame != in_lattice, -math.inf)


def _arc_ends(cells: Tensor, reach: int) -> Tensor:
    """Returns a view of the value at the end of each arc, in the arcs' shape (diagonals, reach, 2, batch, labels + 1).

    `cells` is (diagonals + reach, batch, labels + 2). It is larger than the lattice, so that every arc ends inside it.
    """
    return cells[1:].unfold(0, reach, 1).unfold(2, 2, 1).permute(0, 3, 4, 1, 2)


class _SumOverPaths(torch.autograd.Function):
    """Returns the log of the summed probability of each row's paths. Autograd would record every diagonal instead."""

    @staticmethod
    def forward(ctx: Any, arcs: Tensor, last_diagonals: Tensor, label_lengths: Tensor) -> Tensor:
        diagonals, reach, _, rows, width = arcs.shape
        # The log-probability of getting from each cell to the row's end, which the literature calls beta.
        to_end = arcs.new_full((diagonals + reach, rows, width + 1), -math.inf)
        to_end[last_diagonals, torch.arange(rows, device=arcs.device), label_lengths] = arcs.new_zeros(())
        after_arcs = _arc_ends(to_end, reach)
        for diagonal in reversed(range(diagonals)):
            through_arcs = (arcs[diagonal] + after_arcs[diagonal]).flatten(0, 1)
            total = through_arcs.logcumsumexp(0)[-1]  # one kernel on a GPU, where `logsumexp` launches several
            to_end[diagonal, :, :width].clamp_(min=total)  # this keeps the 0 at a row's end, which no arc leaves
        ctx.save_for_backward(arcs, to_end)
        return to_end[0, :, 0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """An arc's gradient is the probability that a path takes it. That flows from the start through the lattice."""
        arcs, to_end = ctx.saved_tensors
        diagonals, reach, _, _, width = arcs.shape
        before_arcs = to_end[:diagonals, None, None, :, :width]
        before_arcs = before_arcs.masked_fill(before_arcs.isneginf(), 0)  # or a dead end would give -inf - -inf
        flow = (arcs + _arc_ends(to_end, reach)).sub_(before_arcs).exp_()  # so far, given that a path is in the cell
        in_cell = torch.zeros_like(to_end)
        in_cell[0, :, 0] = gradient
        for diagonal in range(diagonals):
            leaving = flow[diagonal].mul_(in_cell[diagonal, :, :width])
            reached = in_cell[diagonal + 1 : diagonal + 1 + reach]
            reached[..., :-1].add_(leaving[:, BLANK])
            reached[..., 1:].add_(leaving[:, LABEL])
        return flow, None, None

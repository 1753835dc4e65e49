"""The joint network of a transducer, with its loss.

The joint adds a frame of the encoder to a state of the decoder, and predicts the next token from that sum. Each such
pair is a cell of the lattice. `chunked_scores.py` scores the cells, and `lattice.py` sums over the paths through them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.transducer.chunked_scores import Cells, ChunkedScores
from accel_asr.models.transducer.lattice import lattice_loss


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
        """Returns each row's loss. The arguments are those of `score_lattices`."""
        return lattice_loss(*self.score_lattices(encoded, decoded, labels, frames, label_lengths), self.durations)

    def score_lattices(
        self, encoded: Tensor, decoded: Tensor, labels: Tensor, frames: Sequence[int], label_lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the scores of the cells and the two lengths of each row, as `lattice_loss` takes them.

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
        cells = Cells(
            encoder_rows=row * frame_count + frame,
            decoder_rows=row * width + written,
            tokens=torch.stack([torch.full_like(next_labels, self.blank), next_labels], dim=1),
        )
        states = (encoded.flatten(0, 1), decoded.flatten(0, 1))
        packed = ChunkedScores.apply(
            *states, self.head.weight, self.head.bias, self.token_count, self.activation, cells
        )
        scores = packed.new_zeros(rows, frame_count, width, packed.shape[1]).index_put_((row, frame, written), packed)
        return scores, frame_counts, label_counts


def _list_cells(frames: Tensor, widths: Tensor, cell_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the row, the frame and the number of written labels of each cell that is not padding."""
    sizes = frames * widths
    row = torch.repeat_interleave(sizes, output_size=cell_count)  # the size spares the host a wait for the GPU
    within_row = torch.arange(cell_count, device=sizes.device) - (sizes.cumsum(0) - sizes)[row]
    return row, within_row // widths[row], within_row % widths[row]

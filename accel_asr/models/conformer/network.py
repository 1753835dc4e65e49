"""The whole Conformer model, from audio samples to the joint CTC and attention loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.features import Features, length_mask
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment
from accel_asr.models.components.vocabulary import BLANK, BOUNDARY
from accel_asr.models.conformer.decoder import Decoder
from accel_asr.models.conformer.encoder import Encoder
from accel_asr.models.conformer.options import ConformerOptions
from accel_asr.models.family import Output

PADDING = BLANK  # labels are padded with the blank, which no transcript holds

# The odds of a blank against all other tokens in an untrained CTC head. They are rough guesses at the share of blank
# frames, 60% and 88%, and only set where training starts. A small vocabulary is taken for an alphabet, whose letters
# fill more of the frames than subwords or Chinese characters do.
_ALPHABET_SIZE_LIMIT = 100
_BLANK_ODDS_FOR_LETTERS = 1.5
_BLANK_ODDS_FOR_SUBWORDS = 7.0


class Lengths(NamedTuple):
    """The length of each row of a batch. They are lists, because torch's CTC loss reads them on the CPU."""

    output_frames: list[int]  # the number of frames in each row of the encoder's output
    labels: list[int]  # the number of tokens in each row's label

    def count_targets(self) -> int:
        """Returns the number of tokens plus one end token for each row, so that an empty transcript counts too."""
        return sum(self.labels) + len(self.labels)


def make_decoder_inputs_and_targets(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the decoder's inputs and targets for teacher forcing, from padded (batch, length) labels.

    Both are (batch, length + 1). An input starts with the sentence boundary token, and a target ends with it.
    The label [7, 8, PADDING] gives the input [BOUNDARY, 7, 8, PADDING] and the target [7, 8, BOUNDARY, PADDING].
    """
    label_lengths = (labels != PADDING).sum(1, keepdim=True)
    inputs = F.pad(labels, (1, 0), value=BOUNDARY)
    targets = F.pad(labels, (0, 1), value=PADDING).scatter(1, label_lengths, BOUNDARY)
    return inputs, targets


def _make_ctc_head(width: int, vocabulary_size: int) -> nn.Linear:
    """Returns a CTC output layer whose bias already favours the blank.

    Most frames are blanks. Without this bias, the encoder would first learn to ignore the speech and predict them.
    """
    head = nn.Linear(width, vocabulary_size)
    blank_odds = _BLANK_ODDS_FOR_LETTERS if vocabulary_size < _ALPHABET_SIZE_LIMIT else _BLANK_ODDS_FOR_SUBWORDS
    with torch.no_grad():
        head.bias.zero_()
        # Each other token has exp(0) = 1 in the softmax, so together they have about `vocabulary_size`.
        head.bias[BLANK] = math.log(blank_odds * vocabulary_size)
    return head


class Network(nn.Module):
    """Features, SpecAugment and an encoder, followed by a CTC head, an attention decoder, or both."""

    def __init__(
        self,
        options: ConformerOptions,
        augment: SpecAugmentSection,
        encoder: Encoder,
        features: Features,
        vocabulary_size: int,
    ) -> None:
        super().__init__()
        self.options = options
        self.augment = augment
        self.features = features
        self.encoder = encoder
        self.ctc = _make_ctc_head(options.width, vocabulary_size) if options.ctc_weight > 0 else None
        self.decoder = Decoder(options, vocabulary_size) if options.ctc_weight < 1 else None

    def encode(
        self, waves: Tensor, frames: Tensor, with_middle: bool = False, spare_rows: int = 0, views: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Returns the encoder's output, (rows, output frames, width), and a mask that is true for its real frames.

        `waves` is (batch, samples), and `frames` has each row's number of feature frames. `spare_rows` empty rows are
        appended to the batch, for CUDA graphs (see `forward`). Those rows are then repeated `views` times, each with
        masks of its own. With `with_middle`, the output has twice as many rows as the mask: its second half is the
        output of the encoder's middle block, for the intermediate CTC loss.
        """
        features = self.features(waves, frames)
        if views > 1:
            features, frames = features.repeat(views, 1, 1), frames.repeat(views)
        if self.training and self.augment.enabled:
            features = spec_augment(features, frames, self.augment)
        if spare_rows:
            features = F.pad(features.unflatten(0, (views, -1)), (0, 0, 0, 0, 0, spare_rows)).flatten(0, 1)
            # Attention over no frames would give NaN.
            frames = F.pad(frames.view(views, -1), (0, spare_rows), value=1).flatten()
        # A user's encoder does not take `with_middle`.
        encoded = self.encoder(features, frames, with_middle=True) if with_middle else self.encoder(features, frames)
        frame_mask = length_mask(self.encoder.output_frames(frames, self.options), encoded.shape[1])
        return encoded, frame_mask

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        """Returns (rows, output frames, vocabulary size) log-probabilities in fp32."""
        assert self.ctc is not None
        return self.ctc(encoded).float().log_softmax(-1)

    def forward(self, waves: Tensor, frames: Tensor, labels: Tensor, lengths: Lengths, spare_rows: int = 0) -> Output:
        """Returns the weighted sum of the CTC and attention losses, summed over the batch, and the metrics.

        `labels` is (batch, length), padded with `PADDING`. `spare_rows` is a number of empty rows to add, so that the
        blocks get a batch size for which a CUDA graph exists. Those rows add nothing to the loss.
        """
        ctc_weight = self.options.ctc_weight
        middle_share = self.options.intermediate_ctc if self.training else 0.0
        views = 2 if self.training and self.options.ctc_consistency > 0 else 1
        encoded, frame_mask = self.encode(waves, frames, middle_share > 0, spare_rows, views)
        rows = len(labels) + spare_rows  # further rows of `encoded` are the second view's, and the middle block's
        target_count = lengths.count_targets()
        metrics: dict[str, tuple[Tensor, Tensor | int]] = {}

        attention_terms = []
        if self.decoder is not None:
            attention_loss, correct = self._attention_loss(labels, encoded[:rows], frame_mask[:rows])
            attention_terms.append((1 - ctc_weight) * attention_loss)
            metrics["attention_loss"] = (attention_loss.detach(), target_count)
            metrics["acc"] = (correct, target_count)

        # torch's CTC loss makes the CPU wait for the GPU, in both the forward and the backward pass. As the last loss
        # of the forward pass, it is also the first of the backward pass. The two waits then follow each other, so the
        # GPU's queue runs empty only once.
        ctc_terms = []
        if self.ctc is not None:
            # (blocks, views, batch, frames, vocabulary size). The last block comes first, and then the middle one.
            log_probs = self.ctc_log_probs(encoded).unflatten(0, (-1, views, rows))[:, :, : len(labels)]
            if views == 2:
                consistency_loss = _consistency_loss(log_probs[0], frame_mask[: len(labels)])
                ctc_terms.append(ctc_weight * self.options.ctc_consistency * consistency_loss)
            ctc_losses = [_ctc_loss(block_log_probs, labels, lengths) for block_log_probs in log_probs]
            ctc_terms.append(ctc_weight * (1 - middle_share) * ctc_losses[0])
            if middle_share > 0:
                ctc_terms.append(ctc_weight * middle_share * ctc_losses[1])
            metrics["ctc_loss"] = (ctc_losses[0].detach(), target_count)
        return Output(torch.stack([*ctc_terms, *attention_terms]).sum(), metrics)

    def _attention_loss(self, labels: Tensor, encoded: Tensor, frame_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the decoder's summed cross-entropy, and the number of tokens that it predicted correctly."""
        assert self.decoder is not None
        inputs, targets = make_decoder_inputs_and_targets(labels)
        spare_rows = len(encoded) - len(labels)
        if spare_rows:
            inputs = F.pad(inputs, (0, 0, 0, spare_rows), value=PADDING)
            targets = F.pad(targets, (0, 0, 0, spare_rows), value=PADDING)
        logits = self.decoder(inputs, encoded, frame_mask).float().flatten(0, 1)
        targets = targets.flatten()
        smoothing = self.options.label_smoothing
        loss = F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum", label_smoothing=smoothing)
        correct = ((logits.argmax(-1) == targets) & (targets != PADDING)).sum()
        return loss, correct


def _ctc_loss(log_probs: Tensor, labels: Tensor, lengths: Lengths) -> Tensor:
    """Returns the CTC loss of (views, batch, frames, vocabulary size), summed over the batch, as the views' mean."""
    views = len(log_probs)
    time_first = log_probs.flatten(0, 1).transpose(0, 1)
    frame_counts, label_lengths = lengths.output_frames * views, lengths.labels * views
    return F.ctc_loss(time_first, labels.repeat(views, 1), frame_counts, label_lengths, BLANK, "sum") / views  # type: ignore[arg-type]


def _consistency_loss(log_probs: Tensor, frame_mask: Tensor) -> Tensor:
    """Returns the loss that CR-CTC (Yao et al., 2024) adds for (2, batch, frames, vocabulary size) log-probabilities.

    It is the KL divergence of each view from the other, which acts as a fixed teacher, summed over the real frames.
    """
    divergence = F.kl_div(log_probs, log_probs.detach().flip(0), reduction="none", log_target=True)
    return divergence.sum(-1).mean(0).masked_fill(~frame_mask, 0.0).sum()

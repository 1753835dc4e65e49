"""The whole network, from samples to the joint CTC and attention loss."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_asr.models.components.features import Features, Statistics, length_mask
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment
from accel_asr.models.components.vocabulary import BLANK, BOUNDARY
from accel_asr.models.conformer.decoder import Decoder
from accel_asr.models.conformer.encoder import Encoder
from accel_asr.models.conformer.options import ConformerOptions
from accel_asr.models.family import Output

PADDING = BLANK  # pads labels; no transcript holds it

_LARGEST_ALPHABET = 100


def teacher_forcing(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The decoder's inputs and targets for padded labels: the boundary goes before the one and after the other."""
    ends = (labels != PADDING).sum(1, keepdim=True)
    return F.pad(labels, (1, 0), value=BOUNDARY), F.pad(labels, (0, 1), value=PADDING).scatter(1, ends, BOUNDARY)


def _ctc_head(width: int, tokens: int) -> nn.Linear:
    """It starts out expecting blanks. Otherwise the encoder's first lesson is to ignore the speech and say blank."""
    head, odds = nn.Linear(width, tokens), 1.5 if tokens < _LARGEST_ALPHABET else 7.0  # letters fill more frames
    with torch.no_grad():
        head.bias.zero_()[BLANK] = math.log(odds * tokens)
    return head


class Network(nn.Module):
    def __init__(
        self,
        options: ConformerOptions,
        augment: SpecAugmentSection,
        encoder: Encoder,
        statistics: Statistics,
        tokens: int,
    ) -> None:
        super().__init__()
        self.options, self.augment = options, augment
        self.features = Features(statistics, options.feature_mean == "utterance")
        self.encoder = encoder
        self.ctc = _ctc_head(options.width, tokens) if options.ctc_weight > 0 else None
        self.decoder = Decoder(options, tokens) if options.ctc_weight < 1 else None

    def encode(
        self, waves: Tensor, frames: Tensor, with_middle: bool = False, spare_rows: int = 0
    ) -> tuple[Tensor, Tensor]:
        """(batch, output frames, width), and the mask of the frames that are not padding."""
        features = self.features(waves, frames)
        if self.training and self.augment.enabled:
            features = spec_augment(features, frames, self.augment)
        if spare_rows:  # each has one frame, since attention needs something to attend to
            features = F.pad(features, (0, 0, 0, 0, 0, spare_rows))
            frames = F.pad(frames, (0, spare_rows), value=1)
        encoded = self.encoder(features, frames, with_middle=True) if with_middle else self.encoder(features, frames)
        return encoded, length_mask(self.encoder.output_frames(frames, self.options), encoded.shape[1])

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        assert self.ctc is not None
        return self.ctc(encoded).float().log_softmax(-1)

    def forward(
        self,
        waves: Tensor,
        frames: Tensor,
        labels: Tensor,
        output_frames: list[int],
        label_lengths: list[int],
        spare_rows: int = 0,
    ) -> Output:
        """The lengths come as lists too, because CTC reads them on the host.

        `spare_rows` are empty rows that give the blocks a shape which they have seen before. They have no loss.
        """
        middle_share = self.options.intermediate_ctc if self.training else 0.0
        encoded, inside = self.encode(waves, frames, middle_share > 0, spare_rows)
        targets_count, weight = sum(label_lengths) + len(label_lengths), self.options.ctc_weight
        losses, metrics = [], dict[str, tuple[Tensor, Tensor | int]]()
        # torch's CTC loss waits for a GPU, forwards and backwards. As the last of the forward pass it is also the first
        # of the backward pass, so the GPU's queue runs empty once and not twice.
        if self.decoder is not None:
            loss, correct = self._attention_loss(labels, encoded[: len(inside)], inside)
            losses.append((1 - weight) * loss)
            metrics["attention_loss"] = (loss.detach(), targets_count)
            metrics["acc"] = (correct, targets_count)
        if self.ctc is not None:
            loss, *middle = (
                F.ctc_loss(log_probs[: len(waves)].transpose(0, 1), labels, output_frames, label_lengths, BLANK, "sum")  # type: ignore[arg-type]
                for log_probs in self.ctc_log_probs(encoded).split(len(inside))
            )
            losses = [weight * (1 - middle_share) * loss, *(weight * middle_share * part for part in middle), *losses]
            metrics["ctc_loss"] = (loss.detach(), targets_count)
        return Output(torch.stack(losses).sum(), metrics)

    def _attention_loss(self, labels: Tensor, encoded: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and how many tokens the decoder got right."""
        assert self.decoder is not None
        tokens, targets = teacher_forcing(labels)
        if spare_rows := len(encoded) - len(labels):
            tokens, targets = (F.pad(part, (0, 0, 0, spare_rows), value=PADDING) for part in (tokens, targets))
        logits, targets = self.decoder(tokens, encoded, inside).float().flatten(0, 1), targets.flatten()
        smoothing = self.options.label_smoothing
        loss = F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum", label_smoothing=smoothing)
        return loss, ((logits.argmax(-1) == targets) & (targets != PADDING)).sum()

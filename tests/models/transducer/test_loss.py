"""The transducer loss, against transformers' TDT loss and against a sum over every path."""

import itertools
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from transformers.loss.loss_tdt import tdt_loss

from accel_asr.engine import memory
from accel_asr.models.transducer.joint import Joint

TOKENS, WIDTH = 6, 5
TDT = (0, 1, 2, 3, 4)


@dataclass
class Batch:
    joint: Joint
    encoded: torch.Tensor
    decoded: torch.Tensor
    labels: torch.Tensor
    frames: list
    lengths: list

    @classmethod
    def of(cls, shapes, durations, blank=TOKENS - 1, activation=torch.relu, tokens=TOKENS, device="cpu"):
        """`shapes` has each row's frames and labels."""
        torch.manual_seed(0)
        frames, lengths = map(list, zip(*shapes, strict=True))
        joint = Joint(nn.Linear(WIDTH, tokens + len(durations)), activation, blank, durations).to(device)
        encoded, decoded = (torch.randn(len(shapes), size, WIDTH) for size in (max(frames), max(lengths) + 1))
        labels = (blank + torch.randint(1, tokens, (len(shapes), max(lengths)))) % tokens
        states = (tensor.to(device).requires_grad_() for tensor in (encoded, decoded))
        return cls(joint, *states, labels.to(device), frames, lengths)

    def ours(self):
        return self.joint(self.encoded, self.decoded, self.labels, self.frames, self.lengths)

    def logits(self):
        return self.joint.head(self.joint.activation(self.encoded[:, :, None] + self.decoded[:, None]))

    def in_transformers(self):
        logits, tokens = self.logits(), self.joint.token_count
        sizes = torch.tensor(self.frames), torch.tensor(self.lengths)
        arguments = (self.labels, *sizes, self.joint.blank, list(self.joint.durations))
        return tdt_loss(logits[..., :tokens], logits[..., tokens:], *arguments, reduction="none")

    def by_every_path(self):
        rows = zip(self.logits().double(), self.labels.tolist(), self.frames, self.lengths, strict=True)
        paths = [list(self._paths(logits, labels[:length], frames)) for logits, labels, frames, length in rows]
        return -torch.stack([torch.stack(scores).logsumexp(0) for scores in paths]).float()

    def _paths(self, logits, labels, frames):
        token_scores, duration_scores = (part.log_softmax(-1) for part in logits.tensor_split([TOKENS], -1))
        durations = self.joint.durations

        def walk(frame, written, score):
            for is_label, (index, duration) in itertools.product([0, 1], enumerate(durations or (0, 1))):
                if (not durations and duration == is_label) or (is_label and written == len(labels)):
                    continue
                total = score + token_scores[frame, written, labels[written] if is_label else self.joint.blank]
                total = total + duration_scores[frame, written, index] if durations else total
                if not is_label and frame + duration == frames and written == len(labels):
                    yield total
                elif frame + duration < frames and (is_label or duration):
                    yield from walk(frame + duration, written + is_label, total)

        return walk(0, 0, 0.0)

    def with_gradients(self, losses, scale=1.0):
        """Each row gets another weight, so that a gradient in the wrong row would show."""
        weights = scale * torch.linspace(0.5, 1, len(losses), device=losses.device)
        return losses, *torch.autograd.grad(losses, [self.encoded, self.decoded, *self.joint.parameters()], weights)


def assert_same(batch, reference):
    ours = batch.with_gradients(batch.ours())
    torch.testing.assert_close(ours, batch.with_gradients(reference()), rtol=1e-4, atol=1e-4)


def shapes(most_frames, most_labels):
    return st.lists(st.tuples(st.integers(1, most_frames), st.integers(0, most_labels)), min_size=1, max_size=4)


@settings(max_examples=25)
@given(shapes(5, 3), st.sampled_from([(), (0, 1), (0, 1, 3)]), st.sampled_from([0, 2, TOKENS - 1]), st.integers(1, 99))
@example([(1, 0)], (), 0, 99)
@example([(1, 0)], TDT, 0, 99)
@example([(1, 3), (5, 0), (1, 0)], (), 5, 1)
@example([(1, 3), (5, 0), (1, 0)], TDT, 5, 1)
def test_loss_and_gradients_are_those_of_a_sum_over_every_path(shapes, durations, blank, chunk_logits):
    batch = Batch.of(shapes, durations, blank, torch.tanh)
    with mock.patch("accel_asr.models.transducer.chunked_scores._CPU_CHUNK_LOGITS", chunk_logits):
        assert_same(batch, batch.by_every_path)


@settings(max_examples=15)
@given(shapes(14, 6), st.sampled_from([TDT, (0, 1, 2), (0, 1, 2, 4, 8)]))
@example([(60, 20), (45, 3), (7, 12)], TDT)  # large enough for the backward pass to skip cells
@example([(1, 0), (1, 2), (6, 0)], TDT)
def test_loss_and_gradients_are_those_of_transformers_tdt_loss(shapes, durations):
    batch = Batch.of([*shapes, (2, 1)], durations)  # transformers needs a label somewhere in the batch
    assert_same(batch, batch.in_transformers)


@settings(max_examples=15)
@given(shapes(9, 5), st.sampled_from([(), TDT]))
def test_a_row_has_the_same_loss_and_gradients_alone_and_padded_with_anything(shapes, durations):
    batch = Batch.of([*shapes, (10, 6)], durations)
    for row, (frames, length) in enumerate(shapes):
        batch.encoded.data[row, frames:] = batch.decoded.data[row, length + 1 :] = torch.nan
        batch.labels[row, length:] = -100
    losses = batch.ours()
    together = torch.autograd.grad(losses.sum(), [batch.encoded, batch.decoded])
    for row, (frames, length) in enumerate(shapes):
        encoded, decoded = batch.encoded[[row], :frames], batch.decoded[[row], : length + 1]
        loss = batch.joint(encoded, decoded, batch.labels[[row], :length], [frames], [length])
        alone = torch.autograd.grad(loss, [batch.encoded, batch.decoded])
        torch.testing.assert_close([loss[0], *(one[row] for one in alone)], [losses[row], *(g[row] for g in together)])


def assert_stable_in_half_precision(durations, dtype, scale, device="cpu"):
    batch = Batch.of([(125, 40), (3, 0), (125, 9), (110, 40)], durations, blank=299, tokens=300, device=device)
    batch.joint.head.weight.data *= 4
    batch.encoded.data += 2  # the gradients of the cells then have the same sign, and add up to more than fp16 holds
    expected = batch.with_gradients(batch.ours(), scale)
    with torch.autocast(device, dtype):
        losses = batch.ours()
    found = batch.with_gradients(losses, scale)
    assert losses.dtype == torch.float32 and not torch.equal(losses, expected[0])
    for half, full in zip(found, expected, strict=True):
        assert ((half - full) / scale).norm() < (0.05 if dtype == torch.bfloat16 else 0.01) * (full / scale).norm()


@pytest.mark.parametrize("scale", [1e-9, 65536.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("durations", [(), TDT])
def test_half_precision_is_close_to_fp32_at_any_loss_scale(durations, dtype, scale):
    assert_stable_in_half_precision(durations, dtype, scale)


def test_a_filler_gets_zero_gradients_and_an_overflow_reaches_them():
    batch = Batch.of([(6, 2), (3, 0)], TDT)
    assert not any(gradient.any() for gradient in batch.with_gradients(batch.ours(), 0.0)[1:])
    assert not any(gradient.isfinite().all() for gradient in batch.with_gradients(batch.ours(), torch.inf)[1:])
    batch.encoded.data[0, 2] = torch.nan
    assert not any(tensor.isfinite().all() for tensor in batch.with_gradients(batch.ours()))


def test_frozen_inputs_leave_the_other_gradient_as_it_was():
    batch = Batch.of([(6, 2), (3, 1)], TDT)
    (expected,) = torch.autograd.grad(batch.ours().sum(), batch.encoded)
    batch.joint.requires_grad_(False)
    (found,) = torch.autograd.grad(replace(batch, decoded=batch.decoded.detach()).ours().sum(), batch.encoded)
    assert torch.equal(found, expected)


def test_neither_the_logits_at_any_time_nor_what_is_saved_grow_with_the_vocabulary():
    saved = []
    for tokens in (100, 10_000):
        batch = Batch.of([(100, 20)] * 2, TDT, blank=0, tokens=tokens)
        saved.append(memory.activation_bytes(batch.ours, batch.joint.parameters()))
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        batch.ours().sum().backward()
    assert saved[0] == saved[1] and max(len(call.args[0]) for call in linear.call_args_list) < 2 * 100 * 21 / 10

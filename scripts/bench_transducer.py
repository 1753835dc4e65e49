"""Compares the time and the peak memory of our transducer loss with those of transformers' TDT loss.

    python -m scripts.bench_transducer

Each side takes the encoder's and the decoder's states through the joint and the loss, and back. The joint has the size
of Parakeet v3's, with random weights. Each side runs in a process of its own, on a GPU if there is one.
"""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import typer
from torch import Tensor, nn
from transformers.loss.loss_tdt import tdt_loss

from accel_asr.models.transducer.joint import Joint
from scripts.accuracy import Figure

_ROWS = 8
_FRAMES = 125  # 10 s
_LABELS = 40
_WIDTH = 640
_TOKENS = 8193  # the last is the blank
_DURATIONS = [0, 1, 2, 3, 4]
_MAX_MEMORY_RATIO = 0.1
_MAX_TIME_RATIO = 0.5
_MAX_LOSS_DIFFERENCE = 1e-4  # relative

# Takes the joint, the states of the encoder and of the decoder, and the labels.
Loss = Callable[[Joint, Tensor, Tensor, Tensor], Tensor]


class Measurement(NamedTuple):
    loss: float
    seconds: float  # the median of the passes
    peak_bytes: int  # above the memory that was in use before the first pass


def _our_loss(joint: Joint, encoded: Tensor, decoded: Tensor, labels: Tensor) -> Tensor:
    return joint(encoded, decoded, labels, [_FRAMES] * _ROWS, [_LABELS] * _ROWS).sum()


def _transformers_loss(joint: Joint, encoded: Tensor, decoded: Tensor, labels: Tensor) -> Tensor:
    """Computes the loss as `ParakeetForTDT.forward` does."""
    logits = joint.head(joint.activation(encoded[:, :, None] + decoded[:, None]))
    frames, label_lengths = torch.tensor([[_FRAMES] * _ROWS, [_LABELS] * _ROWS], device=labels.device)
    token_logits = logits[..., :_TOKENS]
    duration_logits = logits[..., _TOKENS:]
    return tdt_loss(token_logits, duration_logits, labels, frames, label_lengths, joint.blank, _DURATIONS, 0.0, "sum")


def _peak_bytes(device: torch.device) -> int:
    """Returns the peak since the last call, and starts a new one from the memory that is in use. A CPU needs Linux."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _measure(compute_loss: Loss, passes: int) -> Measurement:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    joint = Joint(nn.Linear(_WIDTH, _TOKENS + len(_DURATIONS)), nn.ReLU(), _TOKENS - 1, _DURATIONS).to(device)
    encoded = torch.randn(_ROWS, _FRAMES, _WIDTH, device=device, requires_grad=True)
    decoded = torch.randn(_ROWS, _LABELS + 1, _WIDTH, device=device, requires_grad=True)
    labels = torch.randint(joint.blank, (_ROWS, _LABELS), device=device)
    bytes_before = _peak_bytes(device)
    seconds = []
    for _ in range(passes):
        started = time.perf_counter()
        loss = compute_loss(joint, encoded, decoded, labels)
        gradients = torch.autograd.grad(loss, [encoded, decoded, *joint.parameters()])
        gradients[0].sum().item()  # this waits for a GPU
        seconds.append(time.perf_counter() - started)
        del gradients
    return Measurement(loss.item(), statistics.median(seconds), _peak_bytes(device) - bytes_before)


def _measure_in_new_process(compute_loss: Loss, passes: int) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, compute_loss, passes).result()


def main(passes: int = 3) -> None:
    """Prints both sides' figures. The exit code is 1 if ours miss a limit."""
    ours = _measure_in_new_process(_our_loss, passes)
    theirs = _measure_in_new_process(_transformers_loss, passes)
    figures = [
        Figure("seconds, transformers", theirs.seconds),
        Figure("seconds, accel-asr", ours.seconds),
        Figure("  as a share", ours.seconds / theirs.seconds, _MAX_TIME_RATIO),
        Figure("peak MB, transformers", theirs.peak_bytes / 1e6),
        Figure("peak MB, accel-asr", ours.peak_bytes / 1e6),
        Figure("  as a share", ours.peak_bytes / theirs.peak_bytes, _MAX_MEMORY_RATIO),
        Figure("relative difference of the losses", abs(ours.loss / theirs.loss - 1), _MAX_LOSS_DIFFERENCE),
    ]
    for figure in figures:
        print(f"{figure.name:<36}{figure.value:>10.4g}{figure.format_verdict()}")
    if not all(figure.value <= figure.limit for figure in figures):
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)

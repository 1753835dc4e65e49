"""A family as a user would write it, with what ours lacks: tied weights, running statistics and faults on request.

Fields of a manifest's row make it misbehave: `poison` gives a NaN loss, `sleep` a slow decoding, and `too_large`
a decoding that runs out of memory.
"""

import json
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from accel_asr.job import ModelSection
from accel_asr.models import Family, Output

FRAME, WIDTH = 160, 7  # an odd width does not divide by two ranks


class ToyOptions(ModelSection):
    batch_norm: bool = False
    step_seconds: float = 0.0
    fit_seconds: float = 0.0
    memory_rows: int = 10**6  # a micro-batch of more rows runs out of memory


class Toy(nn.Module):
    def __init__(self, options, letters):
        super().__init__()
        self.step_seconds, self.memory_rows = options.step_seconds, options.memory_rows
        norm = nn.BatchNorm1d(WIDTH) if options.batch_norm else nn.LayerNorm(WIDTH)
        self.front = nn.Sequential(nn.Linear(FRAME, WIDTH), norm)
        self.front_proj = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        self.embedding = nn.Embedding(letters, WIDTH)
        self.head = nn.Linear(WIDTH, letters, bias=False)
        self.head.weight = self.embedding.weight

    def logits(self, frames):
        x = self.front_proj(self.front(frames.flatten(0, 1))).unflatten(0, frames.shape[:2]).mean(1)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x + self.embedding(torch.zeros(1, dtype=torch.long, device=x.device))).float()

    def forward(self, frames, first_letters, factors, sleep, too_large):
        time.sleep(self.step_seconds * self.training)
        if len(frames) > self.memory_rows:
            raise torch.OutOfMemoryError
        logits = self.logits(frames)
        noise = 1 + 0.1 * np.random.rand() * self.training  # NumPy's generator must follow the position too
        loss = (F.cross_entropy(logits, first_letters, reduction="none") * factors).sum() * noise
        return Output(loss, {"acc": ((logits.argmax(-1) == first_letters).sum(), len(frames))})


class ToyFamily(Family):
    """Hears the first letter."""

    Options = ToyOptions
    metrics = ("acc",)
    resumable_options = ("step_seconds", "memory_rows")
    asset_tensors = {"letters.json": ("embedding", "head")}  # noqa: RUF012

    def fit(self, corpus, seed, kept):
        time.sleep(self.options.fit_seconds)
        return {
            "letters.json": json.dumps(
                sorted({utterance.target[0] for utterance in corpus.utterances} | set("abcde"))
            ).encode()
        }

    def restore(self, assets):
        self.letters = json.loads(assets["letters.json"])

    def build(self):
        return Toy(self.options, len(self.letters))

    def collate(self, utterances, waves):
        spectra = np.abs(np.fft.rfft(np.stack([np.resize(wave[1600:], (4, 2 * FRAME)) for wave in waves])))
        return {
            "frames": torch.from_numpy(spectra[..., :FRAME]).float(),
            "first_letters": torch.tensor(
                [self.letters.index(utterance.target[:1] or "a") for utterance in utterances]
            ),
            "factors": torch.tensor([np.nan if utterance.extra.get("poison") else 1.0 for utterance in utterances]),
            "sleep": sum(utterance.extra.get("sleep", 0) for utterance in utterances),
            "too_large": any(utterance.extra.get("too_large") for utterance in utterances),
        }

    def count(self, inputs):
        return len(inputs["frames"])

    def decode(self, model, inputs, settings):
        time.sleep(inputs["sleep"])
        if inputs["too_large"]:
            raise torch.OutOfMemoryError
        return [self.letters[number] for number in model.logits(inputs["frames"]).argmax(-1).tolist()]

"""A family that overrides every optional member that release 0.1.0 documented, with that release's signatures.

It must keep working unchanged, so do not update it when the protocol grows. It predicts each clip's first letter from
the clip's loudness. Where an override leaves no trace in a run's output, it records its arguments in `CALLS`.
"""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from accel_asr import UserError
from accel_asr.job import AugmentSection, DecodeSection, ModelSection
from accel_asr.models import Family, Output, Problem

CALLS = defaultdict(list)
PRETRAINED_VALUE = 0.25


class Options(ModelSection):
    gain: float = 1.0
    dropout: float = 0.1
    suffix: str = ""


class Augment(AugmentSection):
    mark: str = "unset"


class Decode(DecodeSection):
    repeats: int = 1


class Block(nn.Linear):
    def forward(self, x):
        CALLS["block"].append(self.training)
        return super().forward(x).tanh()


class Model(nn.Module):
    def __init__(self, options, letters):
        super().__init__()
        self.options = options
        self.front = nn.Linear(1, 4)
        self.middle = Block(4, 4)  # it is in no ModuleList, so only `blocks` makes it a block
        self.head = nn.Linear(4, letters)

    def logits(self, waves):
        loudness = waves.square().sum(1, keepdim=True).log1p() * self.options.gain
        return self.head(F.dropout(self.middle(self.front(loudness)), self.options.dropout, self.training))

    def forward(self, waves, letters, marks):
        CALLS["forward" if self.training else "validate"].append({"samples": waves.shape[1], "marks": marks})
        logits = self.logits(waves)
        correct = (logits.argmax(-1) == letters).sum()
        return Output(F.cross_entropy(logits, letters, reduction="sum"), {"letter_acc": (correct, len(letters))})


class EveryMember(Family):
    Options = Options
    Augment = Augment
    Decode = Decode
    sample_rate = 8000
    metrics = ("letter_acc",)
    methods = ("loud", "greedy")
    asset_tensors = {"letters.json": ("head",)}  # noqa: RUF012
    skips_parameters = True
    weight_options = ("gain",)
    resumable_options = ("dropout",)
    decoding_options = ("suffix",)
    origin = "a table of quarters"
    bases = ({"name": "quarters"},)
    least_seconds = 2.0
    most_seconds = 3.0
    has_few_shapes = True
    compile_hours = 0.01

    @classmethod
    def defaults(cls, model):
        return {"optim.lr": 0.02 * model.get("gain", 1.0)}

    def fit(self, corpus, seed, kept):
        CALLS["fit"].append({"rows": len(corpus.utterances), "seed": seed, "kept": set(kept)})
        return {"letters.json": json.dumps(sorted({row.target[0] for row in corpus.sample()})).encode()}

    def restore(self, assets):
        self.letters = json.loads(assets["letters.json"])

    def problem(self, utterance, seconds):
        return Problem("that the family was told to skip") if utterance.extra.get("skip") else None

    def blocks(self, model):
        return [model.middle]

    def pretrained_weights(self, pinned_only=False):
        return {} if pinned_only else {"front.weight": torch.full((4, 1), PRETRAINED_VALUE)}

    def draw(self, utterance, wave, stretch):
        CALLS["draw"].append(stretch)
        return replace(utterance, extra={"mark": self.augment.mark}), wave

    def collate_largest(self, utterances, waves):
        return {**self.collate(utterances, waves), "marks": {"largest"}}

    def widen(self, inputs, samples):
        CALLS["widen"].append(samples)
        return {**inputs, "waves": F.pad(inputs["waves"], (0, samples - inputs["waves"].shape[1]))}

    def check(self, corpus):
        for utterance in corpus.utterances:
            if utterance.extra.get("forbidden"):
                raise UserError(f"The family refuses {utterance.key}.")

    def check_decoding(self, settings):
        if settings.repeats > 3:
            raise UserError("The family repeats at most three times.")

    def notes(self):
        return [f"it knows the letters {''.join(self.letters)}"]

    def build(self):
        return Model(self.options, len(self.letters))

    def collate(self, utterances, waves):
        CALLS["collate"].append([len(wave) for wave in waves])
        longest = max(map(len, waves))
        letters = [max("".join(self.letters).find(utterance.target[:1]), 0) for utterance in utterances]
        return {
            "waves": torch.from_numpy(np.stack([np.pad(wave, (0, longest - len(wave))) for wave in waves])),
            "letters": torch.tensor(letters),
            "marks": {utterance.extra.get("mark") for utterance in utterances},
        }

    def count(self, inputs):
        return len(inputs["letters"])

    def decode(self, model, inputs, settings):
        letters = [self.letters[number] for number in model.logits(inputs["waves"]).argmax(-1).tolist()]
        texts = [letter * settings.repeats + self.options.suffix for letter in letters]
        return [text.upper() for text in texts] if settings.method == "loud" else texts

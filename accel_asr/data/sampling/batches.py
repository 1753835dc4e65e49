"""Turning the plan's micro-batches into tensors. This is the code that loader workers run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.long_audio import Pieces
from accel_asr.data.sampling.plan import MicroBatch
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.sampling.shapes import PaddedShapes, Padder
from accel_asr.data.utterance import Utterance
from accel_asr.utils.seeding import Stream, seed_everything

# Tensors go to the device. Anything else, NumPy arrays included, stays on the host, where reading it is free.
Inputs = dict[str, Any]
Clip = tuple[Utterance, audio_io.Wave]


class Collator(Padder, Protocol):
    """What the data path needs from a model family."""

    sample_rate: int
    least_seconds: float

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None: ...

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave]) -> Inputs: ...

    def draw(self, utterance: Utterance, wave: audio_io.Wave, stretch: float) -> Clip: ...

    def count(self, inputs: Inputs) -> int: ...


@dataclass
class Batch:
    plan: MicroBatch
    inputs: Inputs
    count: int  # what the loss is a sum over; 0 for a filler
    rows: list[int] = field(default_factory=list)  # the utterances that count, in the order of `inputs`
    seconds: float = 0.0
    padded_seconds: float = 0.0
    failures: list[str] = field(default_factory=list)
    loss_inputs: Inputs | None = None  # in validation: only the utterances that have a loss, if not all do

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._with_tensors(torch.Tensor.pin_memory)

    def _with_tensors(self, change: Any) -> "Batch":
        inputs, loss_inputs = tree_map_only(torch.Tensor, change, (self.inputs, self.loss_inputs))
        return replace(self, inputs=inputs, loss_inputs=loss_inputs)


class Batches(Dataset[Batch]):
    def __init__(self, corpus: Corpus, family: Collator, seed: int = 0) -> None:
        self.corpus, self.family, self.seed = corpus, family, seed

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, plan: MicroBatch) -> Batch:
        seed_everything(self.seed, Stream.COLLATE, plan.epoch, plan.index)
        rows, clips, failures = [], [], []  # a corpus of weight 2 may put one row here twice
        for row in plan.rows:
            try:
                utterance = self.corpus.utterances[row]
                clips.append(self._load(utterance, float(self.corpus.seconds[row]), plan.speed))
                rows.append(row)
            except audio_io.AudioError as error:
                failures.append(str(error))
        if not clips:
            return Batch(plan, self._stand_in(plan), 0, failures=[] if plan.filler else failures)
        inputs = self._collate(clips)
        if plan.filler:
            return self._finish(Batch(plan, inputs, 0), clips)
        seconds = [len(wave) / self.family.sample_rate for _, wave in clips]
        padded = max(self.family.least_seconds, *seconds) * len(seconds)
        batch = Batch(plan, inputs, self.family.count(inputs), rows, sum(seconds), padded)
        return self._finish(replace(batch, failures=failures), clips)

    def _load(self, utterance: Utterance, seconds: float, speed: float) -> Clip:
        return utterance, audio_io.load(utterance, self.family.sample_rate)

    def _finish(self, batch: Batch, clips: list[Clip]) -> Batch:
        return batch

    def _collate(self, clips: list[Clip]) -> Inputs:
        return self.family.collate([utterance for utterance, _ in clips], [wave for _, wave in clips])

    def _problem(self, utterance: Utterance, wave: audio_io.Wave) -> Problem | None:
        return self.family.problem(utterance, len(wave) / self.family.sample_rate)

    def _stand_in(self, plan: MicroBatch) -> Inputs:
        """Faint noise in place of a micro-batch with no readable file: the other ranks still need this one's pass."""
        samples = int((self.corpus.seconds[plan.rows[0]] + 0.1) * self.family.sample_rate)
        noise = np.random.normal(0, 1e-3, samples).astype(np.float32)
        return self._collate([(self.corpus.utterances[plan.rows[0]], noise)])


class TrainingBatches(Batches):
    def __init__(self, corpus: Corpus, family: Collator, seed: int, shapes: PaddedShapes | None = None) -> None:
        super().__init__(corpus, family, seed)
        self._shapes = shapes

    def _finish(self, batch: Batch, clips: list[Clip]) -> Batch:
        if self._shapes is None:
            return batch
        samples = max(len(wave) for _, wave in clips)
        batch = replace(batch, inputs=self._shapes.pad(self.family, batch.inputs, samples, len(clips)))
        if batch.plan.filler:
            return batch
        padded_seconds = self._shapes.fit(samples, len(clips)).size / self.family.sample_rate
        return replace(batch, padded_seconds=max(batch.padded_seconds, padded_seconds))

    def _load(self, utterance: Utterance, seconds: float, speed: float) -> Clip:
        wave = audio_io.load(utterance, self.family.sample_rate, speed, needs_sound=bool(utterance.target))
        # A little more only pads the micro-batch further. Much more could exhaust the memory.
        if (length := len(wave) * speed / self.family.sample_rate) > 1.2 * seconds + 0.5:
            why = f'lasts {length:.2f} s, but its "duration" or its header at the start said {seconds:.2f} s.'
            raise audio_io.AudioError(utterance.fault(why))
        if self._problem(utterance, wave):
            # At this speed the clip no longer fits its text or its model, so it keeps its own.
            wave, speed = audio_io.load(utterance, self.family.sample_rate), 1.0
            if problem := self._problem(utterance, wave):
                raise audio_io.AudioError(utterance.fault(f"is not as it was measured: {problem.reason}."))
        return self.family.draw(utterance, wave, 1 / speed)


class ScoringBatches(Batches):
    """Every utterance is decoded, but only those that fit their text have a loss."""

    def __init__(self, pieces: Pieces, family: Collator) -> None:
        super().__init__(pieces.corpus, family)
        self._partial = pieces.partial

    def _finish(self, batch: Batch, clips: list[Clip]) -> Batch:
        whole = [clip for row, clip in zip(batch.rows, clips, strict=True) if row not in self._partial]
        fitting = [clip for clip in whole if (problem := self._problem(*clip)) is None or problem.has_loss]
        if len(fitting) == len(clips):
            return batch
        if not fitting:
            return replace(batch, count=0)
        inputs = self._collate(fitting)
        return replace(batch, loss_inputs=inputs, count=self.family.count(inputs))

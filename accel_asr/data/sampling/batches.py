"""Turns a planned micro-batch into tensors: decodes the audio of its rows, and has the model family collate them.

A micro-batch is the rows of one forward pass on one rank, and a row is the position of an utterance in the corpus. A
model family is the code that adapts one type of model, such as Whisper.

This is the code that loader workers run. A file that cannot be read does not raise an error here. Its row is dropped,
and the message travels with the batch, so that the trainer decides what to do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset

from accel_asr.data.audio import audio_io
from accel_asr.data.augment.augmenter import Augmenter
from accel_asr.data.augment.effects import Effects
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.long_audio import Pieces
from accel_asr.data.sampling.plan import MicroBatch
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.sampling.shapes import PaddedShapes, Padder
from accel_asr.data.utterance import Utterance
from accel_asr.utils import torch_private
from accel_asr.utils.seeding import Stream, seed_everything

# The keyword arguments of a model's forward pass. Tensors go to the device. Anything else, NumPy arrays included,
# stays on the host, where reading it does not wait for the device.
Inputs = dict[str, Any]
# An utterance with its decoded samples.
Clip = tuple[Utterance, audio_io.Wave]

# Micro-batches are planned with the lengths in the index (the parsed manifest), and a "duration" or a header can be
# wrong. Decoded audio may be longer than planned by this ratio plus these seconds, and then only adds padding. Still
# longer audio could exhaust the memory, so its row is dropped. Both margins are rules of thumb.
_MAX_LENGTH_RATIO = 1.2
_MAX_EXTRA_SECONDS = 0.5

# The noise that replaces a micro-batch with no readable file. It is collated with the first row's transcript, and is a
# little longer than that row's audio, so it is neither empty nor shorter than the audio that the transcript came with.
_NOISE_STD = 1e-3
_NOISE_EXTRA_SECONDS = 0.1


class Collator(Padder, Protocol):
    """The part of a model family that loading needs. `accel_asr.models.Family` documents each member in full."""

    sample_rate: int
    least_seconds: float  # the model pads shorter audio to this length

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        """Returns why the model cannot train on the utterance at this length, or None if it can."""

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[audio_io.Wave]) -> Inputs:
        """Returns the model's inputs for these utterances."""

    def draw(self, utterance: Utterance, wave: audio_io.Wave, stretch: float) -> Clip:
        """Returns the clip to train on, which the family may change at random, as for augmentation.

        Speed perturbation has already made the wave `stretch` times as long as the recording.
        """

    def count(self, inputs: Inputs) -> int:
        """Returns the number of targets, such as tokens, that the loss of these inputs is a sum over."""


class PaddedWaves(NamedTuple):
    """Where a family's inputs hold the samples, if the family computes its features on the device."""

    name: str  # of an input of shape (rows, samples), whose first rows are the utterances in their order
    start: int = 0  # the sample at which each wave begins


# Waveform augmentation that the loader has left for the device, and the waves that it is for.
PendingEffects = tuple[Effects, PaddedWaves]


@dataclass
class Batch:
    """A loaded micro-batch.

    A filler is a copy that a rank runs with zero weight, only to keep in step with the other ranks. It has inputs, but
    its count, rows, seconds and failures are zero or empty.
    """

    plan: MicroBatch  # the rows that were asked for, and their position in the epoch
    inputs: Inputs
    count: int  # the number of targets that the loss is a sum over
    rows: list[int] = field(default_factory=list)  # the rows that could be loaded, in the order of `inputs`
    seconds: float = 0.0  # the total length of the audio, without padding
    padded_seconds: float = 0.0
    failures: list[str] = field(default_factory=list)  # a message for each row that could not be loaded
    loss_inputs: Inputs | None = None  # in validation, if only some rows have a loss: the inputs of those rows
    pending_effects: PendingEffects | None = None

    @property
    def tensor_fields(self) -> tuple[Any, Any, Any]:
        return self.inputs, self.loss_inputs, self.pending_effects

    def apply_pending_effects(self) -> None:
        """Call this once the batch is on the device."""
        if self.pending_effects is not None:
            effects, waves = self.pending_effects
            effects.apply_in_place(self.inputs[waves.name][:, waves.start :])
            self.pending_effects = None

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Returns a copy in pinned memory. torch's `DataLoader` looks for a method of this name."""
        return self._map_tensors(torch.Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        inputs, loss_inputs, pending_effects = torch_private.map_tensors(function, self.tensor_fields)
        return replace(self, inputs=inputs, loss_inputs=loss_inputs, pending_effects=pending_effects)


class Batches(Dataset[Batch]):
    """A dataset that is indexed by a whole `MicroBatch`, and returns it loaded.

    This class loads the audio as it is, for decoding. Subclasses override `_load_clip`, `_augment` and
    `_finish_batch`.
    """

    def __init__(self, corpus: Corpus, family: Collator, seed: int = 0) -> None:
        self.corpus = corpus
        self.family = family
        self.seed = seed

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, micro_batch: MicroBatch) -> Batch:
        # Seeding from the position makes the result the same in any worker, and after a resume.
        seed_everything(self.seed, Stream.COLLATE, micro_batch.epoch, micro_batch.index)
        rows = []  # the same row may occur twice, if its manifest has a weight above 1
        clips = []
        failures = []
        for row in micro_batch.rows:
            try:
                utterance = self.corpus.utterances[row]
                clips.append(self._load_clip(utterance, float(self.corpus.seconds[row]), micro_batch.speed))
                rows.append(row)
            except audio_io.AudioError as error:
                if not micro_batch.filler:  # the micro-batch that a filler copies reports the failure
                    failures.append(str(error))
        if not clips:
            return Batch(micro_batch, self._collate_noise(micro_batch), count=0, failures=failures)

        clips, pending_effects = self._augment(clips, micro_batch, failures)
        inputs = self._collate(clips)
        if micro_batch.filler:
            return self._finish_batch(Batch(micro_batch, inputs, count=0), clips)
        seconds = [len(wave) / self.family.sample_rate for _, wave in clips]
        batch = Batch(
            micro_batch,
            inputs,
            count=self.family.count(inputs),
            rows=rows,
            seconds=sum(seconds),
            padded_seconds=max(self.family.least_seconds, *seconds) * len(seconds),
            failures=failures,
            pending_effects=pending_effects,
        )
        return self._finish_batch(batch, clips)

    def _load_clip(self, utterance: Utterance, indexed_seconds: float, speed: float) -> Clip:
        """Decodes one utterance, whose length the index gives as `indexed_seconds`. Raises `AudioError` on failure."""
        return utterance, audio_io.load(utterance, self.family.sample_rate)

    def _augment(
        self, clips: list[Clip], micro_batch: MicroBatch, failures: list[str]
    ) -> tuple[list[Clip], PendingEffects | None]:
        """Returns the clips to collate, and any effects that are left for the device. It may add to `failures`."""
        return clips, None

    def _finish_batch(self, batch: Batch, clips: list[Clip]) -> Batch:
        """Returns the batch with any changes that a subclass makes after collating `clips`."""
        return batch

    def _collate(self, clips: list[Clip]) -> Inputs:
        return self.family.collate([utterance for utterance, _ in clips], [wave for _, wave in clips])

    def _find_problem(self, utterance: Utterance, wave: audio_io.Wave) -> Problem | None:
        return self.family.problem(utterance, len(wave) / self.family.sample_rate)

    def _collate_noise(self, micro_batch: MicroBatch) -> Inputs:
        """Returns one row of faint noise, for a micro-batch with no readable file.

        This rank must still run a forward and a backward pass, or the other ranks would wait for it.
        """
        row = micro_batch.rows[0]
        samples = int((self.corpus.seconds[row] + _NOISE_EXTRA_SECONDS) * self.family.sample_rate)
        noise = np.random.normal(0, _NOISE_STD, samples).astype(np.float32)
        return self._collate([(self.corpus.utterances[row], noise)])


class TrainingBatches(Batches):
    """Loads micro-batches for training: with speed perturbation, and padded to `shapes` if those are given.

    The effects of `augmenter` are applied before collating, or left for the device if `device_waves` is given.
    """

    def __init__(
        self,
        corpus: Corpus,
        family: Collator,
        seed: int,
        shapes: PaddedShapes | None = None,
        augmenter: Augmenter | None = None,
        device_waves: PaddedWaves | None = None,
    ) -> None:
        super().__init__(corpus, family, seed)
        self._shapes = shapes
        self._augmenter = augmenter
        self._device_waves = device_waves

    def _augment(
        self, clips: list[Clip], micro_batch: MicroBatch, failures: list[str]
    ) -> tuple[list[Clip], PendingEffects | None]:
        if self._augmenter is None or micro_batch.filler:
            return clips, None
        try:
            effects = self._augmenter.draw([len(wave) for _, wave in clips], micro_batch.epoch, micro_batch.index)
        except audio_io.AudioError as error:  # a damaged recording of noise counts towards `data.max_unreadable`
            failures.append(str(error))
            return clips, None
        if self._device_waves is not None:
            return clips, (effects, self._device_waves)
        waves = torch.from_numpy(audio_io.pad_waves([wave for _, wave in clips]))
        effects.apply_on_one_thread(waves)
        return [(utterance, waves[row, : len(wave)].numpy()) for row, (utterance, wave) in enumerate(clips)], None

    def _load_clip(self, utterance: Utterance, indexed_seconds: float, speed: float) -> Clip:
        sample_rate = self.family.sample_rate
        # `needs_sound` raises for a transcript over digital silence. Indexing looks for that only in the first rows.
        wave = audio_io.load(utterance, sample_rate, speed, needs_sound=bool(utterance.target))
        seconds = len(wave) * speed / sample_rate  # the length before speed perturbation
        if seconds > _MAX_LENGTH_RATIO * indexed_seconds + _MAX_EXTRA_SECONDS:
            cause = (
                f'lasts {seconds:.2f} s, but its "duration" or its header at the start said {indexed_seconds:.2f} s.'
            )
            raise audio_io.AudioError(utterance.fault(cause))
        if self._find_problem(utterance, wave):
            # At this speed the audio is too short for its text or too long for the model, so it is played unchanged.
            speed = 1.0
            wave = audio_io.load(utterance, sample_rate)
            problem = self._find_problem(utterance, wave)
            if problem:  # the family accepted this row before training, at its indexed length
                cause = f"has another length than when it was indexed, which makes it an utterance {problem.reason}."
                raise audio_io.AudioError(utterance.fault(cause))
        return self.family.draw(utterance, wave, 1 / speed)

    def _finish_batch(self, batch: Batch, clips: list[Clip]) -> Batch:
        if self._shapes is None:
            return batch
        samples = max(len(wave) for _, wave in clips)
        batch = replace(batch, inputs=self._shapes.pad(self.family, batch.inputs, samples, len(clips)))
        if batch.plan.filler:  # its seconds must stay zero
            return batch
        # The earlier value can be the larger one, since it counts the model's own padding to `least_seconds`.
        padded_seconds = self._shapes.fit(samples, len(clips)).size / self.family.sample_rate
        return replace(batch, padded_seconds=max(batch.padded_seconds, padded_seconds))


class ScoringBatches(Batches):
    """Loads micro-batches for validation and tests, where every row is decoded but not every row has a loss.

    A piece that was cut from a longer recording has no loss, because it has no transcript of its own. Nor has a row
    that the model could not train on, unless the family's `Problem` for it sets `has_loss`.
    """

    def __init__(self, pieces: Pieces, family: Collator) -> None:
        super().__init__(pieces.corpus, family)
        self._rows_without_transcript = pieces.partial

    def _finish_batch(self, batch: Batch, clips: list[Clip]) -> Batch:
        """If only some rows have a loss, collates those a second time. `inputs` keeps all rows, for decoding."""
        clips_with_loss = [clip for row, clip in zip(batch.rows, clips, strict=True) if self._has_loss(row, clip)]
        if len(clips_with_loss) == len(clips):
            return batch
        if not clips_with_loss:
            return replace(batch, count=0)
        loss_inputs = self._collate(clips_with_loss)
        return replace(batch, loss_inputs=loss_inputs, count=self.family.count(loss_inputs))

    def _has_loss(self, row: int, clip: Clip) -> bool:
        if row in self._rows_without_transcript:
            return False
        problem = self._find_problem(*clip)
        return problem is None or problem.has_loss

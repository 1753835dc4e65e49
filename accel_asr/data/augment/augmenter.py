"""Chooses the rooms, noises and telephone lines of each training micro-batch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from accel_asr.data.audio.audio_io import Wave, pad_waves
from accel_asr.data.augment import rooms
from accel_asr.data.augment.effects import Effects
from accel_asr.data.augment.sounds import Sounds, find_sounds
from accel_asr.job import AugmentSection, DataSection
from accel_asr.utils.seeding import Stream, generator
from accel_asr.utils.text import format_count


@dataclass(frozen=True)
class Augmenter:
    """The waveform augmentation of one run."""

    settings: AugmentSection
    seed: int
    sample_rate: int
    noises: Sounds | None
    recorded_rooms: Sounds | None
    simulated_rooms: Sequence[Wave]

    @classmethod
    def of(
        cls,
        settings: AugmentSection,
        data: DataSection,
        seed: int,
        sample_rate: int,
        run_once: Callable[..., Any] = operator.call,
    ) -> Self | None:
        """Opens the sounds that the job names. Returns None if the job asks for no effect.

        With `Ranks.on_main` as `run_once`, only one rank measures the files.
        """
        settings = settings.builtin_keys
        has_noise = settings.noise is not None and settings.noise_share > 0
        if not (settings.enabled and (has_noise or settings.reverb or settings.telephone)):
            return None
        noises = None
        if has_noise and settings.noise is not None:
            noises = Sounds(find_sounds(settings.noise, "augment.noise", data, run_once), sample_rate, "augment.noise")
        recorded_rooms = None
        simulated_rooms: Sequence[Wave] = ()
        if settings.reverb and settings.impulses is not None:
            recordings = find_sounds(settings.impulses, "augment.impulses", data, run_once)
            recorded_rooms = Sounds(recordings, sample_rate, "augment.impulses")
        elif settings.reverb:
            simulated_rooms = rooms.simulate_rooms(seed, sample_rate)
        return cls(settings, seed, sample_rate, noises, recorded_rooms, simulated_rooms)

    @property
    def sounds_by_key(self) -> dict[str, Sounds]:
        sounds = {"augment.noise": self.noises, "augment.impulses": self.recorded_rooms}
        return {key: recordings for key, recordings in sounds.items() if recordings}

    def describe(self) -> list[str]:
        """Returns a line on each effect, for the run's summary."""
        settings = self.settings
        lines = []
        if settings.reverb:
            count = len(self.recorded_rooms.recordings if self.recorded_rooms else self.simulated_rooms)
            kind = "recorded room" if self.recorded_rooms else "simulated room"
            lines.append(f"reverb for {settings.reverb:.0%} of the utterances, from {format_count(count, kind)}")
        if self.noises:
            low, high = settings.noise_snr
            source = (
                f"{format_count(len(self.noises.recordings), 'recording')}, {self.noises.seconds / 60:,.1f} minutes"
            )
            lines.append(
                f"noise for {settings.noise_share:.0%} of the utterances, at {low:g} to {high:g} dB, from {source}"
            )
        if settings.telephone:
            lines.append(f"a telephone line for {settings.telephone:.0%} of the utterances")
        return lines

    def draw(self, lengths: Sequence[int], epoch: int, index: int) -> Effects:
        """Returns the effects for waves of these lengths. They depend only on the seed and the micro-batch's position.

        Each effect has a generator of its own, so turning one on changes nothing else in the run.
        """
        settings = self.settings
        samples = max(lengths)
        room_random, noise_random, line_random = generator(self.seed, Stream.EFFECTS, epoch, index).spawn(3)
        room_rows = _draw_rows(lengths, settings.reverb, room_random)
        noise_rows = _draw_rows(lengths, settings.noise_share if self.noises else 0.0, noise_random)
        impulses = [self._draw_impulse(room_random) for _ in range(len(room_rows))]
        noises = [self._draw_noise(lengths[row], noise_random) for row in noise_rows.tolist()]
        return Effects(
            sample_rate=self.sample_rate,
            samples=samples,
            lengths=torch.tensor(lengths),
            room_rows=room_rows,
            impulses=torch.from_numpy(pad_waves(impulses)),
            noise_rows=noise_rows,
            noises=torch.from_numpy(pad_waves(noises, samples)),
            telephone_rows=_draw_rows(lengths, settings.telephone, line_random),
        )

    def _draw_impulse(self, random: np.random.Generator) -> Wave:
        if self.recorded_rooms:
            return rooms.align_impulse(self.recorded_rooms.draw_whole(random), self.sample_rate)
        return self.simulated_rooms[int(random.integers(len(self.simulated_rooms)))]

    def _draw_noise(self, samples: int, random: np.random.Generator) -> Wave:
        """Returns noise at a random signal-to-noise ratio below a wave whose energy is 1."""
        assert self.noises is not None
        noise = self.noises.draw_excerpt(samples, random)
        low, high = self.settings.noise_snr
        decibels = random.uniform(low, high)
        energy = np.square(noise, dtype=np.float64).sum()
        return noise * np.float32(10 ** (-decibels / 20) / np.sqrt(energy)) if energy else noise


def _draw_rows(lengths: Sequence[int], share: float, random: np.random.Generator) -> Tensor:
    is_drawn = random.random(len(lengths)) < share
    return torch.from_numpy(np.flatnonzero(is_drawn & (np.array(lengths) > 0)))

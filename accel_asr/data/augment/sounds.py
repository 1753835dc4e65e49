"""Reads the recordings of `augment.noise` and `augment.impulses`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from accel_asr.data.audio import audio_io
from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index import cache
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.recordings import Recording, find_recordings
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_count

_MAX_HELD_SECONDS = 1800  # 115 MB at 16 kHz. More audio than this is decoded each time that it is needed.


def find_sounds(path: Path, key: str, settings: DataSection, run_once: Callable[..., Any]) -> list[Recording]:
    """Returns the audio of a file, a folder or a manifest. Raises `UserError`, naming `key`, if any is unusable."""
    if not path.exists():
        raise UserError(f"{key}: {path} does not exist.")
    # The keys that name columns and roots describe the manifests of speech, so they do not apply here.
    options = ManifestOptions(
        encoding=settings.encoding, allow_pipes=settings.allow_pipes, joining=Joining(which=False), needs_text=False
    )

    def open_manifest(manifest: Path) -> Index:
        return cache.open_index(manifest, options, False, cache.cache_folder(settings.cache_dir), show_progress)

    try:
        found = find_recordings([path], open_manifest, run_once)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    faults = [*found.unusable, *(str(sound.fault("is empty.")) for sound, seconds in found.readable if seconds == 0)]
    if faults:
        raise UserError(f"{key}: {faults[0]}\n{format_count(len(faults), 'recording')} of {path} cannot be used.")
    if not found.readable:
        raise UserError(f"{key}: {path} holds no audio.")
    return found.readable


class Sounds:
    """Recordings to draw from. A small collection is decoded once, and loader workers share it."""

    def __init__(self, recordings: list[Recording], sample_rate: int, key: str) -> None:
        self.recordings = recordings
        self.seconds = sum(seconds for _, seconds in recordings)
        self._sample_rate = sample_rate
        self._held: list[Wave] = []
        if self.seconds <= _MAX_HELD_SECONDS:
            self._held = [self._load_at_start(number, key) for number in range(len(recordings))]

    def _load_at_start(self, number: int, key: str) -> Wave:
        try:
            return self._load_whole(number)
        except audio_io.AudioError as error:
            raise UserError(f"{key}: {error}") from None

    def _load_whole(self, number: int) -> Wave:
        sound, _ = self.recordings[number]
        wave = audio_io.load(sound, self._sample_rate)
        if not wave.any():
            raise audio_io.AudioError(sound.fault("is digital silence. Remove it."))
        return wave

    @property
    def names_and_lengths(self) -> list[tuple[str, float]]:
        """What a resume compares. It stays the same if the folder moves."""
        return [(sound.path.name, round(seconds, 2)) for sound, seconds in self.recordings]

    def draw_whole(self, random: np.random.Generator) -> Wave:
        """Returns one of the recordings. Each is as likely as any other."""
        number = int(random.integers(len(self.recordings)))
        return self._held[number] if self._held else self._load_whole(number)

    def draw_excerpt(self, samples: int, random: np.random.Generator) -> Wave:
        """Returns that many samples from a random place in one of the recordings. A shorter recording is looped."""
        number = int(random.integers(len(self.recordings)))
        place = random.random()
        if self._held:
            wave = self._held[number]
        else:
            sound, seconds = self.recordings[number]
            needed_seconds = samples / self._sample_rate
            if seconds > needed_seconds:
                offset = (sound.offset or 0.0) + place * (seconds - needed_seconds)
                sound = replace(sound, offset=offset, duration=needed_seconds)
            wave = audio_io.load(sound, self._sample_rate)
        if len(wave) >= samples:
            start = int(place * (len(wave) - samples))
            return wave[start : start + samples]
        return np.resize(np.roll(wave, int(place * len(wave))), samples)

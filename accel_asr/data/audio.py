"""Measuring and decoding audio files."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from accel_asr.data.manifest import Utterance
from accel_asr.errors import UserError

# Manifests round their times and lossy codecs pad their ends, so lengths within this many seconds agree.
TOLERANCE_SECONDS = 0.1

Wave = NDArray[np.float32]


class AudioError(UserError):
    pass


@contextmanager
def _opened(utterance: Utterance) -> Iterator[soundfile.SoundFile]:
    try:
        # Python opens the file first, as libsndfile reports every failure to do so as "System error".
        with utterance.path.open("rb", buffering=0) as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            yield file
    except FileNotFoundError:
        hint = " Relative paths start at the manifest, or at data.audio_root." if utterance.manifest else ""
        raise AudioError(f"{utterance.place} does not exist (looked for {utterance.path.absolute()}).{hint}") from None
    except OSError as error:
        raise AudioError(f"{utterance.place} cannot be read: {error.strerror}.") from None
    except soundfile.LibsndfileError as error:
        raise AudioError(f"{utterance.place} cannot be decoded as audio: {error.error_string}") from None


def _span(utterance: Utterance, file: soundfile.SoundFile) -> tuple[int, int]:
    """The first frame and the number of frames. `duration` cuts only together with `offset`."""
    if utterance.channel is not None and utterance.channel >= file.channels:
        raise AudioError(f"{utterance.place} has no channel {utterance.channel}: it has {file.channels}, from 0.")
    if utterance.offset is None:
        return 0, file.frames
    length, end = file.frames / file.samplerate, utterance.offset + (utterance.duration or 0)
    if utterance.offset >= length or end > length + TOLERANCE_SECONDS:
        raise AudioError(f'{utterance.place} lasts {length:.2f} s, but "offset" and "duration" reach {end:.2f} s.')
    start = round(utterance.offset * file.samplerate)
    wanted = file.frames if utterance.duration is None else round(utterance.duration * file.samplerate)
    return start, min(wanted, file.frames - start)


def measure(utterance: Utterance) -> tuple[float, int, int]:
    """Seconds, sample rate and channels, from the file's header."""
    with _opened(utterance) as file:
        return _span(utterance, file)[1] / file.samplerate, file.samplerate, file.channels


def load(utterance: Utterance, sample_rate: int, speed: float = 1.0) -> Wave:
    """Mono samples in [-1, 1] at `sample_rate`. One resampling does both the rate and the speed."""
    with _opened(utterance) as file:
        start, frames = _span(utterance, file)
        if start:
            file.seek(start)
        samples, native_rate = file.read(frames, dtype="float32", always_2d=True), file.samplerate
    if len(samples) < frames - TOLERANCE_SECONDS * native_rate:
        raise AudioError(f"{utterance.place} is cut short: it holds less audio than its header says.")
    if utterance.channel is None and samples.shape[1] > 1:
        wave = samples.mean(axis=1)
    else:
        wave = np.ascontiguousarray(samples[:, utterance.channel or 0])
    if not np.isfinite(wave).all():
        raise AudioError(f"{utterance.place} holds samples that are NaN or infinite.")
    if native_rate * speed == sample_rate or not len(wave):
        return wave
    return soxr.resample(wave, native_rate * speed, sample_rate)

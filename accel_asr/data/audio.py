"""Measuring and decoding audio files."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from accel_asr.data import sources
from accel_asr.data.containers import Container, Undecodable
from accel_asr.data.manifest import MISSING, UNREADABLE, DataError, Utterance, not_found

# Manifests round their times and lossy codecs pad their ends, so lengths within this many seconds agree.
TOLERANCE_SECONDS = 0.1

_SHORT_WAV = re.compile(r"Bytes/sec +: (\d+).*\ndata : (\d+) \(should be (\d+)\)", re.DOTALL)
_PLACEHOLDER_BYTES = 2**30 - 2**16  # programs that write a WAV into a pipe give it at least this size

Wave = NDArray[np.float32]


class AudioError(DataError):
    pass


def _error(utterance: Utterance, what: str) -> AudioError:
    return AudioError(utterance.fault(what, UNREADABLE))


def missing(utterance: Utterance) -> AudioError:
    manifest = utterance.manifest if utterance.span is None else None
    return AudioError(utterance.fault(not_found(utterance.source, utterance.root, manifest), MISSING))


@contextmanager
def _opened(utterance: Utterance) -> Iterator[Any]:
    try:
        # Python opens the file first, as libsndfile reports every failure to do so as "System error".
        with sources.opened(utterance) as raw, ExitStack() as stack:
            yield _decoder(raw, stack)
    except FileNotFoundError:
        raise missing(utterance) from None
    except OSError as error:
        raise _error(utterance, f"cannot be read: {error.strerror}.") from None
    except soundfile.LibsndfileError as error:
        raise _error(utterance, f"cannot be decoded as audio: {error.error_string}") from None
    except Undecodable as error:
        raise _error(utterance, f"cannot be decoded as audio: {error}.") from None


def _decoder(raw: IO[bytes], stack: ExitStack) -> Any:
    has_no_table = _is_bare_mp3(raw)
    try:
        file = stack.enter_context(soundfile.SoundFile(raw.fileno() if type(raw) is io.FileIO else raw, closefd=False))
    except soundfile.LibsndfileError:
        return Container(raw)
    if file.format == "WAV":
        if not file.frames and raw.seek(0, io.SEEK_END) > 1000:  # its writer could not go back to fill in the size
            return Container(raw)
        if sizes := _SHORT_WAV.search(file.extra_info):
            rate, stated, held = map(int, sizes.groups())
            if held + TOLERANCE_SECONDS * rate < stated < _PLACEHOLDER_BYTES:
                raise OSError(0, "it is cut short, and holds less audio than its header says")
    if file.format == "MP3" and has_no_table:  # libsndfile then guesses the length, and reads no further
        position, counted = raw.tell(), Container(raw)
        if abs(counted.frames - file.frames) > TOLERANCE_SECONDS * file.samplerate:
            return counted
        raw.seek(position)
    return file


def _is_bare_mp3(raw: IO[bytes]) -> bool:
    """Whether, if this is an MP3, its first frame lacks the table that gives the length."""
    if (start := raw.read(64)).startswith(b"ID3"):
        raw.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:10]))))
        start = raw.read(64)
    raw.seek(0)
    return b"Xing" not in start and b"Info" not in start


def _span(utterance: Utterance, file: Any) -> tuple[int, int]:
    """The first frame and the number of frames. `duration` cuts only together with `offset`."""
    if utterance.channel is not None and utterance.channel >= file.channels:
        raise _error(utterance, f"has no channel {utterance.channel}: it has {file.channels}, from 0.")
    if utterance.offset is None:
        return 0, file.frames
    length, end = file.frames / file.samplerate, utterance.offset + (utterance.duration or 0)
    if utterance.offset >= length or end > length + TOLERANCE_SECONDS:
        raise _error(utterance, f"lasts {length:.2f} s, but the times of its segment reach {end:.2f} s.")
    start = round(utterance.offset * file.samplerate)
    wanted = file.frames if utterance.duration is None else round(utterance.duration * file.samplerate)
    return start, min(wanted, file.frames - start)


def measure(utterance: Utterance) -> tuple[float, int, int]:
    """Seconds, sample rate and channels, from the file's header."""
    with _opened(utterance) as file:
        return _span(utterance, file)[1] / file.samplerate, file.samplerate, file.channels


def decode(utterance: Utterance) -> tuple[Wave, int]:
    """Samples in [-1, 1] as (frames, channels), of the channel that was picked or of all, and their rate."""
    with _opened(utterance) as file:
        start, frames = _span(utterance, file)
        if start:
            file.seek(start)
        samples, native_rate = file.read(frames, dtype="float32", always_2d=True), file.samplerate
    if len(samples) < frames - TOLERANCE_SECONDS * native_rate:
        raise _error(utterance, "is cut short: it holds less audio than its header says.")
    if utterance.channel is not None:
        samples = samples[:, utterance.channel, None]
    if not np.isfinite(samples).all():
        raise _error(utterance, "holds samples that are NaN or infinite.")
    return samples, native_rate


def load(utterance: Utterance, sample_rate: int, speed: float = 1.0) -> Wave:
    """Mono samples in [-1, 1] at `sample_rate`. One resampling does both the rate and the speed."""
    samples, native_rate = decode(utterance)
    wave = samples.mean(axis=1) if samples.shape[1] > 1 else np.ascontiguousarray(samples[:, 0])
    if native_rate * speed == sample_rate or not len(wave):
        return wave
    return soxr.resample(wave, native_rate * speed, sample_rate)

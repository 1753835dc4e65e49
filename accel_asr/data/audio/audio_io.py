"""Measuring and decoding audio files."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import soundfile
import soxr

from accel_asr.data.audio import decoders, levels, sources
from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS, Undecodable
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import NotFinite, Reader
from accel_asr.data.audio.sources import Content
from accel_asr.data.utterance import ALL_ZEROS, MISSING, UNREADABLE, DataError, Fault, Utterance, not_found

_PROBED_FRAMES, _MOST_PROBED_FRAMES, _PROBED_BYTES = 2048, 1 << 22, 4096
_PIECE_SECONDS = 60
_LATER_PROBES = (1 / 2, 1 / 4, 3 / 4, 3 / 8, 5 / 8)  # shares of a long recording, each read for a second
_SPEECH_PEAK = 0.03
_PLAIN_COHERENCE = 0.7


class AudioInfo(NamedTuple):
    seconds: float
    rate: int = 0  # 0 where the manifest was trusted
    channels: int = 0
    size: int = 0  # the bytes of the file, or of its part of a shard
    fingerprint: int = 0  # 0 where none was taken
    stamp: int = 0  # of the file when the fingerprint was taken
    quirks: int = 0  # of `Quirk`


class AudioError(DataError):
    pass


def _error(utterance: Utterance, what: str) -> AudioError:
    return AudioError(utterance.fault(what, UNREADABLE))


def missing(utterance: Utterance) -> AudioError:
    manifest = utterance.manifest if utterance.span is None else None
    return AudioError(utterance.fault(not_found(utterance.source, utterance.root, manifest), MISSING))


def all_zeros(utterance: Utterance) -> Fault:
    channel = "" if utterance.channel is None else f" in channel {utterance.channel}"
    what = f"has a transcript, but its samples{channel} are all zeros. Correct its audio, its times or its channel."
    return utterance.fault(what, ALL_ZEROS)


class _Opened:
    """Gives a decoder and the bytes that it reads, and turns their failures into an `AudioError`.

    A generator with `contextmanager` would add a tenth to the time of measuring a file.
    """

    def __init__(self, utterance: Utterance, will_seek: bool = False) -> None:
        self._utterance = utterance
        self._will_seek = will_seek

    def __enter__(self) -> tuple[Reader, Content]:
        # Python opens the file first, as libsndfile reports every failure to do so as "System error".
        try:
            self._source = sources.Source(self._utterance)
        except OSError as error:
            raise _named(self._utterance, error) from None
        try:
            self._reader = decoders.open_reader(self._utterance, self._source, self._will_seek)
        except BaseException as error:
            self._source.close()
            raise _named(self._utterance, error) from None
        return self._reader, self._source.content

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._reader.close()
        self._source.close()
        if error is not None:
            raise _named(self._utterance, error) from None


def _named(utterance: Utterance, error: BaseException) -> BaseException:
    """An `AudioError` in place of a failure that the file caused."""
    match error:
        case FileNotFoundError():
            return missing(utterance)
        case OSError():
            return _error(utterance, f"cannot be read: {error.strerror}.")
        case soundfile.LibsndfileError():
            return _error(utterance, f"cannot be decoded as audio: {error.error_string}")
        case MemoryError():
            return _error(utterance, "does not fit into memory, or has a damaged header that says so.")
        case NotFinite():
            return _error(utterance, "holds samples that are NaN or infinite.")
        case Undecodable():
            return _error(utterance, f"cannot be decoded as audio: {error}.")
    return error


def _span(utterance: Utterance, file: Reader) -> tuple[int, int]:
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


def measure(utterance: Utterance, with_fingerprint: bool = False) -> AudioInfo:
    """From the file's header. With a fingerprint a few places are decoded too, which finds the rest of its quirks."""
    stamp = sources.stamp(utterance) if with_fingerprint else 0
    with _Opened(utterance) as (file, content):
        start, frames = _span(utterance, file)
        seconds = frames / file.samplerate
        fingerprint = quirks = 0
        if with_fingerprint:
            # Damage past the header is named when the audio is decoded.
            with suppress(soundfile.LibsndfileError, Undecodable, AudioError):
                probes = _lossless_probes(utterance, file, start, frames)
                fingerprint = _fingerprint(utterance, file, content, start, frames, probes)
                quirks = _decoded_quirks(utterance, file, start, frames, probes)
        quirks = int(quirks | file.quirks)
        return AudioInfo(seconds, file.samplerate, file.channels, content.size, fingerprint, stamp, quirks)


def _picked(utterance: Utterance, samples: Wave) -> Wave:
    return samples if utterance.channel is None else samples[:, utterance.channel, None]


def _lossless_probes(utterance: Utterance, file: Reader, start: int, frames: int) -> list[Wave]:
    """The samples at a few places. There are none for a lossy file."""
    if not file.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")):
        return []

    def samples_at(place: int, count: int) -> Wave:
        return _picked(utterance, file.read_stored(start + place, min(count, frames - place)))

    probes = [samples_at(place, _PROBED_FRAMES) for place in (frames // 4, frames // 2)]
    if not any(probe.any() for probe in probes):  # such as a short word that is padded with zeros
        return [samples_at(0, _MOST_PROBED_FRAMES)]
    return probes


def _fingerprint(
    utterance: Utterance, file: Reader, content: Content, start: int, frames: int, probes: list[Wave]
) -> int:
    """A hash of the length and of a few places in the audio. Checkpoints hold digests of these.

    A lossless file gives its samples, so WAV and FLAC agree. Any other gives its bytes, since the samples that a
    lossy decoder makes differ between CPUs.
    """
    digest = hashlib.sha256(f"{frames} {file.samplerate}".encode())
    if probes:
        digest.update(b"".join(probe.tobytes() for probe in probes))
    else:
        digest.update(f"{start} {utterance.channel}".encode())
        # Tags stand at the start and differ in size, so the places are counted from the end.
        distance = _PROBED_BYTES
        while distance <= max(content.size, _PROBED_BYTES):
            digest.update(content.at(max(content.size - distance, 0), _PROBED_BYTES))
            distance *= 2
    return int.from_bytes(digest.digest()[:8])


def _decoded_quirks(utterance: Utterance, file: Reader, start: int, frames: int, probes: list[Wave]) -> int:
    """The quirks that only samples show. All of them are decoded only if no probe is plainly ordinary."""
    if not frames:
        return 0
    seconds = frames / file.samplerate
    is_loud = file.is_float and any(levels.peak(probe) > 1 for probe in probes)
    if is_loud or file.may_hide_quirks(start, frames):
        return _quirks_of_all_samples(utterance, seconds)
    if any(map(_is_ordinary, probes or _lossy_probes(utterance, file, start, frames))):
        return 0
    if seconds > _PIECE_SECONDS:
        later = (_piece(utterance, seconds * share, 1.0) for share in _LATER_PROBES)
        if any(_is_ordinary(samples) and not quirks for samples, _, quirks in map(_decode, later)):
            return 0
    return _quirks_of_all_samples(utterance, seconds)


def _lossy_probes(utterance: Utterance, file: Reader, start: int, frames: int) -> Iterator[Wave]:
    """The first samples, which take no seeking in a whole file. An encoder's own silence may fill the very first."""
    for count in (_PROBED_FRAMES, file.samplerate):
        if start:
            yield _decode(_piece(utterance, 0, min(count, frames) / file.samplerate))[0]
        else:  # from the start again, since libsndfile prints errors when it goes on in an MP3
            yield _picked(utterance, file.read(0, min(count, frames)))


def _is_ordinary(probe: Wave) -> bool:
    if levels.is_silent(probe):
        return False
    if probe.shape[1] == 1:
        return True
    # Channels that cancel in speech need not do so in its pauses.
    return levels.peak(probe) > _SPEECH_PEAK and levels.coherence(probe) > _PLAIN_COHERENCE


def _piece(utterance: Utterance, start: float, seconds: float) -> Utterance:
    return replace(utterance, offset=(utterance.offset or 0) + start, duration=seconds)


def pieces(utterance: Utterance, seconds: float, longest: float) -> Iterable[Utterance]:
    """Equal stretches of an utterance of `seconds`, so that little of it need be in memory at once."""
    count = math.ceil(seconds / longest)
    if count <= 1:
        return [utterance]
    return (_piece(utterance, seconds * number / count, seconds / count) for number in range(count))


def _quirks_of_all_samples(utterance: Utterance, seconds: float) -> int:
    quirks = 0
    is_silent = True
    for samples, _, found in map(_decode, pieces(utterance, seconds, _PIECE_SECONDS)):
        quirks |= found
        if levels.cancels(samples):
            quirks |= Quirk.CHANNELS_CANCEL
        is_silent = is_silent and levels.is_silent(samples)
    return quirks | Quirk.SILENT if is_silent else quirks


def _decode(utterance: Utterance) -> tuple[Wave, int, int]:
    """The samples, their rate, and the quirks that reading them showed."""
    with _Opened(utterance, will_seek=utterance.offset is not None) as (file, _):
        start, frames = _span(utterance, file)
        samples = file.read(start, frames)
    if len(samples) < frames - TOLERANCE_SECONDS * file.samplerate:
        raise _error(utterance, "is cut short: it holds less audio than its header says.")
    return _picked(utterance, samples), file.samplerate, file.quirks


def decode(utterance: Utterance) -> tuple[Wave, int]:
    """Samples in [-1, 1] as (frames, channels), of the channel that was picked or of all, and their rate."""
    samples, native_rate, _ = _decode(utterance)
    return samples, native_rate


def load(utterance: Utterance, sample_rate: int, speed: float = 1.0, needs_sound: bool = False) -> Wave:
    """Mono samples in [-1, 1] at `sample_rate`. One resampling does both the rate and the speed.

    With `needs_sound`, audio that is all zeros is an error.
    """
    samples, native_rate = decode(utterance)
    if needs_sound and len(samples) and levels.is_silent(samples):
        raise AudioError(all_zeros(utterance))
    wave = levels.mono(samples)
    if native_rate * speed == sample_rate or not len(wave):
        return wave
    return soxr.resample(wave, native_rate * speed, sample_rate)

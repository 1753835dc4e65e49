"""Measures and decodes the audio of an utterance.

`measure` reads the header, `decode` returns the samples as they are, and `load` returns a mono wave at a model's rate.
All three raise `AudioError` for a bad file. A frame is one sample of each channel. A quirk is something unusual about
a file that the readers handle and that users are told of, such as channels that cancel (see `quirks.py`).
A recording is all the audio of a file, and an utterance is either a whole recording or a segment of one. A probe is a
short run of frames that is decoded as a spot check.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from accel_asr.data.audio import decoders, levels, sources
from accel_asr.data.audio.containers.common import TOLERANCE_SECONDS, UndecodableError
from accel_asr.data.audio.fingerprint import PROBE_FRAMES, compute_fingerprint, read_lossless_probes
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import NonFiniteSamplesError, Reader, Segment
from accel_asr.data.audio.sources import ByteView
from accel_asr.data.utterance import ALL_ZEROS, MISSING, UNREADABLE, DataError, Fault, Utterance, format_not_found

logger = logging.getLogger(__name__)

# The search for quirks decodes a long utterance in pieces of at most this length, which bounds its memory.
_MAX_PIECE_SECONDS = 60
# Decoding all the pieces is slow, so such an utterance is first probed at these fractions of its length. They are tried
# in this order, from the middle, until one probe rules the quirks out.
_EXTRA_PROBE_POSITIONS = (1 / 2, 1 / 4, 3 / 4, 3 / 8, 5 / 8)
_EXTRA_PROBE_SECONDS = 1.0
# A probe shows that the channels do not cancel if it is loud enough to be speech, and its coherence is high enough (see
# `levels.measure_coherence`). Channels cancel only below 0.3, but a probe is a small sample, so it must clear that by a
# margin. Both values are rules of thumb: a probe that misses either one only causes more decoding.
_MIN_SPEECH_PEAK = 0.03
_MIN_NON_CANCELLING_COHERENCE = 0.7


class AudioInfo(NamedTuple):
    """What is known about an utterance's audio after measuring it."""

    seconds: float
    rate: int = 0  # the sample rate; it and `channels` are 0 if the length was taken from the manifest
    channels: int = 0
    size: int = 0  # in bytes: the size of the file, or of the utterance's member in a shard such as a tar file
    fingerprint: int = 0  # a hash of the audio (see `fingerprint.py`); 0 if none was taken
    # A hash of the file's path, size and modification times when the fingerprint was taken. While it stays the same,
    # the fingerprint need not be taken again.
    stamp: int = 0
    quirks: int = 0  # `Quirk` flags


class AudioError(DataError):
    """An utterance's audio is missing or cannot be used. Its `fault` names the row and the cause."""


class _Decoded(NamedTuple):
    samples: Wave  # (frames, channels)
    sample_rate: int
    quirks: int  # the `Quirk` flags that the reader found


def measure(utterance: Utterance, with_fingerprint: bool = False) -> AudioInfo:
    """Returns the length and the format of an utterance's audio, from the file's header.

    With `with_fingerprint` it also decodes a few short probes, for the fingerprint and for the quirks that only the
    samples show. If the probes do not rule those quirks out, it decodes the whole utterance.
    """
    stamp = sources.compute_stamp(utterance) if with_fingerprint else 0
    with _OpenRecording(utterance) as (reader, content):
        segment = _locate_segment(utterance, reader)
        seconds = segment.frames / reader.sample_rate
        fingerprint = 0
        quirks = 0
        if with_fingerprint:
            try:
                probes = read_lossless_probes(reader, segment, utterance.channel)
                fingerprint = compute_fingerprint(reader, content, segment, utterance.channel, probes)
                quirks = _find_sample_quirks(utterance, reader, segment, probes)
            except (soundfile.LibsndfileError, UndecodableError, AudioError) as error:
                # Damage after the header is reported later, when the audio is decoded for use.
                logger.debug("%s has a valid header, but probing its samples failed: %r", utterance.name, error)
        quirks = int(quirks | reader.quirks)
        return AudioInfo(seconds, reader.sample_rate, reader.channels, content.size, fingerprint, stamp, quirks)


def decode(utterance: Utterance) -> tuple[Wave, int]:
    """Returns an utterance's samples in [-1, 1] as (frames, channels), and their sample rate.

    If the utterance names a channel, only that channel is returned.
    """
    decoded = _decode_with_quirks(utterance)
    return decoded.samples, decoded.sample_rate


def load(utterance: Utterance, sample_rate: int, speed: float = 1.0, needs_sound: bool = False) -> Wave:
    """Returns an utterance as a mono wave in [-1, 1] at `sample_rate`, played `speed` times as fast.

    With `needs_sound`, audio that is all zeros raises `AudioError`. Training sets it for an utterance that has a
    transcript, so that the model does not learn to write words for silence.
    """
    samples, file_sample_rate = decode(utterance)
    if needs_sound and len(samples) and levels.is_silent(samples):
        raise AudioError(make_all_zeros_fault(utterance))
    wave = levels.mix_to_mono(samples)
    # One resampling changes both the rate and the speed.
    playback_rate = file_sample_rate * speed
    if playback_rate == sample_rate or not len(wave):
        return wave
    return soxr.resample(wave, playback_rate, sample_rate)


def split_into_pieces(utterance: Utterance, seconds: float, max_seconds: float) -> Iterable[Utterance]:
    """Splits an utterance that lasts `seconds` into equal pieces of at most `max_seconds`.

    A caller that decodes them one by one needs little of a long recording in memory at a time.
    """
    count = math.ceil(seconds / max_seconds)
    if count <= 1:
        return [utterance]
    return (_cut_piece(utterance, seconds * index / count, seconds / count) for index in range(count))


def make_missing_error(utterance: Utterance) -> AudioError:
    """Returns the error for an utterance whose file does not exist. It says where the file was looked for."""
    # Given a manifest, the message adds hints about `data.audio_root`. They do not apply to a missing shard (such as a
    # tar file), so the manifest is withheld for a member of one. Only such a member has a `span`.
    manifest = utterance.manifest if utterance.span is None else None
    return AudioError(utterance.fault(format_not_found(utterance.source, utterance.root, manifest), MISSING))


def make_all_zeros_fault(utterance: Utterance) -> Fault:
    """Returns the fault for an utterance that has a transcript, but whose audio is digital silence."""
    channel = "" if utterance.channel is None else f" in channel {utterance.channel}"
    cause = f"has a transcript, but its samples{channel} are all zeros. Correct its audio, its times or its channel."
    return utterance.fault(cause, ALL_ZEROS)


class _OpenRecording:
    """A context manager that opens an utterance's recording, and gives its reader and its undecoded bytes.

    It turns the failures that a bad file causes, in opening or inside the block, into an `AudioError`. It is a class
    because a generator with `contextmanager` would add a tenth to the time of measuring a file. `will_seek` says that
    the caller is going to decode a segment, which affects the choice of decoder.
    """

    def __init__(self, utterance: Utterance, will_seek: bool = False) -> None:
        self._utterance = utterance
        self._will_seek = will_seek

    def __enter__(self) -> tuple[Reader, ByteView]:
        # Python opens the file first, because libsndfile reports every failure to do so as "System error".
        try:
            self._source = sources.Source(self._utterance)
        except OSError as error:
            raise _translate_error(self._utterance, error) from None
        try:
            self._reader = decoders.open_reader(self._utterance, self._source, self._will_seek)
        except BaseException as error:
            self._source.close()
            raise _translate_error(self._utterance, error) from None
        return self._reader, self._source.content

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._reader.close()
        self._source.close()
        if error is not None:
            raise _translate_error(self._utterance, error) from None


def _translate_error(utterance: Utterance, error: BaseException) -> BaseException:
    """Returns an `AudioError` for a failure that the file caused. Any other error is returned as it is."""
    match error:
        case FileNotFoundError():
            return make_missing_error(utterance)
        case OSError():
            cause = f"cannot be read: {error.strerror}."
        case soundfile.LibsndfileError():
            cause = f"cannot be decoded as audio: {error.error_string}"
        case MemoryError():
            cause = "does not fit into memory, or has a damaged header that overstates its length."
        case NonFiniteSamplesError():
            cause = "holds samples that are NaN or infinite."
        case UndecodableError():
            cause = f"cannot be decoded as audio: {error}."
        case _:
            return error
    return _make_unreadable_error(utterance, cause)


def _make_unreadable_error(utterance: Utterance, cause: str) -> AudioError:
    """Returns an error whose message is the utterance's place and name, followed by `cause`."""
    return AudioError(utterance.fault(cause, UNREADABLE))


def _locate_segment(utterance: Utterance, reader: Reader) -> Segment:
    """Returns the utterance's frames in its recording. Raises `AudioError` if the recording lacks its times or channel.

    An utterance without an `offset` is the whole recording. Its `duration` then only claims a length, and cuts nothing.
    """
    if utterance.channel is not None and utterance.channel >= reader.channels:
        cause = f"has no channel {utterance.channel}: it has {reader.channels}, numbered from 0."
        raise _make_unreadable_error(utterance, cause)
    if utterance.offset is None:
        return Segment(0, reader.frames)

    recording_seconds = reader.frames / reader.sample_rate
    end_seconds = utterance.offset + (utterance.duration or 0)
    if utterance.offset >= recording_seconds or end_seconds > recording_seconds + TOLERANCE_SECONDS:
        cause = f"lasts {recording_seconds:.2f} s, but the times of its segment reach {end_seconds:.2f} s."
        raise _make_unreadable_error(utterance, cause)
    start = round(utterance.offset * reader.sample_rate)
    frames = reader.frames if utterance.duration is None else round(utterance.duration * reader.sample_rate)
    return Segment(start, min(frames, reader.frames - start))


def _decode_with_quirks(utterance: Utterance) -> _Decoded:
    with _OpenRecording(utterance, will_seek=utterance.offset is not None) as (reader, _):
        start, frames = _locate_segment(utterance, reader)
        samples = reader.read(start, frames)
    if len(samples) < frames - TOLERANCE_SECONDS * reader.sample_rate:
        raise _make_unreadable_error(utterance, "is cut short: it holds less audio than its header says.")
    return _Decoded(levels.pick_channel(samples, utterance.channel), reader.sample_rate, reader.quirks)


def _cut_piece(utterance: Utterance, start_seconds: float, seconds: float) -> Utterance:
    """Returns a piece of an utterance. `start_seconds` counts from the start of the utterance."""
    return replace(utterance, offset=(utterance.offset or 0) + start_seconds, duration=seconds)


def _find_sample_quirks(utterance: Utterance, reader: Reader, segment: Segment, lossless_probes: list[Wave]) -> int:
    """Returns the quirks that only decoded samples show, such as silence or channels that cancel.

    One probe usually rules them out. The whole utterance is decoded only if no probe does, or if the file may have a
    quirk that probes would miss. `lossless_probes` were already read for the fingerprint; a lossy file has none.
    """
    if not segment.frames:
        return 0
    seconds = segment.frames / reader.sample_rate
    # Floats beyond [-1, 1] may be integers that were stored without being divided (`Quirk.INTEGER_SCALE`).
    may_be_misscaled = reader.is_float and any(levels.measure_peak(probe) > 1 for probe in lossless_probes)
    if may_be_misscaled or reader.may_hide_quirks(segment.start, segment.frames):
        return _find_quirks_in_all_samples(utterance, seconds)

    for probe in lossless_probes or _read_lossy_probes(utterance, reader, segment):
        if _rules_out_silence_and_cancelling(probe):
            return 0
    if seconds > _MAX_PIECE_SECONDS:
        for fraction in _EXTRA_PROBE_POSITIONS:
            decoded = _decode_with_quirks(_cut_piece(utterance, seconds * fraction, _EXTRA_PROBE_SECONDS))
            if _rules_out_silence_and_cancelling(decoded.samples) and not decoded.quirks:
                return 0
    return _find_quirks_in_all_samples(utterance, seconds)


def _read_lossy_probes(utterance: Utterance, reader: Reader, segment: Segment) -> Iterator[Wave]:
    """Yields a short probe from the start of the utterance, and then its whole first second.

    The start of a whole file needs no seeking, which is slow in a lossy format. The second probe is there because the
    silence that an encoder adds may fill the first.
    """
    for max_frames in (PROBE_FRAMES, reader.sample_rate):
        frames = min(max_frames, segment.frames)
        if segment.start:
            # `reader` was not opened with `will_seek`, so the file is opened again to reach the segment.
            yield _decode_with_quirks(_cut_piece(utterance, 0, frames / reader.sample_rate)).samples
        else:
            # Each probe starts at 0 again, because libsndfile prints errors when it continues a read in an MP3.
            yield levels.pick_channel(reader.read(0, frames), utterance.channel)


def _rules_out_silence_and_cancelling(probe: Wave) -> bool:
    """Returns whether a probe shows that its utterance is not silent, and that its channels do not cancel."""
    if levels.is_silent(probe):
        return False
    if probe.shape[1] == 1:
        return True
    # Channels that cancel during speech need not do so in its pauses, so a quiet probe proves nothing.
    is_loud_enough = levels.measure_peak(probe) > _MIN_SPEECH_PEAK
    return is_loud_enough and levels.measure_coherence(probe) > _MIN_NON_CANCELLING_COHERENCE


def _find_quirks_in_all_samples(utterance: Utterance, seconds: float) -> int:
    """Decodes the whole utterance, which lasts `seconds`, piece by piece, and returns its `Quirk` flags."""
    quirks = 0
    is_silent = True
    for piece in split_into_pieces(utterance, seconds, _MAX_PIECE_SECONDS):
        decoded = _decode_with_quirks(piece)
        quirks |= decoded.quirks
        if levels.channels_cancel(decoded.samples):
            quirks |= Quirk.CHANNELS_CANCEL
        is_silent = is_silent and levels.is_silent(decoded.samples)
    if is_silent:
        quirks |= Quirk.SILENT
    return quirks


def pad_waves(waves: Sequence[Wave], min_samples: int = 0) -> Wave:
    """Returns the waves as the rows of one array, with zeros after each."""
    padded = np.zeros((len(waves), max([min_samples, *map(len, waves)])), np.float32)
    for row, wave in enumerate(waves):
        padded[row, : len(wave)] = wave
    return padded

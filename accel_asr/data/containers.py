"""Audio that libsndfile cannot read, or would cut short, through FFmpeg."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO

import av
import numpy as np
from numpy.typing import NDArray

# Playlists and their like would open other files and addresses.
_FORMATS = "mov,matroska,ogg,mp3,aac,wav,nistsphere,asf,amr,avi,wv"
_INDEXED = {"mov", "matroska", "ogg", "wav", "asf", "avi", "wv"}  # these know their length, and seek exactly
_BARE_PACKETS = {"mp3", "aac"}  # no container surrounds their packets, so decoding can start at any
_PACKETS_PER_MARK = 32
_TRACK_END = re.compile(r"(\d{1,4}):(\d\d):(\d\d\.\d+)")  # Matroska's tag; a video may outlast its sound
_PREROLL_SECONDS = 1.0  # a lossy codec needs the audio before a place to decode it
_PADDING_SECONDS = 0.1


class Undecodable(Exception):
    pass


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[av.container.InputContainer, av.AudioStream]]:
    file.seek(0)
    try:
        with av.open(file, "r", options={"format_whitelist": _FORMATS}, metadata_errors="ignore") as container:
            streams = container.streams.audio
            if not streams or streams[0].codec_context is None or not streams[0].rate or not streams[0].channels:
                raise Undecodable("it holds no audio")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise Undecodable(error.strerror) from None


@dataclass
class _Scan:
    """What only a pass through the whole file tells."""

    frames: int = 0
    marks: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # a frame, and its byte


@lru_cache(maxsize=2048)
def _kept_scans(stamp: int) -> list[_Scan]:
    """Empty until the file is scanned. Without it, reading a recording in pieces would take quadratic time."""
    return []


class Container:
    """The part of `soundfile.SoundFile` that is needed here."""

    def __init__(self, file: IO[bytes], stamp: int, frames: int = 0) -> None:
        """`stamp` changes whenever the file does, or is 0. `frames` is its length, if that is known."""
        self._file, self._position = file, 0
        self._scans = _kept_scans(stamp) if stamp else []
        with _opened(file) as (container, stream):
            self.samplerate, self.channels = stream.rate, stream.channels
            self._format = container.format.name.partition(",")[0]
            self._unit = float(stream.time_base or 0)
            self._start = (stream.start_time or 0) * self._unit
            seconds = (stream.duration or 0) * self._unit
            if not seconds and len(container.streams) == 1:
                seconds = (container.duration or 0) / av.time_base
            elif not seconds and (end := _TRACK_END.fullmatch(stream.metadata.get("DURATION", ""))):
                seconds = max(int(end[1]) * 3600 + int(end[2]) * 60 + float(end[3]) - max(self._start, 0), 0)
            self._stated = round(seconds * self.samplerate) if self._format in _INDEXED else frames

    @property
    def frames(self) -> int:
        """A browser's WebM states no length, and an MP3 without a table only a guess."""
        return self._stated or self._scan().frames

    def _scan(self) -> _Scan:
        if not self._scans:
            with _opened(self._file) as (container, stream):
                if self._format in _BARE_PACKETS:
                    self._scans.append(self._scan_packets(container.demux(stream)))
                else:
                    self._scans.append(_Scan(sum(frame.samples for frame in container.decode(stream))))
        return self._scans[0]

    def _scan_packets(self, packets: Iterator[av.Packet]) -> _Scan:
        marks, ticks, end = [], 0, 0
        for number, packet in enumerate(packet for packet in packets if packet.size):
            if number % _PACKETS_PER_MARK == 0:
                marks.append((round(ticks * self._unit * self.samplerate), packet.pos or 0))
            ticks += packet.duration or 0
            end = (packet.pos or 0) + packet.size
        frames = round(ticks * self._unit * self.samplerate)
        return _Scan(frames, np.array([*marks, (frames, end)], np.int64))

    def seek(self, frame: int) -> None:
        self._position = frame

    def read(self, frames: int, dtype: str, always_2d: bool) -> NDArray[np.float32]:
        """(frames, channels). Where the stated length is read to its end, nothing beyond it is lost."""
        start, is_rest = self._position, self._position + frames >= self.frames
        pieces = [np.zeros((self.channels, 0), np.float32)]
        earliest = start / self.samplerate - _PREROLL_SECONDS
        if earliest > 0 and self._format in _BARE_PACKETS:
            decoded = self._decoded_packets(earliest, None if is_rest else start + frames)
        else:
            decoded = self._decoded(earliest)
        for at, samples in decoded:
            pieces.append(samples[:, max(start - at, 0) :])
            if not is_rest and at + samples.shape[1] >= start + frames:
                break
        wave = np.concatenate(pieces, axis=1).T
        return wave if is_rest and len(wave) > frames + _PADDING_SECONDS * self.samplerate else wave[:frames]

    def _decoded_packets(self, earliest: float, end: int | None) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """As `_decoded`. It reads only the bytes between the marks around the wanted frames."""
        marks, delay = self._scan().marks, round(self._start * self.samplerate)  # the encoder's, which is no audio
        first = int(np.searchsorted(marks[:, 0], earliest * self.samplerate, "right")) - 1
        last = len(marks) if end is None else int(np.searchsorted(marks[:, 0], end + delay))
        with _opened(self._file) as (_, stream):
            decoder = av.CodecContext.create(stream.codec_context.name, "r")
            assert isinstance(decoder, av.AudioCodecContext)
            self._file.seek(marks[first, 1])
            content = self._file.read(marks[min(last, len(marks) - 1), 1] - marks[first, 1])
            convert, at = av.AudioResampler("fltp", stream.layout, self.samplerate), int(marks[first, 0]) - delay
            for packet in [*decoder.parse(content), *decoder.parse(None)]:
                for converted in itertools.chain.from_iterable(map(convert.resample, decoder.decode(packet))):
                    yield at, converted.to_ndarray().astype(np.float32, copy=False)
                    at += converted.samples

    def _decoded(self, earliest: float) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Samples as (channels, frames), with the place of their first."""
        with _opened(self._file) as (container, stream):
            tick = int((earliest + self._start) / self._unit)
            skips = earliest > 0 and self._format != "nistsphere"
            if skips and self._format in _INDEXED:
                container.seek(tick, stream=stream)
            packets = container.demux(stream)
            if skips:
                packets = itertools.dropwhile(lambda packet: packet.pts is not None and packet.pts < tick, packets)
            convert, at = av.AudioResampler("fltp", stream.layout, self.samplerate), None if skips else 0
            for frame in (frame for packet in packets for frame in packet.decode()):
                if at is None:
                    at = round(((frame.time or 0) - self._start) * self.samplerate)
                for converted in convert.resample(frame):
                    yield at, converted.to_ndarray().astype(np.float32, copy=False)
                    at += converted.samples

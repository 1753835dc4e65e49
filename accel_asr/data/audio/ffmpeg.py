"""Audio that libsndfile cannot read, or would cut short, through FFmpeg."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import IO

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray

from accel_asr.data.audio.containers.common import Undecodable
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import Reader
from accel_asr.utils.clock import clock_seconds

# Playlists and their like would open other files and addresses.
_FORMATS = "mov,matroska,ogg,mp3,aac,wav,nistsphere,asf,amr,avi,wv"
_INDEXED = {"mov", "matroska", "ogg", "wav", "asf", "avi", "wv"}  # these know their length, and seek exactly
_BARE_PACKETS = {"mp3", "aac"}  # no container surrounds their packets, so decoding can start at any
_TIMED = {"mov", "matroska"}  # these give each packet its own time, so their sound can have gaps
_CHANGEABLE_CODECS = ("mp2", "mp3", "ac3", "eac3", "dca")  # each packet has its own rate and channels
_PACKETS_PER_MARK = 32
_PREROLL_SECONDS = 1.0  # a lossy codec needs the audio before a place to decode it
_PADDING_SECONDS = 0.1
_LEAST_DELAY_SECONDS = 0.05  # encoders alone put less than this between the picture and the sound
_LEAST_GAP_SECONDS = 0.1  # a recorder's times jitter by less

Planes = list[Wave]  # the samples of each channel


class _QuietFile:
    """A damaged header can send FFmpeg to an impossible place. PyAV prints a traceback if a file's `seek` raises."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.name = getattr(file, "name", "")  # its suffix helps FFmpeg to tell the format
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def _container(file: IO[bytes]) -> av.container.InputContainer:
    file.seek(0)
    try:
        return av.open(_QuietFile(file), "r", options={"format_whitelist": _FORMATS}, metadata_errors="ignore")
    except av.ArgumentError:  # FFmpeg says only "Invalid argument" of a format that is not on the list
        raise Undecodable("its format is not one that is read, so convert it to FLAC or MKV") from None


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[av.container.InputContainer, av.AudioStream]]:
    try:
        with _container(file) as container:
            streams = container.streams.audio
            if not streams or streams[0].codec_context is None or not streams[0].rate or not streams[0].channels:
                raise Undecodable("it holds no audio")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise Undecodable(error.strerror) from None
    except (ValueError, RuntimeError, ArithmeticError, LookupError) as error:  # PyAV's own checks raise these
        raise Undecodable(str(error).rstrip(".")) from None


@dataclass
class _Scan:
    """What only a pass through the whole file tells."""

    frames: int = 0
    marks: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # a frame, and its byte


@lru_cache(maxsize=2048)
def _kept_scans(version: int) -> list[_Scan]:
    """Empty until the file is scanned. Without it, reading a recording in pieces would take quadratic time."""
    return []


def _delay(container: av.container.InputContainer, start: float) -> float:
    """The seconds that a player shows when the sound starts. Its clock starts with the earliest stream."""
    pictures = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    starts = [
        float(stream.start_time * stream.time_base)
        for stream in (*pictures, *container.streams.audio)
        if stream.start_time is not None and stream.time_base
    ]
    delay = start - max(min(starts, default=start), 0)
    return delay if pictures and delay > _LEAST_DELAY_SECONDS else 0.0


class Container(Reader):
    """Its frames are on a player's clock: silence fills the time before a video's sound starts, and any gap in it."""

    def __init__(self, file: IO[bytes], version: int, frames: int = 0) -> None:
        """`version` changes whenever the file does, or is 0. `frames` is its length, if that is known."""
        self._version = version
        self._file = file
        self._scans = _kept_scans(version) if version else []
        with _opened(file) as (container, stream):
            self.samplerate, self.channels = stream.rate, stream.channels
            self._format = container.format.name.partition(",")[0]
            self._codec = stream.codec_context.name
            self._unit = float(stream.time_base or 0)
            self._start = (stream.start_time or 0) * self._unit
            self._delay = round(_delay(container, self._start) * self.samplerate) if len(container.streams) > 1 else 0
            self._packed_frames = stream.frames * stream.codec_context.frame_size  # 0 where the header does not say
            seconds = self._stated_seconds(container, stream)
            self._stated = round(seconds * self.samplerate) if self._format in _INDEXED else frames
        self.is_counted = self._format in _BARE_PACKETS and not self._stated
        if self._delay:
            self.quirks = Quirk.SHIFTED

    def _stated_seconds(self, container: av.container.InputContainer, stream: av.AudioStream) -> float:
        if stream.duration and self._format == "asf":  # it gives every stream the length of the whole file
            return stream.duration * self._unit - self._delay / self.samplerate
        if stream.duration:
            return stream.duration * self._unit
        if len(container.streams) == 1:
            seconds = (container.duration or 0) / av.time_base
            # Some writers of Matroska give the time of the end here, and others the length.
            return seconds if self._start <= _PADDING_SECONDS else 0
        # Matroska's tag gives the end of each track. A video may outlast its sound.
        if end := clock_seconds(stream.metadata.get("DURATION", "")):
            return max(end - max(self._start, 0), 0)
        return 0

    @cached_property
    def frames(self) -> int:  # type: ignore[override]
        """A browser's WebM states no length, and an MP3 without a table only a guess."""
        return self._delay + (self._stated or self._scan().frames)

    @property
    def is_float(self) -> bool:
        return self._codec.startswith(("pcm_f", "wavpack"))

    def _scan(self) -> _Scan:
        if not self._scans:
            with _opened(self._file) as (container, stream):
                if self._format in _BARE_PACKETS:
                    self._scans.append(self._scan_packets(container.demux(stream)))
                else:
                    quirks = self.quirks  # those of the whole file need not be a segment's
                    ends = (at + len(planes[0]) for at, planes in self._placed(container.decode(stream), stream, 0))
                    self._scans.append(_Scan(max(ends, default=0)))
                    self.quirks = quirks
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

    def may_hide_quirks(self, start: int, frames: int) -> bool:
        if self._format not in _BARE_PACKETS and self._codec.startswith(_CHANGEABLE_CODECS):
            return True
        return super().may_hide_quirks(start, frames) or self._may_have_gaps(start - self._delay, frames)

    def _may_have_gaps(self, start: int, frames: int) -> bool:
        """From the packets' times, without decoding them."""
        least = _LEAST_GAP_SECONDS / 2
        if self._format not in _TIMED or 0 < self._stated <= self._packed_frames + least * self.samplerate:
            return False
        earliest = start / self.samplerate - _PREROLL_SECONDS
        end = (start + frames) / self.samplerate
        times = []
        with _opened(self._file) as (container, stream):
            for packet in self._packets(container, stream, earliest):
                if packet.pts is not None:
                    times.append(packet.pts * self._unit - self._start)
                    if times[-1] >= end:
                        break
        steps = np.diff(times)
        if len(steps) < 3:
            return True
        usual = steps[steps <= 1.5 * np.median(steps)]
        return bool(times[-1] - max(earliest, 0) > len(steps) * usual.mean() + least) if len(usual) else True

    def read_stored(self, start: int, frames: int) -> Wave:
        """Where the stated length is read to its end, nothing beyond it is lost."""
        is_rest = start + frames >= self.frames
        start -= self._delay
        end = start + frames
        earliest = start / self.samplerate - _PREROLL_SECONDS
        if earliest > 0 and self._format in _BARE_PACKETS:
            decoded = self._decoded_packets(earliest, None if is_rest else end)
        else:
            decoded = self._decoded(earliest)
        pieces: list[Planes] = []
        filled = start
        for at, planes in decoded:
            if at > filled:
                pieces.append([np.zeros(min(at, max(end, filled)) - filled, np.float32)] * self.channels)
                self.quirks |= Quirk.SHIFTED
            filled = at + len(planes[0])
            if at >= start:
                pieces.append(planes)
            elif filled > start:
                pieces.append([plane[start - at :] for plane in planes])
            else:
                filled = start
            if not is_rest and filled >= end:
                break
        wave = np.empty((self.channels, sum(len(planes[0]) for planes in pieces)), np.float32)
        for number, channel in enumerate(zip(*pieces, strict=True)):
            np.concatenate(channel, out=wave[number])
        wave = wave.T
        return wave if is_rest and len(wave) > frames + _PADDING_SECONDS * self.samplerate else wave[:frames]

    def _decoded_packets(self, earliest: float, end: int | None) -> Iterator[tuple[int, Planes]]:
        """As `_decoded`. It reads only the bytes between the marks around the wanted frames."""
        marks, delay = self._scan().marks, round(self._start * self.samplerate)  # the encoder's, which is no audio
        first = int(np.searchsorted(marks[:, 0], earliest * self.samplerate, "right")) - 1
        last = len(marks) if end is None else int(np.searchsorted(marks[:, 0], end + delay))
        with _opened(self._file) as (_, stream):
            self._file.seek(marks[first, 1])
            content = self._file.read(marks[min(last, len(marks) - 1), 1] - marks[first, 1])
            yield from self._placed(self._bare_frames(content), stream, int(marks[first, 0]) - delay)

    def _bare_frames(self, content: bytes) -> Iterator[av.AudioFrame]:
        if self._format == "aac":  # the demuxer passes over tags between packets, and the parser does not
            with av.open(io.BytesIO(content), "r", format="aac", metadata_errors="ignore") as container:
                yield from container.decode(audio=0)
            return
        decoder = av.CodecContext.create(self._codec, "r")
        assert isinstance(decoder, av.AudioCodecContext)
        for packet in [*decoder.parse(content), *decoder.parse(None)]:
            yield from decoder.decode(packet)

    def _decoded(self, earliest: float) -> Iterator[tuple[int, Planes]]:
        """Samples, with the place of their first. The sound starts at 0."""
        with _opened(self._file) as (container, stream):
            if self._format == "nistsphere":
                earliest = 0
            frames = (frame for packet in self._packets(container, stream, earliest) for frame in packet.decode())
            yield from self._placed(frames, stream, None if earliest > 0 else 0)

    def _packets(
        self, container: av.container.InputContainer, stream: av.AudioStream, earliest: float
    ) -> Iterator[av.Packet]:
        """From `earliest` seconds into the sound on."""
        if earliest <= 0:
            yield from container.demux(stream)
            return
        tick = int((earliest + self._start) / self._unit)
        if self._format in _INDEXED:
            container.seek(tick, stream=stream)
        packets = container.demux(stream)
        previous = None
        for packet in packets:
            if packet.pts is None or packet.pts >= tick:
                is_late = packet.pts is None or (packet.pts - tick) * self._unit > _PREROLL_SECONDS
                if previous is not None and is_late:  # a gap, or a packet so long that it holds the wanted frames
                    yield previous
                yield packet
                break
            previous = packet
        yield from packets

    def _placed(
        self, frames: Iterable[av.AudioFrame], stream: av.AudioStream, at: int | None
    ) -> Iterator[tuple[int, Planes]]:
        """Samples at the stream's rate and channels, each with its place. Without `at`, the first one's time."""
        is_timed = self._format in _TIMED
        layout = stream.layout  # the decoder changes the stream's own
        origin = None  # the time of place 0
        converter = None
        for number, (form, run) in enumerate(itertools.groupby(frames, _format_of)):
            if converter is not None and at is not None:
                for converted in converter.resample(None):
                    yield at, _planes(converted)
                    at += converted.samples
            if number:
                self.quirks |= Quirk.FORMAT_CHANGES
            converter = av.AudioResampler("fltp", layout, self.samplerate)
            is_ready = form == (self.samplerate, self.channels, "fltp")
            for frame in run:
                if at is None:
                    at = round(((frame.time or 0) - self._start) * self.samplerate)
                if is_timed and (time := frame.time) is not None:
                    if origin is None:
                        origin = time - at / self.samplerate
                    if time - origin > at / self.samplerate + _LEAST_GAP_SECONDS:
                        at = round((time - origin) * self.samplerate)
                        self.quirks |= Quirk.SHIFTED
                for converted in [frame] if is_ready else converter.resample(frame):
                    yield at, _planes(converted)
                    at += converted.samples


def _planes(frame: av.AudioFrame) -> Planes:
    """Without the copy that `to_ndarray` makes."""
    return [np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes]  # type: ignore[call-overload]


def _format_of(frame: av.AudioFrame) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name

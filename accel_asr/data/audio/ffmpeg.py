"""Decodes audio with FFmpeg, through PyAV: the formats that libsndfile cannot read or would cut short, and videos.

In this file a frame is one sample of each channel, and a position is a count of frames. A packet is a unit of
compressed audio, and decodes to a block of frames (which PyAV calls an `AudioFrame`). Timestamps count ticks, whose
length each stream defines. Bare packets are those of an MP3 or AAC file, which has no container around them. Preroll is
the audio that is decoded before a wanted position and then dropped. `quirks` are flags that tell the user what was
unusual about a file (see `quirks.py`).
"""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from accel_asr.data.audio.containers.common import UndecodableError
from accel_asr.data.audio.levels import Wave
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.audio.reader import Reader
from accel_asr.utils.clock import clock_seconds

# These are FFmpeg's names for formats; "mov" includes MP4 and M4A, and "matroska" includes WebM. No others are allowed,
# because playlists and similar formats would make FFmpeg open other files and addresses.
_ALLOWED_FORMATS = "mov,matroska,ogg,mp3,aac,wav,nistsphere,asf,amr,avi,wv"
_SEEKABLE_FORMATS = {"mov", "matroska", "ogg", "wav", "asf", "avi", "wv"}  # they state their length, and seek exactly
_BARE_PACKET_FORMATS = {"mp3", "aac"}  # no container surrounds their packets, so decoding can start at any packet
_TIMESTAMPED_FORMATS = {"mov", "matroska"}  # each packet has its own timestamp, so the sound can have gaps

# These are prefixes of FFmpeg's names for codecs.
_VARIABLE_FORMAT_CODECS = ("mp2", "mp3", "ac3", "eac3", "dca")  # each packet has its own sample rate and channels
_FLOAT_CODECS = ("pcm_f", "wavpack")  # they can store floats, which may be on any scale (see `Reader.read`)

_PLANAR_FLOAT = "fltp"  # the sample format with one float32 array for each channel
_PACKETS_PER_SEEK_POINT = 32  # a seek point is a packet whose position and byte offset are noted (see `_Scan`)
_PREROLL_SECONDS = 1.0  # a lossy codec needs the audio before a position to decode that position correctly
_MAX_PADDING_SECONDS = 0.1  # an encoder adds up to this much at either end
_MIN_DELAY_SECONDS = 0.05  # sound that starts less than this after the picture is ignored, as the encoders' own offset
_MIN_GAP_SECONDS = 0.1  # a smaller jump in the timestamps is ignored, as a recorder's jitter

# `FFmpegReader._may_have_gaps` estimates the length of a packet from the intervals between the packets' timestamps.
_MIN_PACKET_INTERVALS = 3  # with fewer it makes no estimate, and assumes a gap
_MAX_REGULAR_INTERVAL = 1.5  # an interval of more than this many times the median is left out of the estimate

Planes = list[Wave]  # one array of samples for each channel
PlacedBlock = tuple[int, Planes]  # the position of a block's first frame, and its samples


@dataclass
class _Scan:
    """What a pass through a whole file has found."""

    frames: int = 0
    # The shape is (points, 2). Each row is a position, and the byte offset of the packet that starts there. The last
    # row is the end of the file. Only files of bare packets have seek points.
    seek_points: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))


@dataclass
class _ScanCache:
    scan: _Scan | None = None  # None until the file has been scanned


@lru_cache(maxsize=2048)
def _get_scan_cache(cache_key: int) -> _ScanCache:
    """Returns the object that all readers of the same bytes share.

    Without it, every segment of a recording would make its own pass through the file, which takes quadratic time.
    """
    return _ScanCache()


class FFmpegReader(Reader):
    """Reads the first audio stream of a file.

    The public methods count positions as a video player's clock does: silence fills the time before a video's sound
    starts, and any gap in the sound. The private methods count from the start of the sound, which is at `_delay_frames`
    on that clock. The reader keeps no FFmpeg state between calls, so each read opens the container again.
    """

    def __init__(self, file: IO[bytes], cache_key: int, known_frames: int = 0) -> None:
        """Reads the header of `file`.

        `cache_key` must change whenever the file's bytes do, or be 0 for no caching. `known_frames` is the length of a
        format that states none, if the caller knows it. That saves a pass through the file.
        """
        self._cache_key = cache_key
        self._file = file
        self._scan_cache = _get_scan_cache(cache_key) if cache_key else _ScanCache()
        with _open_audio_stream(file) as (container, stream):
            self.sample_rate = stream.rate
            self.channels = stream.channels
            self._format = container.format.name.partition(",")[0]  # the name may be a list, like "matroska,webm"
            self._codec = stream.codec_context.name
            self._tick_seconds = float(stream.time_base or 0)
            self._start_seconds = (stream.start_time or 0) * self._tick_seconds  # the sound's first timestamp
            self._delay_frames = round(_find_sound_delay(container, self._start_seconds) * self.sample_rate)
            # Despite its name, PyAV's `stream.frames` counts packets. `frame_size` is the frames in each packet. The
            # product is 0 if the header lacks either.
            self._frames_in_packets = stream.frames * stream.codec_context.frame_size
            if self._format in _SEEKABLE_FORMATS:
                self._stated_frames = round(self._read_stated_seconds(container, stream) * self.sample_rate)
            else:
                self._stated_frames = known_frames
        self.must_count_packets = self._format in _BARE_PACKET_FORMATS and not self._stated_frames
        if self._delay_frames:
            self.quirks = Quirk.SHIFTED

    @cached_property
    def frames(self) -> int:  # type: ignore[override]
        """The length of the recording.

        It takes a pass through the file if the header does not give it. A browser's WebM states no length, and the
        length of an MP3 without a Xing or Info table is only a guess.
        """
        return self._delay_frames + (self._stated_frames or self._scan_file().frames)

    @property
    def is_float(self) -> bool:
        return self._codec.startswith(_FLOAT_CODECS)

    def may_hide_quirks(self, start: int, frames: int) -> bool:
        # These codecs can change their rate or channels at any packet. `containers/mpeg.py` has already split a file of
        # bare packets at such changes. Inside a container, only decoding finds them.
        if self._format not in _BARE_PACKET_FORMATS and self._codec.startswith(_VARIABLE_FORMAT_CODECS):
            return True
        return super().may_hide_quirks(start, frames) or self._may_have_gaps(start - self._delay_frames, frames)

    def read_unscaled(self, start: int, frames: int) -> Wave:
        """Returns samples as (frames, channels).

        A read that reaches the stated end also returns any audio beyond that end, so that nothing is lost if the header
        understates the length. A surplus that is short enough to be the encoder's padding is dropped.
        """
        reads_to_end = start + frames >= self.frames
        start -= self._delay_frames  # negative before the sound starts, where `_collect_pieces` puts silence
        end = start + frames
        from_seconds = start / self.sample_rate - _PREROLL_SECONDS
        if from_seconds > 0 and self._format in _BARE_PACKET_FORMATS:
            blocks = self._decode_between_seek_points(from_seconds, None if reads_to_end else end)
        else:
            blocks = self._decode_from(from_seconds)

        pieces = self._collect_pieces(blocks, start, end, reads_to_end)
        total_frames = sum(len(planes[0]) for planes in pieces)
        samples = np.empty((self.channels, total_frames), np.float32)
        for channel, channel_pieces in enumerate(zip(*pieces, strict=True)):
            np.concatenate(channel_pieces, out=samples[channel])
        if reads_to_end and total_frames > frames + _MAX_PADDING_SECONDS * self.sample_rate:
            return samples.T
        return samples.T[:frames]

    def _collect_pieces(self, blocks: Iterable[PlacedBlock], start: int, end: int, reads_to_end: bool) -> list[Planes]:
        """Returns consecutive pieces of audio from position `start` on, with silence in the gaps between the blocks.

        It stops at the first block that reaches `end`, unless `reads_to_end` is set. A gap is noted in `self.quirks`.
        """
        pieces: list[Planes] = []
        filled_until = start
        for block_start, planes in blocks:
            if block_start > filled_until:
                gap_end = min(block_start, max(end, filled_until))  # no silence is made beyond `end`
                silence = np.zeros(gap_end - filled_until, np.float32)
                pieces.append([silence] * self.channels)
                self.quirks |= Quirk.SHIFTED
            filled_until = block_start + len(planes[0])
            if block_start >= start:
                pieces.append(planes)
            elif filled_until > start:
                pieces.append([plane[start - block_start :] for plane in planes])
            else:  # the whole block is preroll
                filled_until = start
            if not reads_to_end and filled_until >= end:
                break
        return pieces

    def _read_stated_seconds(self, container: InputContainer, stream: av.AudioStream) -> float:
        """Returns the length of the sound according to the header, or 0 if the header gives none that is reliable."""
        if stream.duration:
            seconds = stream.duration * self._tick_seconds
            if self._format == "asf":  # it gives every stream the length of the whole file
                seconds -= self._delay_frames / self.sample_rate
            return seconds
        if len(container.streams) == 1:
            # As the container's duration, some writers of Matroska state the time of the end, and others the length.
            # The two agree only if the sound starts at about 0.
            if self._start_seconds > _MAX_PADDING_SECONDS:
                return 0
            return (container.duration or 0) / av.time_base
        # A video may outlast its sound, so the container's length is no use. Matroska's "DURATION" tag, like
        # "00:01:02.500000000", holds the time at which the track ends, so the start is subtracted from it.
        end_seconds = clock_seconds(stream.metadata.get("DURATION", ""))
        if not end_seconds:
            return 0
        return max(end_seconds - max(self._start_seconds, 0), 0)

    def _scan_file(self) -> _Scan:
        """Returns the result of a pass through the whole file. The pass is made only once for the same bytes."""
        if self._scan_cache.scan is None:
            with _open_audio_stream(self._file) as (container, stream):
                if self._format in _BARE_PACKET_FORMATS:
                    self._scan_cache.scan = self._scan_packets(container.demux(stream))
                else:
                    self._scan_cache.scan = self._scan_by_decoding(container, stream)
        return self._scan_cache.scan

    def _scan_packets(self, packets: Iterator[av.Packet]) -> _Scan:
        """Adds up the lengths of bare packets without decoding them, and notes a seek point every few packets."""
        seek_points = []
        ticks = 0
        end_byte = 0
        for index, packet in enumerate(packet for packet in packets if packet.size):
            start_byte = packet.pos or 0
            if index % _PACKETS_PER_SEEK_POINT == 0:
                seek_points.append((round(ticks * self._tick_seconds * self.sample_rate), start_byte))
            ticks += packet.duration or 0
            end_byte = start_byte + packet.size
        frames = round(ticks * self._tick_seconds * self.sample_rate)
        seek_points.append((frames, end_byte))
        return _Scan(frames, np.array(seek_points, np.int64))

    def _scan_by_decoding(self, container: InputContainer, stream: av.AudioStream) -> _Scan:
        """Finds the length of the sound by decoding all of it."""
        # Decoding notes quirks, but those of the whole file need not apply to the segment that this reader is for.
        quirks_before = self.quirks
        blocks = self._place_blocks(container.decode(stream), stream, position=0)
        frames = max((block_start + len(planes[0]) for block_start, planes in blocks), default=0)
        self.quirks = quirks_before
        return _Scan(frames)

    def _may_have_gaps(self, start: int, frames: int) -> bool:
        """Returns whether the timestamps of these frames may have a gap. It reads packets, but decodes none."""
        if self._format not in _TIMESTAMPED_FORMATS:
            return False
        # The tolerance is half of the smallest gap, so that the result errs towards True. That only costs a decode.
        tolerance_seconds = _MIN_GAP_SECONDS / 2
        if 0 < self._stated_frames <= self._frames_in_packets + tolerance_seconds * self.sample_rate:
            return False  # the packets fill the whole stated length

        from_seconds = start / self.sample_rate - _PREROLL_SECONDS
        end_seconds = (start + frames) / self.sample_rate
        packet_times = []
        with _open_audio_stream(self._file) as (container, stream):
            for packet in self._demux_from(container, stream, from_seconds):
                if packet.pts is None:
                    continue
                packet_times.append(packet.pts * self._tick_seconds - self._start_seconds)
                if packet_times[-1] >= end_seconds:
                    break

        # There is a gap if the packets span more time than that many packets of the regular length would.
        intervals = np.diff(packet_times)
        if len(intervals) < _MIN_PACKET_INTERVALS:
            return True
        regular_intervals = intervals[intervals <= _MAX_REGULAR_INTERVAL * np.median(intervals)]
        if not len(regular_intervals):
            return True
        spanned_seconds = packet_times[-1] - max(from_seconds, 0)
        return bool(spanned_seconds > len(intervals) * regular_intervals.mean() + tolerance_seconds)

    def _decode_from(self, from_seconds: float) -> Iterator[PlacedBlock]:
        """Yields the decoded blocks from about `from_seconds` into the sound on."""
        with _open_audio_stream(self._file) as (container, stream):
            # SPHERE gets here only if libsndfile cannot read it, as when it is compressed with Shorten. That codec
            # cannot start partway through, so all is decoded, and the caller drops the blocks that come too early.
            if self._format == "nistsphere":
                from_seconds = 0
            packets = self._demux_from(container, stream, from_seconds)
            blocks = (block for packet in packets for block in packet.decode())
            yield from self._place_blocks(blocks, stream, position=None if from_seconds > 0 else 0)

    def _decode_between_seek_points(self, from_seconds: float, end: int | None) -> Iterator[PlacedBlock]:
        """Yields the decoded blocks of bare packets from `from_seconds` to position `end`, or to the end of the file.

        It reads only the bytes between the two seek points that enclose that range.
        """
        positions, byte_offsets = self._scan_file().seek_points.T
        # An encoder puts some frames of delay before the audio. The seek points count those frames, and `end` does not.
        encoder_delay = round(self._start_seconds * self.sample_rate)
        # Find the last seek point at or before `from_seconds`, and the first one at or after `end`.
        first = int(np.searchsorted(positions, from_seconds * self.sample_rate, "right")) - 1
        last = len(positions) - 1
        if end is not None:
            last = min(int(np.searchsorted(positions, end + encoder_delay)), last)
        with _open_audio_stream(self._file) as (_, stream):
            self._file.seek(byte_offsets[first])
            packet_bytes = self._file.read(byte_offsets[last] - byte_offsets[first])
            blocks = self._decode_bare_packets(packet_bytes)
            yield from self._place_blocks(blocks, stream, position=int(positions[first]) - encoder_delay)

    def _decode_bare_packets(self, packet_bytes: bytes) -> Iterator[av.AudioFrame]:
        if self._format == "aac":
            # AAC may have tags between its packets. `av.open` skips them, but the `decoder.parse` below would not.
            with av.open(io.BytesIO(packet_bytes), "r", format="aac", metadata_errors="ignore") as container:
                yield from container.decode(audio=0)
            return
        decoder = av.CodecContext.create(self._codec, "r")
        assert isinstance(decoder, av.AudioCodecContext)
        for packet in [*decoder.parse(packet_bytes), *decoder.parse(None)]:  # None flushes the parser
            yield from decoder.decode(packet)

    def _demux_from(
        self, container: InputContainer, stream: av.AudioStream, from_seconds: float
    ) -> Iterator[av.Packet]:
        """Yields the stream's packets from `from_seconds` into the sound on."""
        if from_seconds <= 0:
            yield from container.demux(stream)
            return
        # A seek lands at or before `first_tick`, and some formats cannot seek. So earlier packets are skipped below.
        first_tick = int((from_seconds + self._start_seconds) / self._tick_seconds)
        if self._format in _SEEKABLE_FORMATS:
            container.seek(first_tick, stream=stream)
        packets = container.demux(stream)
        previous_packet = None
        for packet in packets:
            if packet.pts is not None and packet.pts < first_tick:
                previous_packet = packet
                continue
            # The wanted frames start `_PREROLL_SECONDS` after `first_tick`. If this packet starts later still, then
            # they lie in a gap or in a very long previous packet. Either way, decoding must start one packet earlier.
            is_late = packet.pts is None or (packet.pts - first_tick) * self._tick_seconds > _PREROLL_SECONDS
            if is_late and previous_packet is not None:
                yield previous_packet
            yield packet
            break
        yield from packets

    def _place_blocks(
        self, blocks: Iterable[av.AudioFrame], stream: av.AudioStream, position: int | None
    ) -> Iterator[PlacedBlock]:
        """Converts decoded blocks to floats at the stream's rate and channels, and yields each with its position.

        `position` is that of the first block. If it is None, the block's timestamp gives it. Each later block follows
        the one before, unless its timestamp shows a gap. Gaps and changes of format are noted in `self.quirks`.
        """
        has_timestamps = self._format in _TIMESTAMPED_FORMATS
        channel_layout = stream.layout  # read now, because decoding changes the stream's layout
        target_format = (self.sample_rate, self.channels, _PLANAR_FLOAT)
        origin_seconds = None  # the timestamp of position 0
        resampler = None
        for block_format, same_format_blocks in itertools.groupby(blocks, _get_block_format):
            if resampler is not None and position is not None:
                # The format has changed. A resampler takes only one format, so flush the old one and start another.
                for converted in resampler.resample(None):
                    yield position, _view_planes(converted)
                    position += converted.samples
                self.quirks |= Quirk.FORMAT_CHANGES
            resampler = av.AudioResampler(_PLANAR_FLOAT, channel_layout, self.sample_rate)
            needs_conversion = block_format != target_format

            for block in same_format_blocks:
                if position is None:
                    position = round(((block.time or 0) - self._start_seconds) * self.sample_rate)
                timestamp = block.time if has_timestamps else None
                if timestamp is not None:
                    if origin_seconds is None:
                        origin_seconds = timestamp - position / self.sample_rate
                    if timestamp - origin_seconds > position / self.sample_rate + _MIN_GAP_SECONDS:
                        # The block is due later than the audio so far ends, so the position jumps over the gap.
                        position = round((timestamp - origin_seconds) * self.sample_rate)
                        self.quirks |= Quirk.SHIFTED
                converted_blocks = resampler.resample(block) if needs_conversion else [block]
                for converted in converted_blocks:
                    yield position, _view_planes(converted)
                    position += converted.samples


class _NonRaisingFile:
    """Wraps a file so that a failed `seek` returns -1, as FFmpeg expects, instead of raising.

    A damaged header can make FFmpeg seek to an impossible offset, and PyAV prints a traceback if `seek` raises.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.name = getattr(file, "name", "")  # the suffix helps FFmpeg to recognise the format
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def _open_container(file: IO[bytes]) -> InputContainer:
    file.seek(0)
    options = {"format_whitelist": _ALLOWED_FORMATS}
    try:
        return av.open(_NonRaisingFile(file), "r", options=options, metadata_errors="ignore")
    except av.ArgumentError:  # for a format that is not allowed, FFmpeg says only "Invalid argument"
        raise UndecodableError("its format is not supported. Convert it to FLAC or MKV") from None


@contextmanager
def _open_audio_stream(file: IO[bytes]) -> Iterator[tuple[InputContainer, av.AudioStream]]:
    """Opens a file's container and its first audio stream. PyAV's errors inside the block become `UndecodableError`."""
    try:
        with _open_container(file) as container:
            streams = container.streams.audio
            if not streams or streams[0].codec_context is None or not streams[0].rate or not streams[0].channels:
                raise UndecodableError("it holds no audio")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise UndecodableError(error.strerror) from None
    except (ValueError, RuntimeError, ArithmeticError, LookupError) as error:  # PyAV's own checks raise these
        raise UndecodableError(str(error).rstrip(".")) from None


def _find_sound_delay(container: InputContainer, sound_start_seconds: float) -> float:
    """Returns the time that a video player shows when the sound starts. It is 0 for a file without a picture.

    A player's clock starts with the earliest stream.
    """
    if len(container.streams) == 1:
        return 0.0
    # FFmpeg presents the cover picture of an audio file as a video stream too.
    videos = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not videos:
        return 0.0
    stream_starts = [
        float(stream.start_time * stream.time_base)
        for stream in (*videos, *container.streams.audio)
        if stream.start_time is not None and stream.time_base
    ]
    clock_start = max(min(stream_starts, default=sound_start_seconds), 0)
    delay = sound_start_seconds - clock_start
    return delay if delay > _MIN_DELAY_SECONDS else 0.0


def _view_planes(block: av.AudioFrame) -> Planes:
    """Returns the channels of a block of planar floats as arrays, without the copy that `to_ndarray` makes."""
    return [np.frombuffer(plane, np.float32, block.samples) for plane in block.planes]  # type: ignore[call-overload]


def _get_block_format(block: av.AudioFrame) -> tuple[int, int, str]:
    """Returns a key that is equal for blocks with the same sample rate, number of channels and sample format."""
    return block.sample_rate, block.layout.nb_channels, block.format.name

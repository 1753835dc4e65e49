"""Measuring and loading ordinary audio files: rates, channels, segments and codecs."""

from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import audio_io
from accel_asr.data.audio.ffmpeg import FFmpegReader
from accel_asr.data.utterance import Utterance
from tests.support import SHARED, needs_shared_data


def sine(hertz, rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def clip(name="a.wav", **fields):
    return Utterance("key", name, **fields)


@pytest.mark.parametrize(("rate", "name"), [(8000, "a.wav"), (16_000, "a.flac"), (44_100, "a.wav"), (48_000, "a.flac")])
@pytest.mark.parametrize("speed", [1.0, 1.1])
def test_any_sample_rate_is_resampled_to_the_models_rate(rate, name, speed):
    soundfile.write(name, sine(440, rate), rate)
    wave = audio_io.load(clip(name), 16_000, speed)
    assert audio_io.measure(clip(name))[:3] == (1.0, rate, 1) and abs(len(wave) - 16_000 / speed) <= 1
    np.testing.assert_allclose(wave[200:-200], sine(440 * speed, 16_000)[200 : len(wave) - 200], atol=2e-3)


def test_channels_are_mixed_unless_one_is_picked():
    left, right = sine(300, 16_000), sine(700, 16_000)
    soundfile.write("a.wav", np.stack([left, right], 1), 16_000)
    np.testing.assert_allclose(audio_io.load(clip(), 16_000), (left + right) / 2, atol=1e-4)
    np.testing.assert_allclose(audio_io.load(clip(channel=1), 16_000), right, atol=1e-4)
    with pytest.raises(audio_io.AudioError, match="has no channel 2"):
        audio_io.measure(clip(channel=2))


def test_offset_and_duration_cut_a_segment():
    soundfile.write("a.flac", sine(301, 16_000), 16_000)
    segment = audio_io.load(clip("a.flac", offset=0.25, duration=0.5), 16_000)
    np.testing.assert_allclose(segment, sine(301, 16_000)[4000:12_000], atol=1e-4)
    with pytest.raises(audio_io.AudioError, match=r"lasts 1\.00 s, but .* reach 1\.50 s"):
        audio_io.measure(clip("a.flac", offset=0.5, duration=1.0))


def test_a_missing_or_undecodable_file_is_named_in_the_error(tmp_path):
    with pytest.raises(audio_io.AudioError, match=r"a\.wav does not exist"):
        audio_io.measure(clip())
    (tmp_path / "a.wav").write_text("no audio")
    with pytest.raises(audio_io.AudioError, match=r"a\.wav cannot be decoded"):
        audio_io.measure(clip())


def encode(name, codec, wave, rate=48_000, variable=False, **options):
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        if variable:
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 200
        frame = av.AudioFrame.from_ndarray(wave[None].astype(np.float32), format="fltp", layout="mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


def sweep(seconds, rate=48_000):
    time = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * (60 + 4 * time) * time)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.m4a", "aac", {}),
        ("a.webm", "libopus", {}),
        ("live.webm", "libopus", {"live": "1"}),  # as a browser records it, with no length
        ("a.opus", "libopus", {}),
        ("a.mp3", "libmp3lame", {}),
    ],
)
def test_a_segment_of_a_compressed_recording_is_that_part_of_the_whole(name, codec, options):
    encode(name, codec, sweep(20), **options)
    whole = audio_io.load(clip(name), 48_000)
    assert audio_io.measure(clip(name))[0] == pytest.approx(20, abs=0.03) == len(whole) / 48_000
    assert np.corrcoef(whole[:900_000], sweep(20)[:900_000])[0, 1] > 0.99
    for offset in (0.5, 13.25):
        segment = audio_io.load(clip(name, offset=offset, duration=2.0), 48_000)
        start = round(offset * 48_000)
        lags = range(-72, 73) if name.endswith("webm") else [0]  # WebM's timestamps count whole milliseconds
        assert min(np.abs(segment - whole[start + lag :][:96_000]).mean() for lag in lags) < 1e-3


@pytest.mark.parametrize("quiet_first", [True, False])
def test_an_mp3_of_varying_bit_rate_without_its_table_is_read_whole(quiet_first):
    parts = [np.zeros(32_000), np.random.default_rng(0).normal(0, 0.2, 32_000)]
    encode(
        "a.mp3",
        "libmp3lame",
        np.concatenate(parts if quiet_first else parts[::-1]),
        16_000,
        variable=True,
        write_xing="0",
    )
    assert abs(soundfile.info("a.mp3").duration - 4) > 0.5
    assert audio_io.measure(clip("a.mp3"))[0] == pytest.approx(4, abs=0.12)
    assert len(audio_io.load(clip("a.mp3"), 16_000)) / 16_000 == pytest.approx(4, abs=0.12)
    assert (audio_io.load(clip("a.mp3", offset=2.5, duration=1.0), 16_000).std() > 0.05) == quiet_first


@pytest.mark.parametrize("size", [0, 2**31 - 4096, 2**32 - 1])
def test_a_wav_with_a_placeholder_size_has_its_true_length_and_a_truncated_one_is_an_error(tmp_path, size):
    soundfile.write("a.wav", sine(440, 8000), 8000)
    content, whole, field = (tmp_path / "a.wav").read_bytes(), audio_io.load(clip(), 16_000), size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content[:4] + field + content[8:40] + field + content[44:])
    assert audio_io.measure(clip())[:3] == (1.0, 8000, 1) and audio_io.load(clip(), 16_000).tolist() == whole.tolist()
    (tmp_path / "a.wav").write_bytes(content[:9000])
    with pytest.raises(audio_io.AudioError, match="cut short"):
        audio_io.measure(clip())


def test_an_mp3_a_little_shorter_than_declared_loads_with_its_true_length():
    encode("a.mp3", "libmp3lame", sweep(1, 44_100), 44_100)
    for offset in (None, 0.0):
        declared = clip("a.mp3", offset=offset, duration=1.06)
        assert audio_io.measure(declared)[0] == 1.0 and len(audio_io.load(declared, 16_000)) == 16_000


def test_a_playlist_opens_no_other_file(tmp_path):
    soundfile.write("b.wav", sine(440, 8000), 8000)
    (tmp_path / "a.wav").write_text("ffconcat version 1.0\nfile b.wav\n")
    with pytest.raises(audio_io.AudioError, match="cannot be decoded"):
        audio_io.measure(clip())


@needs_shared_data
def test_every_codec_gives_the_same_speech():
    folder = SHARED / "formats/audio/derived"
    reference = audio_io.load(clip(str(folder / "reference_16k.flac")), 8000)
    for path in sorted(set(folder.iterdir()) - {folder / "transcript.txt"}):
        wave = audio_io.load(clip(str(path)), 8000)
        assert abs(len(wave) - len(reference)) < 100, path.name
        assert np.corrcoef(wave[:23_000], reference[:23_000])[0, 1] > 0.95, path.name
    for path in folder.with_name("original").glob("lhotse_stereo.*"):
        assert audio_io.measure(clip(str(path)))[:3:2] == pytest.approx((1, 2), abs=0.1), path.name
        assert len(audio_io.load(clip(str(path), channel=1), 8000)) > 7200


def test_a_videos_sound_is_measured_without_decoding_it():
    wave = sine(440, 48_000, 3.0)
    with av.open("a.mkv", "w") as container:
        video, sound = (
            container.add_stream("mpeg4", rate=1, width=16, height=16),
            container.add_stream("flac", rate=48_000, layout="mono"),
        )
        for _ in range(5):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        frame = av.AudioFrame.from_ndarray(wave[None].astype(np.float32), format="fltp", layout="mono")
        frame.rate, frame.pts = 48_000, 0
        container.mux([*video.encode(None), *sound.encode(frame), *sound.encode(None)])
    with Path("a.mkv").open("rb") as file:
        reader = FFmpegReader(file, 0)
    assert reader.frames == len(wave)  # the file is closed by now
    np.testing.assert_allclose(audio_io.load(clip("a.mkv"), 48_000), wave, atol=1e-3)

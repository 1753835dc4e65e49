import numpy as np
import pytest
import soundfile

from accel_asr.data import audio
from accel_asr.data.manifest import Utterance


def sine(hertz, rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def clip(name="a.wav", **fields):
    return Utterance("key", name, **fields)


@pytest.mark.parametrize(("rate", "name"), [(8000, "a.wav"), (16_000, "a.flac"), (44_100, "a.wav"), (48_000, "a.flac")])
@pytest.mark.parametrize("speed", [1.0, 1.1])
def test_any_rate_arrives_at_the_models(rate, name, speed):
    soundfile.write(name, sine(440, rate), rate)
    wave = audio.load(clip(name), 16_000, speed)
    assert audio.measure(clip(name)) == (1.0, rate, 1) and abs(len(wave) - 16_000 / speed) <= 1
    np.testing.assert_allclose(wave[200:-200], sine(440 * speed, 16_000)[200 : len(wave) - 200], atol=2e-3)


def test_channels_are_mixed_unless_one_is_picked():
    left, right = sine(300, 16_000), sine(700, 16_000)
    soundfile.write("a.wav", np.stack([left, right], 1), 16_000)
    np.testing.assert_allclose(audio.load(clip(), 16_000), (left + right) / 2, atol=1e-4)
    np.testing.assert_allclose(audio.load(clip(channel=1), 16_000), right, atol=1e-4)
    with pytest.raises(audio.AudioError, match="has no channel 2"):
        audio.measure(clip(channel=2))


def test_offset_and_duration_cut_a_segment():
    soundfile.write("a.flac", sine(301, 16_000), 16_000)
    segment = audio.load(clip("a.flac", offset=0.25, duration=0.5), 16_000)
    np.testing.assert_allclose(segment, sine(301, 16_000)[4000:12_000], atol=1e-4)
    with pytest.raises(audio.AudioError, match=r"lasts 1\.00 s, but .* reach 1\.50 s"):
        audio.measure(clip("a.flac", offset=0.5, duration=1.0))


def test_missing_and_undecodable_files_are_named(tmp_path):
    with pytest.raises(audio.AudioError, match=r"a\.wav does not exist"):
        audio.measure(clip())
    (tmp_path / "a.wav").write_text("no audio")
    with pytest.raises(audio.AudioError, match=r"a\.wav cannot be decoded"):
        audio.measure(clip())

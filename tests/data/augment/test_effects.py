"""Rooms, noise and telephone lines do what their keys say, and move nothing in time."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.audio.audio_io import pad_waves
from accel_asr.data.augment import rooms, sounds
from accel_asr.data.augment.augmenter import Augmenter
from accel_asr.job import AugmentSection, DataSection

RATE = 16_000


def augmenter(rate=RATE, **keys):
    return Augmenter.of(AugmentSection(**keys), DataSection(train=[Path("unused")]), 0, rate)


def augmented(augmenter, waves, index=0):
    padded = torch.from_numpy(pad_waves(waves))
    augmenter.draw([len(wave) for wave in waves], 1, index).apply_on_one_thread(padded)
    assert not any(padded[row, len(wave) :].any() for row, wave in enumerate(waves))
    return [padded[row, : len(wave)].numpy() for row, wave in enumerate(waves)]


def hiss(samples, seed=0, level=0.05):
    return np.random.default_rng(seed).normal(0, level, samples).astype(np.float32)


def decibels(wave, reference):
    return 10 * np.log10(np.square(wave, dtype=float).sum() / np.square(reference, dtype=float).sum())


def write_noise(name="noise/a.wav", seconds=1.0, rate=RATE):
    Path(name).parent.mkdir(exist_ok=True)
    soundfile.write(name, hiss(round(seconds * rate), seed=9), rate)
    return Path(name).parent.absolute()


@pytest.mark.parametrize("held_seconds", [1800, 0], ids=["held", "decoded each time"])
def test_noise_has_the_asked_ratio_in_clips_that_are_shorter_and_longer_than_it(held_seconds):
    with mock.patch.object(sounds, "_MAX_HELD_SECONDS", held_seconds):
        noisy = augmenter(noise=write_noise(rate=44_100), noise_share=1.0, noise_snr=[7.0, 7.0])
    waves = [hiss(3000, 1), hiss(50_000, 2, level=0.002)]
    for wave, mixed in zip(waves, augmented(noisy, waves), strict=True):
        assert decibels(wave, mixed - wave) == pytest.approx(7, abs=0.01)
        assert decibels((mixed - wave)[:1000], (mixed - wave)[-1000:]) == pytest.approx(0, abs=1.5)


def test_the_shares_and_the_range_of_ratios_hold_and_follow_the_position():
    noisy = augmenter(noise=write_noise(), noise_share=0.25)
    waves = [hiss(400, seed) for seed in range(400)]
    mixed = augmented(noisy, waves)
    ratios = [decibels(wave, new - wave) for wave, new in zip(waves, mixed, strict=True) if (wave != new).any()]
    assert 75 < len(ratios) < 125 and 5 <= min(ratios) < 6.5 and 18.5 < max(ratios) <= 20
    assert np.array_equal(mixed, augmented(noisy, waves)) and not np.array_equal(mixed, augmented(noisy, waves, 1))


def test_a_recorded_room_is_a_convolution_without_its_delay_and_at_the_same_level():
    response = np.concatenate([[0.9], hiss(2000, 3) * np.exp(-np.arange(2000) / 400)])
    Path("rirs").mkdir()
    soundfile.write("rirs/hall.wav", np.concatenate([np.zeros(777), response]), RATE, "FLOAT")
    waves = [hiss(5000), hiss(1234, 1)]
    for wave, wet in zip(waves, augmented(augmenter(reverb=1.0, impulses=Path("rirs").absolute()), waves), strict=True):
        expected = np.convolve(wave, response)[: len(wave)]
        assert wet == pytest.approx(expected * np.linalg.norm(wave) / np.linalg.norm(expected), abs=1e-5)


def test_simulated_rooms_ring_but_leave_a_click_where_it_was():
    pytest.importorskip("pyroomacoustics")
    click = np.zeros(RATE, np.float32)
    click[4000] = 0.5
    heard = augmented(augmenter(reverb=1.0), [click] * 40)
    for wet in heard:
        assert np.argmax(abs(wet) > 0.2 * abs(wet).max()) == pytest.approx(4000, abs=16)  # 1 ms
        assert -40 < decibels(wet[4400:], wet) < 0  # some of it comes more than 25 ms later
    assert len({wet.tobytes() for wet in heard}) > 20
    with mock.patch.object(rooms, "_ROOM_COUNT", 2):
        rooms.simulate_rooms.cache_clear()
        first = rooms.simulate_rooms(5, RATE)
        rooms.simulate_rooms.cache_clear()
        assert all(map(np.array_equal, first, rooms.simulate_rooms(5, RATE)))
        rooms.simulate_rooms.cache_clear()


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050])
def test_a_telephone_line_keeps_its_band_in_place_and_adds_mu_laws_noise(rate):
    time = np.arange(rate) / rate
    low, middle, high = (
        (0.3 * np.hanning(rate) * np.sin(2 * np.pi * hertz * time)).astype(np.float32) for hertz in (60, 1013, 3900)
    )
    heard_low, heard_middle, heard_high = augmented(augmenter(rate, telephone=1.0), [low, middle, high])
    assert not heard_low.any() and not heard_high.any()
    assert 35 < decibels(middle, heard_middle - middle) < 41  # G.711 gives about 38 dB
    spectrum = abs(np.fft.rfft(heard_middle))
    assert spectrum[4100:].sum() <= 1e-3 * spectrum.sum()


@given(lengths=st.lists(st.integers(0, 3000), min_size=1, max_size=4), level=st.sampled_from([0.0, 1e-6, 0.1, 1.0]))
def test_any_clips_stay_finite_and_within_full_scale(lengths, level):
    folder = write_noise(seconds=0.01)
    everything = augmenter(
        noise=folder, noise_share=1.0, noise_snr=[-10.0, 0.0], reverb=1.0, impulses=folder, telephone=0.5
    )
    waves = [hiss(length, level=level).clip(-1, 1) for length in lengths]
    assert all((abs(wave) <= 1).all() for wave in augmented(everything, waves))


def test_keys_that_a_family_declares_itself_turn_no_effect_on():
    class Own(AugmentSection):
        noise: float = 0.1
        noise_snr: float = 3.0
        reverb: bool = True

    data = DataSection(train=[Path("unused")])
    assert Augmenter.of(Own(), data, 0, RATE) is None
    assert Augmenter.of(Own(telephone=0.5), data, 0, RATE).describe() == ["a telephone line for 50% of the utterances"]


@pytest.mark.parametrize("rows", [1, 3])
def test_the_number_of_threads_changes_no_bit(rows):
    """A loader worker has one thread, and a trainer that loads for itself has many."""
    folder = write_noise(seconds=0.5)
    everything = augmenter(noise=folder, noise_share=1.0, reverb=1.0, impulses=folder, telephone=1.0)
    threads = torch.get_num_threads()
    for samples in (20_001, 90_000, 460_003):
        waves = [hiss(samples, row) for row in range(rows)]
        results = []
        for count in (1, 2, 5, threads):
            torch.set_num_threads(count)
            results.append(augmented(everything, waves))
        assert all(np.array_equal(results[0], result) for result in results)

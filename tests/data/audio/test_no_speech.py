"""The audio that is made up for training examples without speech."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_asr.data.audio import no_speech
from tests.voice import RATE, hiss, talk


def test_a_clips_pauses_hold_none_of_its_speech():
    clip = np.concatenate([hiss(1), talk(1), hiss(0.8, 1)])
    pauses = no_speech.extract_pauses(clip, RATE)
    assert len(pauses) > RATE and np.abs(pauses).max() < 0.01
    assert len(no_speech.extract_pauses(hiss(2) * 100, RATE)) == 0, "no speech was found, so no pause is trusted"


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 2 * RATE), st.booleans())
def test_made_up_audio_has_the_length_that_was_asked_for_and_follows_its_seed(seed, samples, is_silent):
    clip = np.zeros(samples, np.float32) if is_silent else np.concatenate([hiss(0.6), talk(1.5)])[:samples]
    first, second = (no_speech.synthesize([clip], samples, RATE, np.random.default_rng(seed)) for _ in range(2))
    assert (first.shape, first.dtype) == ((samples,), np.float32) and np.abs(first).max() <= 1
    assert np.array_equal(first, second)

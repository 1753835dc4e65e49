"""Granite's features, against transformers' spectrogram in NumPy. `make test-models` compares with torchaudio's."""

import numpy as np
import pytest
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from accel_asr.models.pretrained.granite_features import GraniteSpeech5FeatureExtractor, GraniteSpeechFeatureExtractor


def mel_power(wave):
    filters = mel_filter_bank(257, 80, 0, 8000, 16_000, mel_scale="htk")
    window = window_function(400, "hann", frame_length=512)
    return spectrogram(wave, window, 512, 160, power=2.0, mel_filters=filters).T


def compress(power):
    log_mel = np.log10(power)
    return np.maximum(log_mel, log_mel.max() - 8) / 4 + 1


@pytest.mark.parametrize("samples", [1600, 16_000, 16_159, 16_160, 16_161, 16_320])
def test_the_features_are_stacked_log_mel_frames(samples):
    wave = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
    wave[500:1200] = 0  # silence, which reaches the floor
    log_mel = compress(mel_power(wave))
    pairs = log_mel[: len(log_mel) // 2 * 2].reshape(-1, 160)
    np.testing.assert_allclose(GraniteSpeechFeatureExtractor()([wave])["input_features"][0], pairs, atol=1e-3)

    frames = 2 * -(-(samples // 160) // 2)
    padded = np.pad(wave, (0, max(0, (frames - 1) * 160 + 1 - samples)))
    log_mel = compress(mel_power(padded)[:frames])
    edged = np.pad(log_mel, ((1, 1), (0, 0)), "edge")
    pairs = np.concatenate([log_mel, (edged[2:] - edged[:-2]) / 2], axis=1).reshape(-1, 320)
    np.testing.assert_allclose(GraniteSpeech5FeatureExtractor()([wave])["input_features"][0], pairs, atol=1e-3)

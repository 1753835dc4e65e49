import kaldi_native_fbank as kaldi
import numpy as np
import pytest
import torch

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.models.components.features import SHERPA_FEATURES, Features, FilterBank, LogMel, Statistics, frame_count
from scripts import tones
from tests.support import SHARED, needs_shared_data


def kaldi_features(wave, bins):
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = 0, "hamming", bins
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(16_000, (wave * 32768).tolist())
    bank.input_finished()
    return np.stack([bank.get_frame(frame) for frame in range(bank.num_frames_ready)])


@pytest.mark.parametrize("bins", [23, 80])
def test_filter_bank_matches_kaldi(bins):
    wave = np.concatenate([tones.speak("abc de") + 0.1, np.zeros(999)]).astype(np.float32)
    features = FilterBank(bins)(torch.from_numpy(wave)).numpy()
    assert len(features) == frame_count(len(wave))
    np.testing.assert_allclose(features, kaldi_features(wave, bins), atol=5e-3)


@needs_shared_data
def test_filter_bank_matches_kaldi_on_speech_even_under_autocast():
    wave = audio_io.load(read_manifest(SHARED / "an4/test.jsonl")[0], 16_000)
    with torch.autocast("cpu", torch.bfloat16):
        features = FilterBank(80)(torch.from_numpy(wave))
    np.testing.assert_allclose(features.numpy(), kaldi_features(wave, 80), atol=5e-3)


@pytest.mark.parametrize("samples", [8_000, 8_079, 8_080, 8_120, 8_159])
def test_new_conformers_have_the_inner_frames_of_sherpa_onnx(samples):
    wave = np.concatenate([np.zeros(999), tones.speak("abc de")]).astype(np.float32)[:samples]
    options = kaldi.FbankOptions()  # sherpa-onnx calls the same library, with these settings
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = 40, -400
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(16_000, wave.tolist())
    bank.input_finished()
    expected = np.stack([bank.get_frame(frame) for frame in range(1, bank.num_frames_ready - 1)]) + np.log(32768.0**2)
    features = LogMel(40, SHERPA_FEATURES)(torch.from_numpy(wave)).numpy()
    assert features.shape == expected.shape
    # The last frame can reach up to 40 samples beyond the audio. There we have zeros, and the runtime a mirror image.
    whole_frames = frame_count(samples - 40)
    np.testing.assert_allclose(features[:whole_frames], expected[:whole_frames], atol=5e-3)


def test_features_are_normalised():
    wave = tones.speak("abcde edcba").astype(np.float32)
    features = Features(Statistics.measure([wave], 40, SHERPA_FEATURES), SHERPA_FEATURES, False, pad_samples=0)
    normalized = features(torch.from_numpy(wave)[None], torch.tensor([frame_count(len(wave))]))[0]
    assert normalized.mean(0).abs().max() < 0.01 and normalized.std(0).max() == pytest.approx(1, abs=0.02)

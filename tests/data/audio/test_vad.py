"""Voice activity detection finds speech, and has no side effects."""

import torch

from accel_asr.data.audio import vad
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import read_manifest
from tests.support import SHARED, needs_shared_data
from tests.voice import hiss, talk


def test_finding_speech_leaves_torchs_threads_and_generator_alone():
    before = torch.get_num_threads(), torch.get_rng_state()
    assert vad.find_speech_in_waves([talk(1), hiss(1)])[1] == []
    assert torch.get_num_threads() == before[0] and torch.equal(torch.get_rng_state(), before[1])


@needs_shared_data
def test_real_digits_are_detected_however_short():
    digits = Corpus.measured(read_manifest(SHARED / "fsdd/test.jsonl")[::5])
    assert all(found.speech for found in vad.find_speech_in_clips(list(digits)))

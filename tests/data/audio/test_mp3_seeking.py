"""Segments of an MP3 file are exact, and the file is scanned only once."""

from unittest import mock

import numpy as np
import pytest
import soundfile

from accel_asr.data.audio import audio_io, ffmpeg
from accel_asr.data.utterance import Utterance
from tests.voice import talk


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_the_pieces_of_an_mp3_are_exact_and_quiet_and_cost_one_pass(capfd, rate):
    soundfile.write("long.mp3", np.tile(talk(5), rate * 12 // 16_000), rate)
    whole = audio_io.load(Utterance("", "long.mp3"), rate)
    with mock.patch.object(ffmpeg, "_Scan", wraps=ffmpeg._Scan) as scans:
        for offset in range(0, len(whole) // rate - 2, 2):
            piece = audio_io.load(Utterance("", "long.mp3", offset=offset, duration=2), rate)
            np.testing.assert_allclose(piece, whole[offset * rate :][: 2 * rate], atol=1e-4)
    assert scans.call_count == 1 and capfd.readouterr().err == ""


def test_an_mp3_that_was_replaced_is_scanned_again():
    for seconds in (9, 5):
        soundfile.write("a.mp3", talk(seconds, seconds), 16_000)
        piece = audio_io.load(Utterance("", "a.mp3", offset=3, duration=1), 16_000)
        np.testing.assert_allclose(piece, audio_io.load(Utterance("", "a.mp3"), 16_000)[48_000:64_000], atol=1e-4)

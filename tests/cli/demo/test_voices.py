"""The demo's voices are downloaded from a hub, which a server on loopback plays."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from accel_asr.cli.demo import voices
from accel_asr.errors import RunError
from tests.hubs import hub_on_loopback


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_on_loopback(tmp_path, monkeypatch) as server:
        yield server


def test_a_voice_of_the_demo_that_breaks_off_gives_a_message_and_continues(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", piper := mock.Mock())
    monkeypatch.setitem(sys.modules, "onnxruntime", mock.Mock())
    hub.files = {voice + end: (voice + end).encode() for voice in voices.VOICE_FILES for end in ("", ".json")}
    hub.faults[voices.VOICE_FILES[1]] = "cut"
    with pytest.raises(RunError, match="Run the command again"):
        voices.load_voices()
    hub.faults = {}
    voices.load_voices()
    assert Path(piper.PiperVoice.load.call_args[0][0]).read_text() == voices.VOICE_FILES[1]
    assert sorted(hub.sent) == sorted(hub.files)

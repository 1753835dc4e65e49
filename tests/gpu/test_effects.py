"""A GPU applies rooms, noise and telephone lines itself, to the result that the loader would give."""

from unittest import mock

import pytest

from accel_asr.data.augment.effects import Effects
from tests.data.augment.test_effects import write_noise
from tests.data.augment.test_runs import EFFECTS
from tests.gpu.support import EXACT, IS_SIMULATED
from tests.support import command, losses, sets


@pytest.mark.parametrize(
    ("case", "settings"),
    [("conformer", {"model.pad_seconds": 0.1, "data.workers": 1}), ("whisper", {"augment.no_speech_share": 0})],
)
def test_the_device_gives_the_losses_of_the_loader_without_waiting(tmp_path, tiny, request, case, settings):
    write_noise(seconds=0.2)
    job = tiny.job(tmp_path, case, {**EXACT, **EFFECTS, **settings, "train.valid_at_start": False})
    counters = request.getfixturevalue("counters") if IS_SIMULATED else None
    devices = []
    apply_in_place = Effects.apply_in_place

    def watched(effects, waves):
        waits = counters and counters.syncs()
        apply_in_place(effects, waves)
        devices.append(waves.device.type)
        assert waits == (counters and counters.syncs())

    with mock.patch.object(Effects, "apply_in_place", watched):
        command("train", job, stop_at=3)
    command("train", job, *sets({"output_dir": "host", "train.device": "cpu"}), stop_at=3)
    assert devices == ["cuda"] * 3
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "host"), rel=1e-3)

import os

import pytest

from accel_asr.engine import stop_monitor
from accel_asr.engine.stop_monitor import StopMonitor


@pytest.mark.parametrize("on_purpose", [True, False])
def test_a_launchers_exit_ends_the_process_unless_the_process_caused_it(monkeypatch, on_purpose):
    exits = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setattr(stop_monitor, "_exit_at_once", lambda message, code: exits.append(message))
    monitor = StopMonitor()

    def find_new_parent():
        """Plays the main thread, which ends the launcher just as the polling thread looks at it."""
        if on_purpose:
            monitor._launcher_pid = None
        return -1

    monkeypatch.setattr(os, "getppid", find_new_parent)
    monitor._check_launcher(now=0)
    assert len(exits) == (0 if on_purpose else 1)

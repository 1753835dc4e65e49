"""Downloads from ModelScope, which a server on loopback plays."""

import pytest

from accel_asr.errors import UserError
from tests.hubs import hub_on_loopback


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_on_loopback(tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.funasr
def test_a_download_from_modelscope_that_breaks_off_gives_a_message_and_continues(hub):
    from accel_asr.models.funasr.origin import download_from_modelscope

    hub.files = {"config.yaml": b"model: Paraformer", "am.mvn": b"statistics" * 100}
    hub.faults["am.mvn"] = "cut"
    with pytest.raises(UserError, match="run the command again"):
        download_from_modelscope("acme/model", "master")
    hub.faults = {}
    assert (download_from_modelscope("acme/model", "master") / "am.mvn").read_bytes() == hub.files["am.mvn"]
    assert hub.sent == ["config.yaml", "am.mvn"]

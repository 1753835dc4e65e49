from accel_asr.engine.configs import CONFIGS
from tests.support import ROOT, command, refused


def test_configs_writes_the_shipped_files_and_overwrites_none(tmp_path):
    command("configs")
    written, shipped = (
        {path.name: path.read_text() for path in (top / "accelerate_configs").iterdir()} for top in (tmp_path, ROOT)
    )
    assert written == shipped and len(written) == len(CONFIGS) == 8
    (tmp_path / "accelerate_configs/ddp.yaml").write_text("mine")
    assert "ddp.yaml exists, and is not overwritten" in refused("configs")

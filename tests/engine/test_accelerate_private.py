"""Each private name of Accelerate that the engine uses still exists, and still does what the engine relies on."""

import pytest
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.commands.config import config_args
from accelerate.state import GradientState
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from torch import nn

from accel_asr.engine import accelerate_private
from tests.support import ROOT


@pytest.fixture
def _reset_afterwards():
    yield
    accelerate_private.reset_accelerator_state()
    accelerate_private.reset_process_state()


@pytest.mark.usefixtures("_reset_afterwards")
def test_after_a_reset_an_accelerator_can_start_with_other_settings():
    Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(cpu=True, mixed_precision="no")
    accelerate_private.reset_accelerator_state()
    assert GradientState().num_steps == 1
    assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"


@pytest.mark.usefixtures("_reset_afterwards")
def test_after_a_reset_the_process_chooses_its_device_again(monkeypatch):
    assert PartialState(cpu=True).device.type == "cpu"
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    assert PartialState(cpu=True).device.type == "cpu"
    accelerate_private.reset_process_state()
    assert PartialState(cpu=True).device.type == "meta"


@pytest.mark.usefixtures("_reset_afterwards")
def test_fsdp_shards_the_classes_that_were_named_as_blocks():
    PartialState(cpu=True)  # the plugin logs through it
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Conv1d(2, 2, 1))
    accelerate_private.set_fsdp_block_classes(model, {"Linear", "Conv1d"})
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    plugin.set_auto_wrap_policy(model)
    is_sharded_as_a_unit = fsdp2_prepare_auto_wrap_policy(plugin, model)
    assert [is_sharded_as_a_unit(layer) for layer in model] == [True, False, True]


def test_the_process_count_is_read_from_the_named_configuration_or_the_default_one(tmp_path, monkeypatch):
    configs = ROOT / "accelerate_configs"
    monkeypatch.setattr(config_args, "default_config_file", str(configs / "single.yaml"))
    assert accelerate_private.read_configured_process_count(str(configs / "ddp.yaml")) == 2
    assert accelerate_private.read_configured_process_count(None) == 1
    assert accelerate_private.read_configured_process_count(str(tmp_path / "absent.yaml")) is None

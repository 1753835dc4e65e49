"""Exports a model as a folder that `funasr.AutoModel` loads, with all of its weights and with LoRA merged."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from omegaconf import OmegaConf

from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr import files
from accel_asr.models.funasr.network import Network
from accel_asr.models.pretrained.lora import merge_adapters

if TYPE_CHECKING:
    from accel_asr.models.funasr.family import FunasrFamily

# The example in the model card. It computes `text` from the variables `folder` and `wave`.
_USAGE_CODE = """\
import funasr, torch

model = funasr.AutoModel(model=folder, disable_update=True, disable_pbar=True{remote_code_arguments})
found = model.generate(torch.from_numpy(wave), fs={rate})
text = found[0]["text"] if found else ""
"""


def write_funasr(family: "FunasrFamily", model: Network, folder: Path) -> str:
    """Writes the weights, the config and the files that it names. Returns the example code for the model card."""
    merge_adapters(model)
    torch.save({"state_dict": model.funasr_model.state_dict()}, folder / "model.pt")
    file_names = files.unpack_assets(family.assets, folder)
    _write_config(family, file_names, folder / "config.yaml")
    _write_file_list(file_names, folder / "configuration.json")

    remote_code_arguments = ""
    if files.REMOTE_CODE in family.assets:
        (folder / files.REMOTE_CODE).write_bytes(family.assets[files.REMOTE_CODE])
        remote_code_arguments = ', trust_remote_code=True, remote_code=f"{folder}/model.py"'
    return _USAGE_CODE.format(remote_code_arguments=remote_code_arguments, rate=family.sample_rate)


def _write_config(family: "FunasrFamily", file_names: Mapping[str, str], path: Path) -> None:
    """Writes FunASR's YAML config. `file_names` has the exported files by their config keys."""
    config = {**copy.deepcopy(family.config), **family.architecture.export_config()}
    config.setdefault("model_conf", {})
    configs.drop(config, "llm_conf.use_lora")  # the adapters are merged
    configs.drop(config, "ctc_decoder_conf.init_param_path")  # those weights are in model.pt too
    for key, name in file_names.items():
        configs.put(config, key, name)
    OmegaConf.save(config, path)


def _write_file_list(file_names: Mapping[str, str], path: Path) -> None:
    """Writes ModelScope's configuration.json, by which FunASR finds the files wherever the folder is moved."""
    listing: configs.Config = {"init_param": "model.pt", "config": "config.yaml"}
    for key, name in file_names.items():
        configs.put(listing, key, name)
    content = {
        "framework": "pytorch",
        "task": "auto-speech-recognition",
        "model": {"type": "funasr"},
        "pipeline": {"type": "funasr-pipeline"},
        "file_path_metas": listing,
    }
    path.write_text(json.dumps(content, indent=1))

"""For `funasr.AutoModel`: a model folder with all of its weights, LoRA merged."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from omegaconf import OmegaConf

from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr import files
from accel_asr.models.funasr.architectures.base import Network
from accel_asr.models.pretrained.lora import merge_adapters

if TYPE_CHECKING:
    from accel_asr.models.funasr.family import FunasrFamily

_USAGE = """\
import funasr, torch

model = funasr.AutoModel(model=folder, disable_update=True, disable_pbar=True{more})
found = model.generate(torch.from_numpy(wave), fs={rate})
text = found[0]["text"] if found else ""
"""


def write_funasr(family: "FunasrFamily", model: Network, folder: Path) -> str:
    merge_adapters(model)
    torch.save({"state_dict": model.whole.state_dict()}, folder / "model.pt")
    config = {**copy.deepcopy(family.config), **family.architecture.decoding_config()}
    config.setdefault("model_conf", {})
    configs.drop(config, "llm_conf.use_lora")
    configs.drop(config, "ctc_decoder_conf.init_param_path")
    listed: configs.Config = {"init_param": "model.pt", "config": "config.yaml"}
    for key, name in files.unpack(family.assets, folder).items():
        configs.put(listed, key, name)
        configs.put(config, key, name)
    OmegaConf.save(config, folder / "config.yaml")
    about = {
        "framework": "pytorch",
        "task": "auto-speech-recognition",
        "model": {"type": "funasr"},
        "pipeline": {"type": "funasr-pipeline"},
        "file_path_metas": listed,
    }
    (folder / "configuration.json").write_text(json.dumps(about, indent=1))
    more = ""
    if files.CODE in family.assets:
        (folder / files.CODE).write_bytes(family.assets[files.CODE])
        more = ', trust_remote_code=True, remote_code=f"{folder}/model.py"'
    return _USAGE.format(more=more, rate=family.sample_rate)

"""Exports a model as a folder that `funasr.AutoModel` loads, with all of its weights and with LoRA merged.

The folder has the weights in `model.pt`, the model's description in `config.yaml`, the files that this config names,
such as a token list, and a list of all those in `configuration.json`. The files come from the family's *assets*, the
dict from file names to contents that every checkpoint stores.
"""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from omegaconf import OmegaConf

from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr import files
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.network import Network
from accel_asr.models.pretrained.lora import merge_loaded_adapters

if TYPE_CHECKING:
    from accel_asr.models.funasr.family import FunasrFamily

# A template, for `str.format`, of the usage example in the export's README (its model card). The README tells its
# reader to define `folder`, the export's path, and `wave`, an array of samples.
_USAGE_CODE = """\
import funasr, torch

model = funasr.AutoModel(model=folder, disable_update=True, disable_pbar=True{remote_code_arguments})
found = model.generate(torch.from_numpy(wave), fs={rate})
text = found[0]["text"] if found else ""
"""
# Source code that the example also needs for a model with its own model.py. It is deliberately not an f-string here:
# `{folder}` is filled in only when the reader runs the example.
_REMOTE_CODE_ARGUMENTS = ', trust_remote_code=True, remote_code=f"{folder}/model.py"'


def write_funasr(family: "FunasrFamily", model: Network, folder: Path) -> str:
    """Writes the weights, the config and the files that it names. Returns the example code for the model card."""
    merge_loaded_adapters(model)
    torch.save({"state_dict": model.funasr_model.state_dict()}, folder / "model.pt")
    file_names = files.unpack_assets(family.assets, folder)
    _write_config(family, file_names, folder / "config.yaml")
    _write_file_list(file_names, folder / "configuration.json")

    remote_code_arguments = ""
    if files.REMOTE_CODE in family.assets:
        (folder / files.REMOTE_CODE).write_bytes(family.assets[files.REMOTE_CODE])
        remote_code_arguments = _REMOTE_CODE_ARGUMENTS
    return _USAGE_CODE.format(remote_code_arguments=remote_code_arguments, rate=family.sample_rate)


def _write_config(family: "FunasrFamily", file_names: Mapping[str, str], path: Path) -> None:
    """Writes FunASR's YAML config. `file_names` maps a dotted config key to the exported file that it names."""
    exported = {**copy.deepcopy(family.config), **family.architecture.export_config()}
    # Without a `model_conf` key, FunASR would take the config's `model` for the name of a model to download.
    exported.setdefault("model_conf", {})
    # The adapters are already merged into the weights, so FunASR must not add new ones.
    config_utils.drop(exported, "llm_conf.use_lora")
    # This key names a separate weights file for Fun-ASR-Nano's CTC branch, whose weights are now in model.pt.
    config_utils.drop(exported, "ctc_decoder_conf.init_param_path")
    for key, name in file_names.items():
        config_utils.put(exported, key, name)
    OmegaConf.save(exported, path)


def _write_file_list(file_names: Mapping[str, str], path: Path) -> None:
    """Writes configuration.json, by which FunASR finds the files wherever the folder is moved.

    Its format is that of ModelScope, the hub on which FunASR's models are published. `init_param` means the weights.
    """
    listing: Config = {"init_param": "model.pt", "config": "config.yaml"}
    for key, name in file_names.items():
        config_utils.put(listing, key, name)
    content = {
        "framework": "pytorch",
        "task": "auto-speech-recognition",
        "model": {"type": "funasr"},
        "pipeline": {"type": "funasr-pipeline"},
        "file_path_metas": listing,
    }
    path.write_text(json.dumps(content, indent=1))

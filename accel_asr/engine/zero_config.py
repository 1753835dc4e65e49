"""Reads, checks and completes DeepSpeed's configuration.

It comes from the user's JSON file, if the configuration of `accelerate launch` names one, and otherwise from the
launcher's own DeepSpeed settings. The job decides the optimizer, the batch size and the precision, so a configuration
that sets them is refused or overridden.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any

from accelerate import DeepSpeedPlugin
from accelerate.utils import patch_environment

from accel_asr.errors import UserError

logger = logging.getLogger(__name__)

Config = dict[str, Any]  # laid out as DeepSpeed's JSON file

# The sections of "zero_optimization" that move the optimizer state and the weights from a GPU to the host.
OFFLOAD_SECTIONS = ("offload_optimizer", "offload_param")

# The sections that turn on DeepSpeed's own half precision, each with the job's name for that precision.
_PRECISION_SECTIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
_DEFAULT_STAGE = 2  # Accelerate's default, for a launch configuration that names no stage
_REDUCE_BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default would set aside 2 GB for gradients, however small the model
# The keys that a configuration must not set, each with the reason.
_REFUSED_KEYS = {
    "optimizer": "the job's [optim] chooses the optimizer",
    "scheduler": "the job's optim.schedule chooses the schedule",
    "train_batch_size": "the job's data.batch_seconds and train.accumulate size a step",
    "train_micro_batch_size_per_gpu": "the job's data.batch_seconds or data.batch_size sizes a micro-batch",
    "amp": "the job's train.precision chooses the precision",
    "tensor_parallel": "only ZeRO is supported",
    "pipeline": "only ZeRO is supported",
}


def read_config() -> Config:
    """Returns the user's DeepSpeed configuration, and raises `UserError` if it asks for something unsupported."""
    path = _read_launcher_setting("DEEPSPEED_CONFIG_FILE")
    config = _read_file(Path(path)) if path else _read_launcher_config()
    place = path or "The launch configuration"
    _refuse_unsupported_keys(config, place)
    _require_json_objects(config, place)
    _check_zero_section(config.get("zero_optimization"), place)
    return config


def _read_launcher_setting(name: str) -> str | None:
    """Returns the environment variable ACCELERATE_<name>, or None if it is unset, "none" or "auto"."""
    value = os.environ.get(f"ACCELERATE_{name}", "none")
    return None if value.lower() in ("none", "auto") else value


def _read_file(path: Path) -> Config:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot read the DeepSpeed configuration: {error}.") from None
    if not isinstance(config, dict):
        raise UserError(f"{path}: a DeepSpeed configuration is a JSON object.")
    return _drop_auto_values(config)


def _drop_auto_values(config: Config) -> Config:
    """Returns the configuration without its "auto" values, which leaves them to the job or to DeepSpeed's defaults."""
    result = {}
    for name, value in config.items():
        if isinstance(value, dict):
            result[name] = _drop_auto_values(value)
        elif value != "auto":
            result[name] = value
    return result


def _read_launcher_config() -> Config:
    """Returns a configuration built from the DeepSpeed settings that `accelerate launch` puts in the environment."""
    zero_section: Config = {"stage": int(_read_launcher_setting("DEEPSPEED_ZERO_STAGE") or _DEFAULT_STAGE)}
    for section in OFFLOAD_SECTIONS:
        device = _read_launcher_setting(f"DEEPSPEED_{section.upper()}_DEVICE")
        if device:
            zero_section[section] = {"device": device}
    accumulation = _read_launcher_setting("GRADIENT_ACCUMULATION_STEPS")
    clipping = _read_launcher_setting("GRADIENT_CLIPPING")
    return {
        "zero_optimization": zero_section,
        "gradient_accumulation_steps": int(accumulation) if accumulation else None,
        "gradient_clipping": float(clipping) if clipping else None,
    }


def _refuse_unsupported_keys(config: Config, place: str) -> None:
    for key, reason in _REFUSED_KEYS.items():
        # DeepSpeed demands a batch size, so users write 1 as a placeholder. That value counts as unset.
        if config.get(key) not in (None, 1):
            raise UserError(f'{place}: remove "{key}": {reason}.')


def _require_json_objects(config: Config, place: str) -> None:
    """Refuses a plain value, as in `"bf16": true`, in place of a section that this module looks into."""
    sections = {name: config.get(name, {}) for name in (*_PRECISION_SECTIONS, "torch_autocast")}
    zero_section = config.get("zero_optimization")
    if isinstance(zero_section, dict):
        for name in OFFLOAD_SECTIONS:
            sections[name] = zero_section.get(name) or {}  # DeepSpeed allows null here, for no offloading
    for name, section in sections.items():
        if not isinstance(section, dict):
            raise UserError(f'{place}: "{name}" should be a JSON object, in braces.')


def _check_zero_section(zero_section: object, place: str) -> None:
    """Refuses a "zero_optimization" that has no valid stage, or that offloads in an unsupported way."""
    if not isinstance(zero_section, dict) or zero_section.get("stage") not in (1, 2, 3):
        raise UserError(f"{place}: the ZeRO stage should be 1, 2 or 3. For none, use accelerate_configs/ddp.yaml.")
    for name in OFFLOAD_SECTIONS:
        offload = zero_section.get(name) or {}
        if offload.get("device") == "nvme" or offload.get("ratio", 1) != 1:
            raise UserError(f"{place}: {name} can only go wholly to the CPU. NVMe and a ratio are not supported.")


def is_offloaded(config: Config, section: str) -> bool:
    """Returns whether this one of the `OFFLOAD_SECTIONS` moves its tensors to the host."""
    offload = config["zero_optimization"].get(section) or {}
    return offload.get("device") == "cpu"


def find_precision(config: Config) -> str | None:
    """Returns "bf16" or "fp16" if the configuration turns on that precision in any of DeepSpeed's ways, else None."""
    for section, precision in _PRECISION_SECTIONS.items():
        if config.get(section, {}).get("enabled"):
            return precision
    autocast = config.get("torch_autocast", {})
    if not autocast.get("enabled"):
        return None
    # The dtype has several spellings, such as "bf16", "bfloat16" and "torch.bfloat16". No spelling of fp16 has a "b".
    return "bf16" if "b" in autocast.get("dtype", "") else "fp16"


def complete_config(config: Config, accumulate: int, clip_norm: float) -> Config:
    """Returns the configuration that DeepSpeed gets: the user's, in fp32, with the job's accumulation and clipping."""
    # "bfloat16" is another name for "bf16". It and "torch_autocast" would turn DeepSpeed's own half precision back on.
    user_settings = {name: value for name, value in config.items() if name not in ("bfloat16", "torch_autocast")}
    return {
        **user_settings,
        "zero_optimization": {"reduce_bucket_size": _REDUCE_BUCKET_ELEMENTS, **config["zero_optimization"]},
        # These would cast the weights. The engine uses autocast over fp32 weights, as the other engines do.
        "bf16": {"enabled": False},
        "fp16": {"enabled": False},
        "train_batch_size": "auto",  # Accelerate works it out from the next two numbers and the number of ranks
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed requires a number, though our micro-batches vary in size
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": clip_norm,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused optimizers run on a CPU too, and need no compiler
    }


class _PluginWithoutTransformers(DeepSpeedPlugin):
    """Accelerate's DeepSpeed plugin, without the step that hands the configuration to transformers."""

    def set_deepspeed_weakref(self) -> None:
        """Does nothing. The original needs transformers, and makes it shard a model before its weights are loaded."""


def build_plugin(config: Config) -> DeepSpeedPlugin:
    """Returns the plugin through which Accelerate passes a completed configuration to DeepSpeed."""
    logger.debug("DeepSpeed's configuration is %s.", config)
    # Accelerate refuses a whole configuration if this variable lists DeepSpeed settings of the launcher's own. `config`
    # already includes those settings, so the list is hidden.
    with patch_environment(accelerate_config_ds_fields=""):
        return _PluginWithoutTransformers(hf_ds_config=config, zero3_init_flag=False)

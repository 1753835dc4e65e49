"""DeepSpeed's configuration: the launcher's or the user's JSON, checked against the job and completed from it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import DeepSpeedPlugin
from accelerate.utils import patch_environment

from accel_asr.errors import UserError

Config = dict[str, Any]

_OFFLOADS = ("offload_optimizer", "offload_param")
_BUCKET_VALUES = 50_000_000  # DeepSpeed's default would set aside 2 GB for gradients, however small the model
_REFUSED = {
    "optimizer": "the job's [optim] chooses the optimizer",
    "scheduler": "the job's optim.schedule chooses the schedule",
    "train_batch_size": "the job's data.batch_seconds and train.accumulate size a step",
    "train_micro_batch_size_per_gpu": "the job's data.batch_seconds or data.batch_size sizes a micro-batch",
    "amp": "the job's train.precision chooses the precision",
    "tensor_parallel": "only ZeRO is supported",
    "pipeline": "only ZeRO is supported",
}


def _setting(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "none")
    return None if value.lower() in ("none", "auto") else value


def read() -> Config:
    path = _setting("DEEPSPEED_CONFIG_FILE")
    config = _from_file(Path(path)) if path else _from_launcher()
    place = path or "The launch configuration"
    for name, why in _REFUSED.items():
        # DeepSpeed demands a micro-batch size, so 1 is the usual way to say nothing.
        if config.get(name) not in (None, 1):
            raise UserError(f'{place}: remove "{name}": {why}.')
    zero = config.get("zero_optimization")
    tables = {name: config.get(name, {}) for name in ("bf16", "bfloat16", "fp16", "torch_autocast")}
    tables |= {name: zero.get(name) or {} for name in _OFFLOADS if isinstance(zero, dict)}
    for name in (name for name, table in tables.items() if not isinstance(table, dict)):
        raise UserError(f'{place}: "{name}" should be a JSON object, in braces.')
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise UserError(f"{place}: the ZeRO stage should be 1, 2 or 3. For none, use accelerate_configs/ddp.yaml.")
    for name in _OFFLOADS:
        offload = zero.get(name) or {}
        if offload.get("device") == "nvme" or offload.get("ratio", 1) != 1:
            raise UserError(f"{place}: {name} can only go wholly to the CPU. NVMe and a ratio are not supported.")
    return config


def _from_file(path: Path) -> Config:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot read the DeepSpeed configuration: {error}.") from None
    if not isinstance(config, dict):
        raise UserError(f"{path}: a DeepSpeed configuration is a JSON object.")
    return _without_auto(config)


def _without_auto(config: Config) -> Config:
    """`auto` leaves a value to the job, or else to DeepSpeed's default."""
    return {
        name: _without_auto(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if value != "auto"
    }


def _from_launcher() -> Config:
    zero: Config = {"stage": int(_setting("DEEPSPEED_ZERO_STAGE") or 2)}
    for name in _OFFLOADS:
        if device := _setting(f"DEEPSPEED_{name.upper()}_DEVICE"):
            zero[name] = {"device": device}
    accumulation, clipping = _setting("GRADIENT_ACCUMULATION_STEPS"), _setting("GRADIENT_CLIPPING")
    return {
        "zero_optimization": zero,
        "gradient_accumulation_steps": accumulation and int(accumulation),
        "gradient_clipping": clipping and float(clipping),
    }


def offloads(config: Config, parts: Sequence[str] = _OFFLOADS) -> bool:
    return any((config["zero_optimization"].get(name) or {}).get("device") == "cpu" for name in parts)


def precision(config: Config) -> str | None:
    for section, name in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        if config.get(section, {}).get("enabled"):
            return name
    autocast = config.get("torch_autocast", {})
    return ("bf16" if "b" in autocast.get("dtype", "") else "fp16") if autocast.get("enabled") else None


def complete(config: Config, accumulate: int, clip_norm: float) -> Config:
    return {
        **{name: value for name, value in config.items() if name not in ("bfloat16", "torch_autocast")},
        "zero_optimization": {"reduce_bucket_size": _BUCKET_VALUES, **config["zero_optimization"]},
        "bf16": {"enabled": False},
        "fp16": {"enabled": False},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": 1,  # required, though our micro-batches vary
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": clip_norm,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused optimizers run on a CPU too, and need no compiler
    }


class _Plugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """Accelerate's needs transformers, and would make it shard a model before we have loaded the weights."""


def plugin(config: Config) -> DeepSpeedPlugin:
    # Accelerate refuses a whole configuration beside the launcher's fields, which this one already includes.
    with patch_environment(accelerate_config_ds_fields=""):
        return _Plugin(hf_ds_config=config, zero3_init_flag=False)

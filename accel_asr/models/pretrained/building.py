"""Builds a transformers model from its config, with the job's regularisation in place of the pretrained model's.

The job is the TOML file that configures a run, and `options` is its [model] section.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers.initialization import no_init_weights

from accel_asr.models.pretrained.options import PretrainedOptions
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.models.weights.tensors import freeze_statistics, make_placeholder


def build_for_training(auto_class: Any, config: Any, options: PretrainedOptions) -> Any:
    """Returns the result of `build_without_weights` in training mode, with the job's regularisation."""
    config = copy.deepcopy(config)
    for sub_config in _with_sub_configs(config):
        _apply_regularisation(sub_config, options)
    model = build_without_weights(auto_class, config)
    for module in model.modules():
        # Batch normalisation's running statistics are frozen, because padding and filler batches would pollute them.
        # (A rank that has no data left runs filler batches to stay in step with the other ranks.)
        # The saved buffers of other layers are constants, so freezing them too changes nothing.
        if _is_layer_with_saved_buffers(module):
            freeze_statistics(module)
    return model.train()


def build_without_weights(auto_class: Any, config: Any) -> Any:
    """Returns the model in fp32. Its parameters are placeholder tensors, which take no memory until they are filled.

    `auto_class` is a transformers class such as `AutoModelForCTC`.
    """
    with no_init_weights(), transformers_silenced():
        # Only the parameters go on the meta device. The buffers hold computed constants, which no file has.
        with init_empty_weights(include_buffers=False):
            model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                placeholder = make_placeholder(parameter.shape, parameter.dtype)
                setattr(module, name, nn.Parameter(placeholder, parameter.requires_grad))
        model.tie_weights()  # `no_init_weights` skips the tying too
    return model


def has_dropout(configs: Iterable[Any]) -> bool:
    """Returns whether any of the configs has a rate that `model.dropout` would replace."""
    return any(map(_is_dropout, _setting_names(configs)))


def has_layerdrop(configs: Iterable[Any]) -> bool:
    """Returns whether any of the configs has a rate that `model.layerdrop` would replace."""
    return any(map(_is_layerdrop, _setting_names(configs)))


def _apply_regularisation(config: Any, options: PretrainedOptions) -> None:
    """Writes the job's dropout and layerdrop into a config, and turns off transformers' own SpecAugment.

    The pretrained dropout rates stay unless the job sets `model.dropout`. The pretrained layerdrop is always replaced,
    by default with 0, because FSDP and DeepSpeed cannot train a model that skips blocks.
    """
    for name, value in list(vars(config).items()):
        if _is_layerdrop(name):
            setattr(config, name, options.layerdrop)
        elif name == "apply_spec_augment":  # this package's SpecAugment runs on the device, and copes with short audio
            setattr(config, name, False)
        elif options.dropout is not None and type(value) in (float, int) and _is_dropout(name):
            setattr(config, name, options.dropout)


def _with_sub_configs(config: Any) -> list[Any]:
    """Returns the config and those nested in it, such as Parakeet's `encoder_config`."""
    sub_configs = [getattr(config, name) for name in config.sub_configs]
    return [config, *(sub_config for sub_config in sub_configs if sub_config is not None)]


def _setting_names(configs: Iterable[Any]) -> list[str]:
    return [name for config in configs for section in _with_sub_configs(config) for name in vars(section)]


def _is_dropout(name: str) -> bool:
    return "dropout" in name or name.endswith("_pdrop")  # GPT-2's spelling, as in "attn_pdrop"


def _is_layerdrop(name: str) -> bool:
    return name.endswith("layerdrop")


def _is_layer_with_saved_buffers(module: nn.Module) -> bool:
    """Returns whether the module has no submodules and has buffers in its state dict, as batch normalisation does."""
    if list(module.children()):
        return False
    return any(name in module.state_dict() for name, _ in module.named_buffers())

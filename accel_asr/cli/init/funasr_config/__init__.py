"""Translates a FunASR training config into the keys of a job, and lists every option that has no equivalent.

Throughout this package, an "option" is a setting of FunASR's config, and a "key" is a setting of a job.
"""

from dataclasses import dataclass
from pathlib import Path

from accel_asr.cli.init.funasr_config import model_keys, training_keys
from accel_asr.cli.init.funasr_config.translator import Translator
from accel_asr.models.suggestions import CommentedKeys


@dataclass(frozen=True)
class Translation:
    """The result of translating one config."""

    config_path: Path
    keys: CommentedKeys  # by dotted key: a value and its comment. Paths are absolute.
    untranslated: list[str]  # a line for each option that has no equivalent, with its value and perhaps the reason


def translate_config(source: Path, pretrained: Path | str | None = None) -> Translation:
    """Translates a config file, or the config in a model's folder. `pretrained` replaces the config's model."""
    translator = Translator(source / "config.yaml" if source.is_dir() else source)
    # The order matters: a later step may depend on keys of an earlier one, and keys are written in this order.
    model_keys.translate_model(translator, pretrained, is_model_folder=source.is_dir())
    model_keys.translate_overruled_options(translator)
    model_keys.translate_tensor_patterns(translator)
    model_keys.translate_lora(translator)
    training_keys.translate_data(translator)
    training_keys.translate_optimizer(translator)
    training_keys.translate_loop(translator)
    training_keys.translate_checkpoints(translator)
    training_keys.translate_renamed_options(translator)
    return Translation(translator.path, translator.keys, translator.format_untranslated())

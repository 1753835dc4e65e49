"""Translates the options of a FunASR config that choose the network, its initial weights, and which parts train.

An "option" is a setting of FunASR's config, and a "key" is a setting of a job. `Translator.take` reads an option and
marks it as translated, and `peek` only reads it. `put` sets a key, unless the value is None or empty. Every option that
is never taken is listed in the job file as untranslated, and `explain` gives the reason that is shown beside it.
Options that describe the network are not listed, unless `list_as_untranslated` adds one.
"""

from pathlib import Path
from typing import Any

from accel_asr.cli.init.funasr_config.translator import Translator
from accel_asr.errors import UserError
from accel_asr.job.values import model_source
from accel_asr.models.funasr.config import get, is_model_key
from accel_asr.models.weights.pickles import find_pickle

# Options of the network that a job ignores, each with the reason.
_OVERRULED_OPTIONS = {
    "ctc_conf.ignore_nan_grad": "rows that CTC cannot align are left out beforehand, and counted",
    "llm_conf.llm_dtype": "train.precision holds for all parts",
    "ctc_decoder_conf.init_param_path": "model.init_from loads weights",
}
_WHOLE_MODEL_COMMENT = "the network, its tokens and its weights"
# For the options that get this comment, FunASR matches any prefix of a tensor's name. A job's pattern matches only
# whole dot-separated components, so the user must change "enc" to "enc*" if it should match "encoder.weight".
_PATTERN_COMMENT = "a pattern matches whole parts of a name; end it in * to match any prefix"


def translate_model(translator: Translator, pretrained: Path | str | None, is_model_folder: bool) -> None:
    """Sets where the network and its weights come from. `pretrained` is the value of --pretrained.

    The first of these cases that applies decides:
    1. --pretrained names a model, which replaces the config's network.
    2. The config does not spell out a network, and its `model` option names a pretrained one.
    3. The config is part of a model's folder, which holds the weights too. That is so if the user named the folder, or
       if the user named its config.yaml and that has no `init_param`, which is FunASR's path of the initial weights.
    4. The config itself defines the network. The weights come from `init_param`, or else are random.
    """
    translator.put("model.family", "funasr")
    weights = translator.take_path("init_param")

    if pretrained is not None:
        for option in _network_options(translator):
            translator.list_as_untranslated(option, "model.pretrained has its own")
        _put_pretrained(translator, pretrained)
    elif not _describes_a_network(translator):
        _translate_named_model(translator)
    elif is_model_folder or (weights is None and _lies_beside_weights(translator.path)):
        if weights is not None:
            reason = "the folder's own weights are used; model.init_from takes others"
            translator.list_as_untranslated("init_param", reason)
            weights = None
        _put_pretrained(translator, translator.path.parent)
    else:
        comment = "the network and its tokens" if weights else "the network and its tokens, with random weights"
        translator.put("model.pretrained", translator.path, comment)

    translator.put("model.init_from", weights)
    # This option runs code that comes with the model, so only the user may turn it on. It is never translated.
    if translator.peek("trust_remote_code"):
        translator.explain("trust_remote_code", "if you trust its model.py, set model.trust_remote_code yourself")


def _network_options(translator: Translator) -> dict[str, Any]:
    """Returns the options that describe the network, as opposed to its training."""
    return {option: value for option, value in translator.options.items() if is_model_key(option)}


def _describes_a_network(translator: Translator) -> bool:
    """Returns whether the config spells out a network. In one that does not, `model` names a model to fine-tune."""
    return "model_conf" in translator.config or any(name.endswith("encoder") for name in translator.config)


def _lies_beside_weights(config_path: Path) -> bool:
    """Returns whether the config is that of a model's folder."""
    return config_path.name == "config.yaml" and bool(find_pickle(config_path.parent))


def _translate_named_model(translator: Translator) -> None:
    """Translates a config whose `model` is a hub id or a folder. Any other network options override that model's."""
    name = translator.config.get("model")
    if name is None:
        raise UserError(f'{translator.path}: this has no "model" key. Name the model with --pretrained.')
    pretrained = model_source(str(name), translator.path.parent)
    options = _network_options(translator)
    changes = {option: value for option, value in options.items() if option != "model" and value is not None}
    translator.put("model.config", changes)
    _put_pretrained(translator, pretrained)


def _put_pretrained(translator: Translator, pretrained: Path | str) -> None:
    """Sets the pretrained model, and for a hub id also its hub. FunASR's default hub is ModelScope."""
    translator.put("model.pretrained", pretrained, _WHOLE_MODEL_COMMENT)
    if isinstance(pretrained, str):  # a hub id; a local model is a `Path`
        hub = "hf" if translator.take("hub", str) in ("hf", "huggingface") else "ms"
        translator.put("model.hub", hub, "it is downloaded")


def translate_overruled_options(translator: Translator) -> None:
    """Handles the options that FunASR counts as the network's, but that a job decides by its own keys."""
    options = translator.options
    if options.get("llm_conf.activation_checkpoint") or options.get("audio_encoder_conf.activation_checkpoint"):
        translator.put("train.gradient_checkpointing", True)
    for option, reason in _OVERRULED_OPTIONS.items():
        if options.get(option):
            translator.list_as_untranslated(option, reason)


def translate_tensor_patterns(translator: Translator) -> None:
    """Translates which tensors are loaded and under what names, which are frozen, and which are not saved."""
    if "model.init_from" in translator.keys:
        translator.put("model.init_exclude", _take_patterns(translator, "excludes"), _PATTERN_COMMENT)
        translator.put("model.init_rename", _take_renames(translator))
    else:
        for option in ("excludes", "scope_map"):
            translator.explain(option, "it applies to model.init_from, and there is none")
    # FunASR matches `freeze_param` at dots, as a job does, so this key needs no `_PATTERN_COMMENT`.
    translator.put("model.freeze", _take_patterns(translator, "freeze_param"))
    unsaved = _take_patterns(translator, "train_conf.effective_save_name_excludes")
    translator.put("checkpoint.exclude", unsaved, _PATTERN_COMMENT)


def _take_prefixes(translator: Translator, option: str) -> list[str]:
    """Takes a list of tensor-name prefixes, or one string with commas. Returns them without their outer dots.

    FunASR writes the empty prefix as "None".
    """
    value = translator.take(option, str | list[str | None], [])
    items = value.split(",") if isinstance(value, str) else value
    prefixes = [str(item).strip().strip(".") for item in items]
    return ["" if prefix.lower() == "none" else prefix for prefix in prefixes]


def _take_patterns(translator: Translator, option: str) -> list[str]:
    """Takes prefixes of tensor names, and returns them as a job's patterns, which omit DDP's "module." prefix."""
    return [prefix.removeprefix("module.") for prefix in _take_prefixes(translator, option) if prefix]


def _take_renames(translator: Translator) -> dict[str, str]:
    """Takes `scope_map`, a flat list such as `[old1, new1, old2, new2]`, and returns `{old1: new1, old2: new2}`."""
    prefixes = _take_prefixes(translator, "scope_map")
    if len(prefixes) % 2 != 0:
        raise UserError(f"{translator.path}: scope_map should hold pairs of an old and a new prefix.")
    pairs = zip(prefixes[::2], prefixes[1::2], strict=True)
    # DDP's "module." is removed when weights are loaded, so that pair needs no entry.
    return {old: new for old, new in pairs if (old, new) != ("module", "")}


def translate_lora(translator: Translator) -> None:
    """Translates the LoRA settings of a language model. What the config omits gets FunASR's default."""
    if get(translator.config, "llm_conf.use_lora"):
        lora_options = get(translator.config, "llm_conf.lora_conf", {})
        lora = {
            "rank": get(lora_options, "r", 16),
            "alpha": get(lora_options, "lora_alpha", 32),
            "dropout": get(lora_options, "lora_dropout", 0.05),
            "layers": get(lora_options, "target_modules", ["q_proj", "v_proj"]),
        }
        translator.put("model.lora", lora)
    if translator.peek("lora_only"):
        translator.explain("lora_only", "name the other parts in model.freeze")

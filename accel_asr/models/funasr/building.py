"""Builds FunASR's own tokenizer and model from a config.

A config may come from a stranger. So every key that would make FunASR download a model, unpickle a file or run code
is overridden or refused here. `place` names the config in error messages.

In a config, a key such as `encoder` names a class, and `encoder_conf` holds that class's arguments. The keys that start
with `audio_`, `llm` and `ctc_decoder` are those of Fun-ASR-Nano, which feeds speech to a language model.
"""

import copy
from typing import Any

from accel_asr.errors import UserError
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr import funasr_private, library
from accel_asr.models.funasr.config import Config
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.utils.text import format_list

# These config keys always get these values, because the job's own keys and checks decide the same things.
OVERRIDDEN_KEYS = {
    "ctc_conf.ignore_nan_grad": False,  # rows that CTC cannot align are left out beforehand, and counted
    "llm_conf.llm_dtype": "fp32",  # see train.precision
    "llm_conf.use_lora": False,  # see model.lora
    "llm_conf.activation_checkpoint": False,  # see train.gradient_checkpointing
    "audio_encoder_conf.activation_checkpoint": False,
    "ctc_decoder_conf.init_param_path": None,  # FunASR would unpickle this file of weights
}

_SUPPORTED_TOKENIZERS = ("CharTokenizer", "SentencepiecesTokenizer", "HuggingfaceTokenizer")
# For each config key that names a class, the role under which FunASR registers that class.
_ROLE_BY_KEY = {
    "encoder": "encoder",
    "decoder": "decoder",
    "predictor": "predictor",
    "specaug": "specaug",
    "normalize": "normalize",
    "audio_encoder": "encoder",
    "audio_adaptor": "adaptor",
}


def build_tokenizer(config: Config, place: str) -> Any:
    """Returns FunASR's tokenizer. The files that the config names must exist during the call."""
    name = config.get("tokenizer")
    if name not in _SUPPORTED_TOKENIZERS:
        supported = format_list(_SUPPORTED_TOKENIZERS)
        raise UserError(f'{place}: the tokenizer is "{name}", but those that are supported are {supported}.')
    if name == "HuggingfaceTokenizer":
        from transformers import AutoTokenizer

        _check_loads_without_code(AutoTokenizer, config_utils.get(config, "tokenizer_conf.init_param_path"), place)
    with library.report_build_errors("tokenizer", place), transformers_silenced():
        tokenizer_class = library.find_class("tokenizer", name, place)
        return tokenizer_class(**config_utils.get(config, "tokenizer_conf", {}))


def build_funasr_model(config: Config, tokenizer: Any, input_size: int, place: str) -> Any:
    """Returns FunASR's model with random weights. `input_size` is the width of the features."""
    _refuse_unsupported_keys(config, place)
    config = copy.deepcopy(config)
    for key, role in _ROLE_BY_KEY.items():
        if config.get(key) is not None:
            library.find_class(role, config[key], place)  # for a wrong name, this gives a better message than FunASR
            config.setdefault(f"{key}_conf", {})  # FunASR unpacks it with **, which fails on its default, None
    for key, value in OVERRIDDEN_KEYS.items():
        config_utils.put(config, key, value)
    config_utils.drop(config, "llm_conf.load_kwargs.trust_remote_code")
    has_llm = config.get("audio_adaptor") is not None
    if has_llm:
        from transformers import AutoConfig

        _check_loads_without_code(AutoConfig, config_utils.get(config, "llm_conf.init_param_path"), place)

    # As in FunASR's AutoModel, the model's class gets `model_conf` and the whole config as its arguments.
    arguments = {
        **config_utils.get(config, "model_conf", {}),
        **config,
        "vocab_size": _count_tokens(tokenizer),
        "input_size": input_size,
    }
    with library.report_build_errors("model", place), transformers_silenced():
        return library.find_class("model", config["model"], place)(**arguments)


def _refuse_unsupported_keys(config: Config, place: str) -> None:
    if config_utils.get(config, "audio_encoder_conf.hub") == "ms":  # ModelScope
        raise UserError(f"{place}: audio_encoder_conf.hub would download the encoder. Describe it in the config.")
    for key in ("encoder_conf.lora_list", "decoder_conf.lora_list"):
        if config_utils.get(config, key):
            raise UserError(f"{place}: {key} is not supported. Remove it, and set model.lora in the job.")


def _check_loads_without_code(auto_class: Any, llm_folder: str | None, place: str) -> None:
    """Raises `UserError` if one of transformers' Auto classes needs custom code to load the language model's folder.

    FunASR does not pass `trust_remote_code=False`, so transformers would offer the user to run that code.
    """
    if llm_folder is None:
        raise UserError(f"{place}: llm_conf and tokenizer_conf each need an init_param_path, the LM's folder.")
    with library.report_build_errors("language model", place), transformers_silenced():
        auto_class.from_pretrained(llm_folder, trust_remote_code=False)


def _count_tokens(tokenizer: Any) -> int:
    """Returns the size of the vocabulary, which each of the three supported tokenizers gives in its own way."""
    if funasr_private.find_sentencepiece(tokenizer) is not None:
        return tokenizer.get_vocab_size()  # SentencepiecesTokenizer
    if hasattr(tokenizer, "token_list"):
        return len(tokenizer.token_list)  # CharTokenizer
    return len(tokenizer)  # HuggingfaceTokenizer

"""From a config to FunASR's tokenizer and model. Whatever it says, nothing is downloaded, unpickled or run."""

import copy
from typing import Any

from accel_asr.errors import UserError
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr import library
from accel_asr.models.funasr.architectures.base import Architecture
from accel_asr.models.funasr.architectures.conformer import Conformer
from accel_asr.models.funasr.architectures.nano import Nano
from accel_asr.models.funasr.architectures.paraformer import Paraformer
from accel_asr.models.funasr.architectures.sensevoice import SenseVoice
from accel_asr.models.funasr.origin import SEACO
from accel_asr.models.pretrained.source import transformers_silenced
from accel_asr.utils.text import format_list

ARCHITECTURES: dict[str, type[Architecture]] = {
    "Paraformer": Paraformer,
    "SenseVoiceSmall": SenseVoice,
    "FunASRNano": Nano,
    **dict.fromkeys(["Conformer", "Transformer", "Branchformer", "EBranchformer", "SANM"], Conformer),
}

_TOKENIZERS = ("CharTokenizer", "SentencepiecesTokenizer", "HuggingfaceTokenizer")
_PARTS = {name: name for name in ("encoder", "decoder", "predictor", "specaug", "normalize")}
_PARTS |= {"audio_encoder": "encoder", "audio_adaptor": "adaptor"}
# What the job decides in the config's place.
OVERRIDDEN = {
    "ctc_conf.ignore_nan_grad": False,  # rows that CTC cannot align are left out beforehand, and counted
    "llm_conf.llm_dtype": "fp32",
    "llm_conf.use_lora": False,
    "llm_conf.activation_checkpoint": False,
    "audio_encoder_conf.activation_checkpoint": False,
    "ctc_decoder_conf.init_param_path": None,
}


def architecture_of(config: configs.Config, place: str) -> type[Architecture]:
    if config.get("model") is None:
        raise UserError(f'{place}: this has no "model" key, such as "model: Paraformer".')
    if config["model"] == "SeacoParaformer":
        raise UserError(f"{place}: this {SEACO}")
    kind = library.registered("model", config["model"], place)
    # FunASR's own variants take other inputs. A user's subclass is taken at its word.
    own = next(one for one in kind.__mro__ if one.__module__.startswith(("funasr.", "torch.")))
    for name in (own.__name__, config["model"]):
        if name in ARCHITECTURES:
            return ARCHITECTURES[name]
    raise UserError(
        f"{place}: the model is {config['model']}, but those that train are {format_list(ARCHITECTURES, 12)}."
    )


def _refuse_the_llms_code(folder: str | None, kind: Any, place: str) -> None:
    """FunASR leaves it to transformers, which would offer to run it."""
    if folder is None:
        raise UserError(f"{place}: llm_conf and tokenizer_conf each need an init_param_path, the LM's folder.")
    with library.building("language model", place), transformers_silenced():
        kind.from_pretrained(folder, trust_remote_code=False)


def build_tokenizer(config: configs.Config, place: str) -> Any:
    if (name := config.get("tokenizer")) not in _TOKENIZERS:
        raise UserError(
            f'{place}: the tokenizer is "{name}", but those that are supported are {format_list(_TOKENIZERS)}.'
        )
    if name == "HuggingfaceTokenizer":
        from transformers import AutoTokenizer

        _refuse_the_llms_code(configs.get(config, "tokenizer_conf.init_param_path"), AutoTokenizer, place)
    with library.building("tokenizer", place), transformers_silenced():
        return library.registered("tokenizer", name, place)(**configs.get(config, "tokenizer_conf", {}))


def build_whole(config: configs.Config, tokenizer: Any, input_size: int, place: str) -> Any:
    """FunASR's model, with its first weights."""
    config = copy.deepcopy(config)
    if configs.get(config, "audio_encoder_conf.hub") == "ms":
        raise UserError(f"{place}: audio_encoder_conf.hub would download the encoder. Describe it in the config.")
    for key in ("encoder_conf.lora_list", "decoder_conf.lora_list"):
        if configs.get(config, key):
            raise UserError(f"{place}: {key} is not supported. Remove it, and set model.lora in the job.")
    for key, table in _PARTS.items():
        if config.get(key) is not None:
            library.registered(table, config[key], place)
            config.setdefault(f"{key}_conf", {})
    for key, value in OVERRIDDEN.items():
        configs.put(config, key, value)
    configs.drop(config, "llm_conf.load_kwargs.trust_remote_code")
    if config.get("audio_adaptor") is not None:
        from transformers import AutoConfig

        _refuse_the_llms_code(configs.get(config, "llm_conf.init_param_path"), AutoConfig, place)
    size = tokenizer.get_vocab_size() if hasattr(tokenizer, "sp") else len(getattr(tokenizer, "token_list", tokenizer))
    arguments = {**configs.get(config, "model_conf", {}), **config, "vocab_size": size, "input_size": input_size}
    with library.building("model", place), transformers_silenced():
        return library.registered("model", config["model"], place)(**arguments)

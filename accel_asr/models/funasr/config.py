"""FunASR's YAML configs, as plain tables with dotted keys."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from accel_asr.errors import UserError
from accel_asr.utils.disk import read_text

MAX_CONFIG_BYTES = 1_000_000
_RESOLVER = re.compile(r"^[^#\n]*\$\{[^}\n]*:", re.MULTILINE)
_NETWORK = re.compile(
    r"(model|encoder|decoder|predictor|ctc|frontend|specaug|normalize|tokenizer|audio_encoder|audio_adaptor|llm"
    r"|ctc_decoder|ctc_tokenizer)(_conf)?|input_size|ctc_weight|ctc_vocab_size|detach_ctc_decoder"
)
_READ_IN_DECODING = ("do_think", "sys_prompt", "ctc_tokenizer", "ctc_tokenizer_conf")
_SIZES = re.compile(r"(blocks|layers?|units|output_size|_dim|kernel_size)$")
_MOST_BLOCKS, _MOST_SIZE = 1000, 65_536

Config = dict[str, Any]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from None
    except RecursionError:
        raise UserError(f"{path}: this is nested too deeply.") from None


def read_config(path: Path) -> Config:
    """With references such as `${model_conf.sos}` filled in."""
    text = read_text(path, "config", MAX_CONFIG_BYTES)
    if found := _RESOLVER.search(text):  # it could copy a secret from the environment into every checkpoint
        line = text.count("\n", 0, found.end()) + 1
        raise UserError(f"{path}:{line}: a ${{...}} may only name another key. Write the value out.")
    try:
        config = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: this is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise UserError(f"{path}: this is not a valid config ({str(error).strip().partition(chr(10))[0]}).") from None
    if not isinstance(config, dict) or not any(value is not None for value in config.values()):
        raise UserError(f'{path}: this is not a config, which has keys such as "model: Paraformer".')
    return json.loads(json.dumps(config, default=str))


def get(config: Mapping[str, Any], dotted: str, default: Any = None) -> Any:
    value: Any = config
    for name in dotted.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return default if value is None else value


def put(config: Config, dotted: str, value: Any) -> None:
    *parents, name = dotted.split(".")
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    config[name] = value


def drop(config: Config, dotted: str) -> None:
    parent, _, name = dotted.rpartition(".")
    if isinstance(table := get(config, parent) if parent else config, dict):
        table.pop(name, None)


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def refuse_absurd_sizes(config: Mapping[str, Any], place: str) -> None:
    for key, value in leaves(config):
        most = _MOST_BLOCKS if key.endswith(("blocks", "layers", "n_layer")) else _MOST_SIZE
        if is_of_the_model(key) and type(value) is int and value > most and _SIZES.search(key):
            raise UserError(f"{place}: {key} should be at most {most:,}, not {value:,}.")


def is_of_the_model(dotted: str) -> bool:
    """Whether a key describes the model, as opposed to its training."""
    first, second = f"{dotted}.".split(".")[:2]
    return bool(_NETWORK.fullmatch(first)) or (first == "dataset_conf" and second in _READ_IN_DECODING)

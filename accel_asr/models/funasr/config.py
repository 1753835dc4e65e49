"""Reads FunASR's YAML configs into nested dicts, and accesses their values by dotted keys such as `encoder_conf.x`.

A config describes both a model and FunASR's way of training it. Only the keys that describe the model, its *model
keys*, are used, because this project's job file describes the training. A key such as `encoder` names a class, and
`encoder_conf` holds that class's arguments.

Other modules import this one as `config_utils`, since `config` is their name for the dict.
"""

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

Config = dict[str, Any]

MAX_CONFIG_BYTES = 1_000_000

# A call of an OmegaConf resolver, such as ${oc.env:HOME}, outside a comment.
_RESOLVER_CALL = re.compile(r"^[^#\n]*\$\{[^}\n]*:", re.MULTILINE)
# Matches "encoder", "encoder_conf" and "input_size", but not "optim" or "train_conf".
_TOP_LEVEL_MODEL_KEY = re.compile(
    r"(model|encoder|decoder|predictor|ctc|frontend|specaug|normalize|tokenizer|audio_encoder|audio_adaptor|llm"
    r"|ctc_decoder|ctc_tokenizer)(_conf)?|input_size|ctc_weight|ctc_vocab_size|detach_ctc_decoder"
)
# These keys of `dataset_conf` count as model keys, because FunASR also reads them when it decodes.
_DATASET_MODEL_KEYS = ("do_think", "sys_prompt", "ctc_tokenizer", "ctc_tokenizer_conf")

# The keys that set a model's size are known by their endings, as in "num_blocks" and "linear_units". Some count layers
# (depth), and the rest are widths. The two limits are arbitrary, and lie far above any published model.
_SIZE_KEY = re.compile(r"(blocks|layers?|units|output_size|_dim|kernel_size)$")
_DEPTH_KEY_ENDINGS = ("blocks", "layers", "n_layer")
_MAX_DEPTH = 1000
_MAX_WIDTH = 65_536


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file, or raises a `UserError` that names the faulty line."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from None
    except RecursionError:
        raise UserError(f"{path}: this is nested too deeply.") from None


def read_config(path: Path) -> Config:
    """Returns a YAML config as plain JSON values, with references such as `${model_conf.sos}` filled in."""
    text = read_text(path, "config", MAX_CONFIG_BYTES)
    # A resolver could copy a secret from the environment into the config, and so into every checkpoint.
    if resolver_call := _RESOLVER_CALL.search(text):
        line = text.count("\n", 0, resolver_call.end()) + 1
        raise UserError(f"{path}:{line}: a ${{...}} may only name another key. Write the value out.")
    try:
        config = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: this is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{path}: this is not a valid config ({cause}).") from None
    # OmegaConf reads a file of plain text as one key whose value is None, so that is no config either.
    if not isinstance(config, dict) or all(value is None for value in config.values()):
        raise UserError(f'{path}: this is not a config, which has keys such as "model: Paraformer".')
    # Checkpoints store the config as JSON. This round trip gives a new run the same values as a resumed one.
    return json.loads(json.dumps(config, default=str))


def get(config: Mapping[str, Any], dotted_key: str, default: Any = None) -> Any:
    """Returns the value of a dotted key, or `default` if it is missing or null."""
    value: Any = config
    for name in dotted_key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return default if value is None else value


def put(config: Config, dotted_key: str, value: Any) -> None:
    """Sets a dotted key in place, and creates the dicts on its way."""
    *parents, name = dotted_key.split(".")
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    config[name] = value


def drop(config: Config, dotted_key: str) -> None:
    """Removes a dotted key in place, if it is there."""
    parent, _, name = dotted_key.rpartition(".")
    table = get(config, parent) if parent else config
    if isinstance(table, dict):
        table.pop(name, None)


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of every entry that is not itself a dict."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def is_model_key(dotted_key: str) -> bool:
    """Returns whether the key is a model key, as opposed to one that describes training."""
    section, _, rest = dotted_key.partition(".")
    if section == "dataset_conf":
        return rest.partition(".")[0] in _DATASET_MODEL_KEYS
    return bool(_TOP_LEVEL_MODEL_KEY.fullmatch(section))


def check_size_limits(config: Mapping[str, Any], place: str) -> None:
    """Raises `UserError` for a depth or a width so large that building the model would exhaust the memory."""
    for key, value in leaves(config):
        if is_model_key(key) and type(value) is int and _SIZE_KEY.search(key):
            limit = _MAX_DEPTH if key.endswith(_DEPTH_KEY_ENDINGS) else _MAX_WIDTH
            if value > limit:
                raise UserError(f"{place}: {key} should be at most {limit:,}, not {value:,}.")

"""Finds the config, the weights and the other files of the FunASR model that `model.pretrained` names.

That key names a model's folder, a repository on ModelScope or Hugging Face, or a YAML config alone, which gives random
weights. A published folder also has `configuration.json`, which lists its files by the config keys that they belong to.
An example is `frontend_conf.cmvn_file` for `am.mvn`. ModelScope, `ms`, is the hub on which FunASR publishes its models.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_asr.errors import UserError, first_line, import_extra
from accel_asr.job.values import absolute
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr import funasr_private
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.files import FILE_KEYS
from accel_asr.models.pretrained.source import Source

logger = logging.getLogger(__name__)

CONFIG_SUFFIXES = (".yaml", ".yml")
# The end of the message that refuses SeACo-Paraformer, a variant that favours given hotwords. Its name goes before it.
SEACO_REFUSAL = (
    "is the SeACo variant, which trains only its hotword parts. Take the plain Paraformer: "
    'model.pretrained = "iic/speech_paraformer-large_asr_nat-zh-cn-16k-common-vocab8404-pytorch", model.hub = "ms".'
)

_SETTING = "model.pretrained"  # the job key that error messages name
_SKIPPED_DOWNLOADS = ["example/*", "fig/*", "image/*", "*.onnx"]  # demo audio, pictures and exports
_WEIGHTS_KEY = "init_param"  # the key under which configuration.json names the weights file


@dataclass(frozen=True)
class Origin:
    """A FunASR model on the local disk."""

    config_path: Path
    config: Config  # only the keys that describe the model, with the job's changes
    weights_path: Path | None  # None if the model starts from random weights
    identity: dict[str, str]  # the model's `name` and, if it is from Hugging Face, its `revision`
    listed_files: Mapping[str, str]  # the file names in configuration.json, by config key
    is_download: bool

    @classmethod
    def open(cls, name: Path | str, hub: str | None = None, changes: Mapping[str, Any] | None = None) -> "Origin":
        """Returns the model at a path, or downloads it from `hub` if `name` is a string.

        `changes` is the job's `model.config`, which overrides the config.
        """
        changes = changes or {}
        is_download = isinstance(name, str)
        if isinstance(name, str):
            path, identity = _download(name, hub)
        else:
            path = name
            identity = {"name": name.name}
        if not path.exists():
            raise UserError(f"{_SETTING}: {path} does not exist.")

        listed_files = _read_listed_files(path) if path.is_dir() else {}
        config_path = _find_config(path, listed_files)
        weights_path = _find_weights(path, listed_files, config_path, is_download) if path.is_dir() else None
        logger.debug("The FunASR config is %s, and the weights are %s", config_path, weights_path or "random")
        config = _select_model_keys(config_utils.read_config(config_path), changes)
        changed_keys = dict(config_utils.leaves(changes))  # a file that the job names replaces the listed one
        listed_files = {key: file for key, file in listed_files.items() if key not in changed_keys}
        return cls(config_path, config, weights_path, identity, listed_files, is_download)

    def find_file(self, key: str) -> Path | None:
        """Returns the file or folder for one of `FILE_KEYS`, or None if the model has none.

        Raises `UserError` if the model names one that does not exist.
        """
        value = config_utils.get(self.config, key)
        if value is not None and not isinstance(value, str):
            return None  # the config holds the content itself, such as a list of tokens
        candidates = self._list_candidates(key, value)
        for candidate in candidates:
            if candidate.exists():
                return candidate
        # The file must exist if the config or configuration.json names it. A default name is only a guess.
        if candidates and (value or self.listed_files):
            raise UserError(f"{self.config_path}: {key} is {candidates[0]}, which does not exist.")
        return None

    def _list_candidates(self, key: str, value: str | None) -> list[Path]:
        """Returns the paths at which to look for a file, in order. As in FunASR, configuration.json comes first."""
        folder = self.config_path.parent
        candidates = []
        if key in self.listed_files:
            candidates.append(folder / self.listed_files[key])
        if value:
            path = value.replace("\\", "/")  # the config may have been written on Windows
            from_current_folder = absolute(path, Path.cwd())
            # The last candidate is for a config that was moved, together with its files, after it was written.
            candidates += [absolute(path, folder), from_current_folder, folder / from_current_folder.name]
        elif not self.listed_files and FILE_KEYS[key].is_needed_by(self.config):
            # Usual names are guessed only if there is no configuration.json that lists the model's files.
            candidates += [folder / name for name in FILE_KEYS[key].default_names]
        if self.is_download:  # a downloaded config must not be able to pull the user's own files into a checkpoint
            candidates = [path for path in candidates if path.is_relative_to(folder) and ".." not in path.parts]
        return candidates


def _read_listed_files(folder: Path) -> dict[str, str]:
    """Returns the file names in the folder's configuration.json, by their dotted config keys."""
    path = folder / "configuration.json"
    if not path.is_file():
        return {}
    content = config_utils.read_json(path)
    listing = content.get("file_path_metas") if isinstance(content, dict) else None
    if not isinstance(listing, dict):
        return {}
    # Some published models list files that they do not have. FunASR ignores such entries, and so does this. The entry
    # for the weights is always kept, so that `_find_weights` reports a missing file in place of starting at random.
    return {
        key: name
        for key, name in config_utils.leaves(listing)
        if isinstance(name, str) and (key == _WEIGHTS_KEY or (folder / name).exists())
    }


def _find_config(path: Path, listed_files: Mapping[str, str]) -> Path:
    """Returns `path` if it is a YAML file, or the config inside it if it is a folder."""
    if path.is_file() and path.suffix.lower() not in CONFIG_SUFFIXES:
        raise UserError(f"{_SETTING}: {path} is not a folder or a YAML config. Weights alone go in model.init_from.")
    config_path = path / listed_files.get("config", "config.yaml") if path.is_dir() else path
    if not config_path.is_file():
        message = f"{_SETTING}: {path} has no {config_path.name}."
        if (path / "job.toml").exists():
            message += " For a run of accel-asr, export it or use model.init_from."
        raise UserError(message)
    return config_path


def _find_weights(folder: Path, listed_files: Mapping[str, str], config_path: Path, is_download: bool) -> Path | None:
    """Returns the folder's weights file. It returns None only for a local folder that names no weights.

    A download, or a folder whose configuration.json names a weights file, must have that file.
    """
    path = folder / listed_files.get(_WEIGHTS_KEY, "model.pt")
    if path.is_file():
        return path
    if _WEIGHTS_KEY in listed_files or is_download:
        raise UserError(f"{_SETTING}: {path} does not exist. For random weights, name {config_path} itself.")
    return None


def _select_model_keys(config: Config, changes: Mapping[str, Any]) -> Config:
    """Returns the keys of the config that describe the model, with the job's changes applied."""
    model_config: Config = {}
    for key, value in config_utils.leaves(config):
        if config_utils.is_model_key(key):
            config_utils.put(model_config, key, value)
    for key, value in config_utils.leaves(changes):
        if not config_utils.is_model_key(key):
            raise UserError(f"model.config: {key} is not a key of the network. Training is set in the job itself.")
        config_utils.put(model_config, key, value)
    return model_config


def _download(name: str, hub: str | None) -> tuple[Path, dict[str, str]]:
    """Downloads `repository` or `repository@revision`. Returns its folder, and the model's name and revision."""
    short_name, at_sign, revision = name.partition("@")
    repository = funasr_private.expand_model_name(short_name, hub)
    if "seaco" in repository.lower():  # its config would be refused anyway, but only after a large download
        raise UserError(f"{_SETTING}: {name} {SEACO_REFUSAL}")
    if hub is None:
        raise UserError(f'{_SETTING}: {name} does not exist. To download it, set model.hub = "ms" or "hf".')
    if hub == "hf":
        # None sets no filter, so every file but the skipped ones is downloaded.
        folder = Source(f"{repository}{at_sign}{revision}", _SETTING).snapshot(None, _SKIPPED_DOWNLOADS)
        return folder, {"name": repository, "revision": folder.name}  # the cache names a snapshot after its commit
    return download_from_modelscope(repository, revision or "master"), {"name": repository}


def download_from_modelscope(repository: str, revision: str) -> Path:
    """Downloads a repository from ModelScope, unless it is cached, and returns its folder."""
    modelscope = import_extra("modelscope", "funasr")
    try:
        return Path(modelscope.snapshot_download(repository, revision=revision))
    except Exception as error:  # ModelScope's errors have no common base class
        logger.debug("The download from ModelScope failed", exc_info=True)
        raise UserError(
            f"{_SETTING}: {repository} could not be downloaded from ModelScope: {first_line(error).rstrip('.')}. "
            "If the download broke off, run the command again to continue it."
        ) from None

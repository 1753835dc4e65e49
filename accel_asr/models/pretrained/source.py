"""Reads a pretrained transformers model from the Hugging Face hub or from a local folder.

No code that comes with a model is ever run, and a pickle is read only if the user allows it.
"""

import contextlib
import glob
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from accel_asr.errors import RunError, UserError, download_error, first_line, is_out_of_memory
from accel_asr.models.pretrained import granite_features
from accel_asr.models.registry import ADAPTER_CONFIG, family_of_model_type, refuse_nemo_file
from accel_asr.models.weights.files import INDEX_SUFFIX, PICKLE, SAFETENSORS, indexed_files, shard_names, weight_files
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.models.weights.pickles import read_pickle
from accel_asr.models.weights.streaming import open_tensors

logger = logging.getLogger(__name__)

# The patterns of a model's small files: its config, its tokenizer and its feature extractor.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_SUBFOLDERS = ["*/*"]  # never downloaded, since a model is read only from the top of its repository
# What transformers raises for a missing or damaged file.
_READING_ERRORS = (OSError, ValueError, KeyError, TypeError, ImportError, RuntimeError)


@contextlib.contextmanager
def transformers_silenced() -> Iterator[None]:
    """Turns off transformers' warnings and progress bars. They report at length on things that this package checks."""
    verbosity = transformers.logging.get_verbosity()
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_progress_bars:
            transformers.logging.enable_progress_bar()


@dataclass(frozen=True)
class Source:
    """Where a pretrained model is. Its methods raise `UserError` with the setting that named the model."""

    name: Path | str  # a `Path` is a local folder, and a `str` is a hub id with an optional @revision
    setting: str  # where the user gave it, such as "model.pretrained"

    def __str__(self) -> str:
        return f"{self.setting}: {self.name}"

    def wrong_family_error(self, model_type: str, expected: str) -> UserError:
        """Returns the error for a model that is not what the job's family takes, which `expected` describes."""
        family = family_of_model_type(model_type)
        hint = f' Try model.family = "{family}".' if family else ""
        return UserError(f"{self} is a {model_type} model, not {expected}.{hint}")

    def folder(self) -> Path:
        """Returns a folder that has the model's small files, but perhaps not its weights.

        For a hub id, it downloads those files, and returns the folder in the hub's cache. That folder is named after
        the revision's commit hash.
        """
        refuse_nemo_file(self.name, self.setting)
        if isinstance(self.name, str):
            folder = self.snapshot(_SMALL_FILES, _SUBFOLDERS, hide_progress=True)
            self._refuse_adapter(folder)
            return folder
        if not self.name.exists():
            raise UserError(f"{self} does not exist.")
        self._refuse_adapter(self.name)
        if not (self.name / "config.json").is_file():
            is_run = (self.name / "job.toml").exists()
            hint = " For a run of accel-asr, export it or use model.init_from." if is_run else ""
            raise UserError(f"{self} has no config.json.{hint}")
        return self.name

    def _refuse_adapter(self, folder: Path) -> None:
        """transformers would load an adapter on top of the weights. Without it, the model computes something else."""
        if (folder / ADAPTER_CONFIG).is_file():
            raise UserError(
                f"{self} has a peft adapter ({ADAPTER_CONFIG}), which is not read. "
                "Give a model into which it is merged, by `export --format hf` or by peft's merge_and_unload."
            )

    def snapshot(self, patterns: list[str] | None, ignored: list[str], hide_progress: bool = False) -> Path:
        """Downloads the hub's files that the cache lacks, and returns their folder in the cache.

        It takes the files that match `patterns` (all, if that is None) and do not match `ignored`. Callers hide the
        progress bar if the files are small or already cached.
        """
        repository, _, revision = str(self.name).partition("@")
        logger.debug("Fetching %s of %s from the hub or its cache.", patterns or "all files", self.name)
        try:
            with transformers_silenced() if hide_progress else contextlib.nullcontext():
                folder = huggingface_hub.snapshot_download(
                    repository, revision=revision or None, allow_patterns=patterns, ignore_patterns=ignored
                )
        except GatedRepoError:
            raise UserError(f"{self} is gated. Accept its terms on the hub, then run: hf auth login") from None
        except RevisionNotFoundError:
            raise UserError(f'{self}: the hub has no revision "{revision}" of it.') from None
        except (RepositoryNotFoundError, HFValidationError, FileNotFoundError) as error:
            cause = first_line(error)
            raise UserError(f"{self} does not exist as a folder, and could not be had from the hub: {cause}") from None
        except Exception as error:  # the hub's transports raise errors that have no common base class
            raise download_error(self, error) from None
        return Path(folder)

    def has_safetensors(self) -> bool:
        """Returns whether the local folder or the hub's cache has safetensors weights. Nothing is downloaded."""
        return self._has_local_file(SAFETENSORS) or self._has_local_file(SAFETENSORS + INDEX_SUFFIX)

    def _has_local_file(self, file_name: str) -> bool:
        if isinstance(self.name, Path):
            return (self.name / file_name).is_file()
        repository, _, revision = self.name.partition("@")
        try:
            cached_path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision or None)
        except HFValidationError:
            return False
        return isinstance(cached_path, str)

    @contextlib.contextmanager
    def reading(self, subject: str) -> Iterator[None]:
        """Silences transformers, and turns its errors into a `UserError` that says that `subject` is unreadable."""
        try:
            with transformers_silenced():
                yield
        except _READING_ERRORS as error:
            if is_out_of_memory(error):
                raise
            logger.debug("Reading the %s of %s failed.", subject, self.name, exc_info=True)
            raise UserError(f"{self}: cannot read its {subject}: {first_line(error)}") from None

    # The next three methods take the folder that `self.folder()` returned.

    def read_config(self, folder: Path) -> Any:
        return self._read(folder, transformers.AutoConfig, "config.json")

    def read_tokenizer(self, folder: Path) -> Any:
        return self._read(folder, transformers.AutoTokenizer, "tokenizer")

    def read_feature_extractor(self, folder: Path) -> Any:
        with self.reading("preprocessor_config.json"):
            return load_feature_extractor(folder)

    def _read(self, folder: Path, auto_class: Any, subject: str) -> Any:
        with self.reading(subject):
            return auto_class.from_pretrained(folder, trust_remote_code=False)

    def open_weights(self, allow_pickle: bool) -> LazyTensors:
        """Downloads the weight files if need be, and returns their tensors unread, under their names in those files."""
        if files := self._fetch_weights(SAFETENSORS):
            return self._open_safetensors(files)
        if not allow_pickle:
            raise UserError(
                f"{self} has no {SAFETENSORS}, and no {SAFETENSORS}{INDEX_SUFFIX}. If it has a {PICKLE} that you "
                "trust, set model.allow_pickle = true, which reads only the tensors of that pickle."
            )
        files = self._fetch_weights(PICKLE)
        if not files:
            raise UserError(f"{self} has no weights: no {SAFETENSORS}, no {PICKLE}, and no index of their shards.")
        with self._naming_unreadable_weights():
            return LazyTensors.of({name: tensor for file in files for name, tensor in read_pickle(file).items()})

    def open_extra_weights(self, file_name: str) -> LazyTensors:
        """Returns the tensors of a further safetensors file of the model, such as a language adapter."""
        files = self._fetch_weights(file_name)
        if not files:
            raise UserError(f"{self} has no {file_name}.")
        return self._open_safetensors(files)

    def _open_safetensors(self, files: list[Path]) -> LazyTensors:
        with self._naming_unreadable_weights():
            return open_tensors(files)

    @contextlib.contextmanager
    def _naming_unreadable_weights(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self}: cannot read its weights: {error}") from None

    def _fetch_weights(self, file_name: str) -> list[Path]:
        """Returns the model's file of that name, or all the shards in that file's index, or else an empty list."""
        if isinstance(self.name, Path):
            return weight_files(self.folder(), file_name)
        folder = self.snapshot([*_SMALL_FILES, file_name], _SUBFOLDERS, hide_progress=self.has_safetensors())
        if (folder / file_name).is_file():  # transformers too prefers the single file if a repository has both
            return [folder / file_name]
        index = folder / f"{file_name}{INDEX_SUFFIX}"
        if not index.is_file():
            return []
        # The shards are fetched at the index's commit, which is the folder's name, so that they belong to that index.
        repository = self.name.partition("@")[0]
        same_revision = Source(f"{repository}@{folder.name}", self.setting)
        shards = shard_names(index)
        is_cached = all((folder / shard).is_file() for shard in shards)
        same_revision.snapshot([glob.escape(shard) for shard in shards], [], hide_progress=is_cached)
        return indexed_files(index)  # raises if the repository itself lacks a shard


def load_feature_extractor(folder: Path) -> Any:
    """Returns the feature extractor that is saved in the folder. It is ours where transformers' needs torchaudio."""
    settings, _ = transformers.FeatureExtractionMixin.get_feature_extractor_dict(folder)
    extractor_class = granite_features.EXTRACTORS.get(settings.get("feature_extractor_type", ""))
    if extractor_class is not None:
        return extractor_class(**settings)
    return transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)


def read_model_type(name: Path | str, setting: str) -> str:
    """Returns the `model_type` in a model's config.json, such as "whisper". The arguments are those of `Source`.

    The installed transformers need not know that type.
    """
    source = Source(name, setting)
    folder = source.folder()
    with source.reading("config.json"):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        return str(settings["model_type"])


def is_refused_by_hub(error: RunError) -> bool:
    """Returns whether the hub answered that it lacks the model or the revision, as opposed to being unreachable."""
    # `Source.snapshot` raises its own error in place of the hub's, which Python keeps as `__context__`.
    return isinstance(error.__context__, RepositoryNotFoundError | RevisionNotFoundError)

"""Reads a pretrained transformers model from the Hugging Face hub or from a local folder.

No code that comes with a model is ever run, and a pickle is read only if the user allows it.
"""

import contextlib
import glob
import logging
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from safetensors import SafetensorError
from torch import Tensor, nn

from accel_asr.errors import RunError, UserError, download_error, first_line, is_out_of_memory
from accel_asr.models.weights.files import INDEX_SUFFIX, PICKLE, SAFETENSORS, indexed_files, shard_names, weight_files
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

# The patterns of a model's small files: its config, its tokenizer and its feature extractor.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_SUBFOLDERS = ["*/*"]  # never downloaded, since a model is read only from the top of its repository
# What transformers raises for a missing or damaged file.
_READING_ERRORS = (
    *(OSError, ValueError, KeyError, TypeError, ImportError, SafetensorError),
    *(RuntimeError, EOFError, pickle.UnpicklingError),  # these three come from a truncated pickle
)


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
class LoadedModel:
    """A transformers model with its pretrained weights."""

    model: Any
    missing: set[str]  # the names of the tensors that the files lack or have in another shape. They are random.

    def pretrained_tensors(self, parts: Mapping[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors of some of the model's modules, without the missing ones.

        `parts` maps a prefix to a module. Each tensor is named by that prefix and its name within the module.
        """
        # `missing` has names within the whole model, which differ from those within a module. So tensors are matched by
        # identity, which `keep_vars` preserves.
        state = self.model.state_dict(keep_vars=True)
        missing_ids = {id(state[name]) for name in self.missing if name in state}
        for prefix, module in parts.items():
            for name, tensor in module.state_dict(keep_vars=True).items():
                if id(tensor) not in missing_ids:
                    yield f"{prefix}.{name}", tensor.detach()


@dataclass(frozen=True)
class Source:
    """Where a pretrained model is. Its methods raise `UserError` with the setting that named the model."""

    name: Path | str  # a `Path` is a local folder, and a `str` is a hub id with an optional @revision
    setting: str  # where the user gave it, such as "model.pretrained"

    def __str__(self) -> str:
        return f"{self.setting}: {self.name}"

    def folder(self) -> Path:
        """Returns a folder that has the model's small files, but perhaps not its weights.

        For a hub id, it downloads those files, and returns the folder in the hub's cache. That folder is named after
        the revision's commit hash.
        """
        if isinstance(self.name, str):
            return self.snapshot(_SMALL_FILES, _SUBFOLDERS, hide_progress=True)
        if not self.name.exists():
            raise UserError(f"{self} does not exist.")
        if not (self.name / "config.json").is_file():
            is_run = (self.name / "job.toml").exists()
            hint = " For a run of accel-asr, export it or use model.init_from." if is_run else ""
            raise UserError(f"{self} has no config.json.{hint}")
        return self.name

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
        return self._read(folder, transformers.AutoFeatureExtractor, "preprocessor_config.json")

    def _read(self, folder: Path, auto_class: Any, subject: str) -> Any:
        with self.reading(subject):
            return auto_class.from_pretrained(folder, trust_remote_code=False)

    def load_model(
        self, auto_class: Any, allow_pickle: bool, may_lack: tuple[str, ...] = (), config: Any = None
    ) -> LoadedModel:
        """Loads the model in fp32 with a transformers class such as `AutoModelForCTC`.

        The files may lack only tensors whose names contain a string of `may_lack`. `config`, if given, replaces the
        model's own config.
        """
        folder, is_safetensors = self._find_weights(allow_pickle)
        logger.debug("Loading the weights of %s from %s, as %s.", self.name, folder, auto_class.__name__)
        # Initialising the missing tensors draws random numbers, which must not shift the run's own.
        with self.reading("weights"), torch.random.fork_rng(devices=[]):
            model, report = auto_class.from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=is_safetensors,
                weights_only=True,
                trust_remote_code=False,
                use_kernels=False,  # by default, transformers may download kernels from the hub and run them
                ignore_mismatched_sizes=True,  # such tensors are treated as missing, and are checked below
                output_loading_info=True,
            )
        missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        required = sorted(name for name in missing if not any(fragment in name for fragment in may_lack))
        if required:
            raise UserError(
                f"{self} lacks weights that fit its config.json, which would stay random: {format_list(required)}."
            )
        return LoadedModel(model, missing)

    def _find_weights(self, allow_pickle: bool) -> tuple[Path, bool]:
        """Returns the folder with the weights, and whether they are safetensors and not a pickle."""
        folder = self._fetch_weights(SAFETENSORS)
        if folder is not None:
            return folder, True
        if not allow_pickle:
            raise UserError(
                f"{self} has no {SAFETENSORS}, and no {SAFETENSORS}{INDEX_SUFFIX}. If it has a {PICKLE} that you "
                "trust, set model.allow_pickle = true, which reads only the tensors of that pickle."
            )
        folder = self._fetch_weights(PICKLE)
        if folder is None:
            raise UserError(f"{self} has no weights: no {SAFETENSORS}, no {PICKLE}, and no index of their shards.")
        return folder, False

    def _fetch_weights(self, file_name: str) -> Path | None:
        """Returns the model's folder once it has that file, or all the shards in that file's index.

        Returns None if the model has neither the file nor its index.
        """
        if isinstance(self.name, Path):
            return self.name if weight_files(self.folder(), file_name) else None
        folder = self.snapshot([*_SMALL_FILES, file_name], _SUBFOLDERS, hide_progress=self.has_safetensors())
        if (folder / file_name).is_file():  # transformers too prefers the single file if a repository has both
            return folder
        index = folder / f"{file_name}{INDEX_SUFFIX}"
        if not index.is_file():
            return None
        # The shards are fetched at the index's commit, which is the folder's name, so that they belong to that index.
        repository = self.name.partition("@")[0]
        same_revision = Source(f"{repository}@{folder.name}", self.setting)
        shards = shard_names(index)
        is_cached = all((folder / shard).is_file() for shard in shards)
        same_revision.snapshot([glob.escape(shard) for shard in shards], [], hide_progress=is_cached)
        indexed_files(index)  # raises if the repository itself lacks a shard
        return folder


def read_model_type(name: Path | str, setting: str) -> str:
    """Returns the `model_type` in a model's config.json, such as "whisper". The arguments are those of `Source`."""
    source = Source(name, setting)
    return source.read_config(source.folder()).model_type


def is_refused_by_hub(error: RunError) -> bool:
    """Returns whether the hub answered that it lacks the model or the revision, as opposed to being unreachable."""
    # `Source.snapshot` raises its own error in place of the hub's, which Python keeps as `__context__`.
    return isinstance(error.__context__, RepositoryNotFoundError | RevisionNotFoundError)

"""Reading a pretrained model from a hub or a folder. No code comes along with it, and no pickle unasked."""

import contextlib
import glob
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from safetensors import SafetensorError

from accel_asr.errors import RunError, UserError, download_error, first_line, is_out_of_memory
from accel_asr.models.weights.files import INDEX_SUFFIX, PICKLE, SAFETENSORS, indexed_files, shard_names, weight_files
from accel_asr.utils.text import format_list

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_READING_ERRORS = (
    *(OSError, ValueError, KeyError, TypeError, ImportError, SafetensorError),
    *(RuntimeError, EOFError, pickle.UnpicklingError),  # of a pickle that is cut short
)


@contextlib.contextmanager
def transformers_silenced() -> Iterator[None]:
    """transformers reports at length on matters that are checked here."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class Source:
    name: Path | str  # a folder, or a hub's id with an optional @revision
    setting: str  # where the user gave it

    def __str__(self) -> str:
        return f"{self.setting}: {self.name}"

    def folder(self) -> Path:
        """With all but the weights. For a hub's model, a folder of the cache that is named after the revision."""
        if isinstance(self.name, Path):
            if not (self.name / "config.json").is_file():
                hint = " For a run of accel-asr, export it or use model.init_from." * (self.name / "job.toml").exists()
                raise UserError(f"{self} {'has no config.json' if self.name.exists() else 'does not exist'}.{hint}")
            return self.name
        return self.snapshot(_DESCRIPTIONS, ["*/*"], is_quick=True)

    def snapshot(self, patterns: list[str] | None, ignored: list[str], is_quick: bool = False) -> Path:
        """Downloads what the cache lacks. A quick download gets no progress bar."""
        repository, _, revision = str(self.name).partition("@")
        try:
            with transformers_silenced() if is_quick else contextlib.nullcontext():
                return Path(
                    huggingface_hub.snapshot_download(
                        repository, revision=revision or None, allow_patterns=patterns, ignore_patterns=ignored
                    )
                )
        except GatedRepoError:
            raise UserError(f"{self} is gated. Accept its terms on the hub, then run: hf auth login") from None
        except RevisionNotFoundError:
            raise UserError(f'{self}: the hub has no revision "{revision}" of it.') from None
        except (RepositoryNotFoundError, HFValidationError, FileNotFoundError) as error:
            cause = first_line(error)
            raise UserError(f"{self} does not exist as a folder, and could not be had from the hub: {cause}") from None
        except Exception as error:  # the errors of the hub's transports have no common base
            raise download_error(self, error) from None

    def _is_at_hand(self, file: str) -> bool:
        """Whether the folder or the hub's cache has the file. Nothing is downloaded."""
        if isinstance(self.name, Path):
            return (self.name / file).is_file()
        repository, _, revision = self.name.partition("@")
        with contextlib.suppress(HFValidationError):
            return isinstance(huggingface_hub.try_to_load_from_cache(repository, file, revision=revision or None), str)
        return False

    def has_safetensors(self) -> bool:
        """As far as is known without a download."""
        return self._is_at_hand(SAFETENSORS) or self._is_at_hand(SAFETENSORS + INDEX_SUFFIX)

    def _folder_with(self, weights: str) -> Path | None:
        """The folder, once it has that file or all the shards of its index. None if the model has neither."""
        if isinstance(self.name, Path):
            return self.name if weight_files(self.folder(), weights) else None
        folder = self.snapshot([*_DESCRIPTIONS, weights], ["*/*"], is_quick=self.has_safetensors())
        index = folder / f"{weights}{INDEX_SUFFIX}"
        if (folder / weights).is_file():  # where a repository has both, transformers takes this too
            return folder
        if not index.is_file():
            return None
        same_revision = Source(f"{self.name.partition('@')[0]}@{folder.name}", self.setting)
        shards = shard_names(index)
        is_cached = all((folder / name).is_file() for name in shards)
        same_revision.snapshot([glob.escape(name) for name in shards], [], is_quick=is_cached)
        indexed_files(index)  # the repository itself may lack one
        return folder

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            with transformers_silenced():
                yield
        except _READING_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise UserError(f"{self}: cannot read its {what}: {first_line(error)}") from None

    def read(self, folder: Path, kind: Any, what: str) -> Any:
        with self.reading(what):
            return kind.from_pretrained(folder, trust_remote_code=False)

    def model(
        self, kind: Any, allow_pickle: bool, may_lack: tuple[str, ...] = (), config: Any = None
    ) -> tuple[Any, set[str]]:
        """In fp32, with the names of the tensors that the files lack. Each of those holds a word of `may_lack`."""
        folder = self._folder_with(SAFETENSORS)
        safe = folder is not None
        if not safe and not allow_pickle:
            raise UserError(
                f"{self} has no {SAFETENSORS}, and no {SAFETENSORS}{INDEX_SUFFIX}. If it has a {PICKLE} that you "
                "trust, set model.allow_pickle = true, which reads only the tensors of that pickle."
            )
        folder = folder or self._folder_with(PICKLE)
        if folder is None:
            raise UserError(f"{self} has no weights: no {SAFETENSORS}, no {PICKLE}, and no index of their shards.")
        with self.reading("weights"), torch.random.fork_rng(devices=[]):
            model, report = kind.from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=safe,
                weights_only=True,
                trust_remote_code=False,
                use_kernels=False,  # by default it may download kernels from the hub and run them
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if needed := sorted(name for name in absent if not any(word in name for word in may_lack)):
            raise UserError(
                f"{self} lacks weights that fit its config.json, which would stay random: {format_list(needed)}."
            )
        return model, absent


def read_model_type(name: Path | str, setting: str) -> str:
    source = Source(name, setting)
    return source.read(source.folder(), transformers.AutoConfig, "config.json").model_type


def is_refused_by_hub(error: RunError) -> bool:
    """Returns whether the hub answered that it lacks the model or the revision, as opposed to being unreachable."""
    return isinstance(error.__context__, RepositoryNotFoundError | RevisionNotFoundError)

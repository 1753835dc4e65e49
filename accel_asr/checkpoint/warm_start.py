"""Starts a new run from another model's weights, as `model.init_from` asks.

The source is a run, a checkpoint, safetensors files or a pickle. `model.init_rename` maps its tensors' names to the
model's, and `model.init_exclude` names the parts that keep their fresh initialisation.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from accel_asr.checkpoint.base import weights_with_base
from accel_asr.checkpoint.folder import Checkpoint, checkpoint_job_file, is_checkpoint
from accel_asr.checkpoint.lookup import find_model
from accel_asr.checkpoint.store import Warn, retry_if_pruned
from accel_asr.checkpoint.weights import match_weights
from accel_asr.errors import UserError
from accel_asr.job import ModelSection
from accel_asr.job.source import JobSource
from accel_asr.models.weights.files import INDEX_SUFFIX, SAFETENSORS, indexed_files, weight_files
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.models.weights.pickles import find_pickle, read_pickle
from accel_asr.models.weights.streaming import open_tensors
from accel_asr.models.weights.tensors import is_adapter, map_stored_names, name_without_lora
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import patterns
from accel_asr.utils.text import format_count, format_list

logger = logging.getLogger(__name__)

_BARE_LORA_MATRIX = re.compile(r"\.lora_[AB]$")  # matches the end of "llm.q_proj.lora_A"
_MAX_LISTED_PARTS = 12


@dataclass(frozen=True)
class _SourceModel:
    """The model that `model.init_from` names, opened for reading."""

    path: Path  # for a run, the checkpoint that was chosen
    tensors: LazyTensors
    assets: Mapping[str, bytes] = field(default_factory=dict)  # only a checkpoint of ours has any


class WarmStart:
    """The weights that a new run starts from, and the source's assets: small files such as its vocabulary."""

    def __init__(self, settings: ModelSection, base: Path | None, warn: Warn) -> None:
        """Opens `settings.init_from`. `base` is the `--base` flag, for a checkpoint that leaves out frozen tensors."""
        assert settings.init_from is not None
        source = _open_source(settings.init_from, base, warn)
        logger.debug("model.init_from: %s holds %d tensors", source.path, len(source.tensors))
        self.source = source.path
        self._settings = settings
        self._assets = source.assets
        self._tensors = source.tensors.rename(_apply_renames(list(source.tensors), settings.init_rename))

    def option_warnings(self, keys: Sequence[str], user_keys: Collection[str]) -> Iterator[str]:
        """Yields a warning for each of these [model] keys that the user set to another value than the source had.

        `keys` are those that change what the weights compute but not their shapes, such as "heads" or "lora.alpha".
        `user_keys` are the keys that the user wrote in the job (the run's settings), such as "model.heads". A key that
        differs only because this job left it at its default raises `UserError` instead: nobody chose that difference.
        """
        if not self._assets:  # the source is no checkpoint of ours, so it has no job to compare with
            return
        folder = self.source.parent if self.source.is_file() else self.source
        source_options = JobSource(checkpoint_job_file(folder)).table["model"]
        job_options = self._settings.model_dump()
        for key in keys:
            *table_names, name = key.split(".")
            old_table = _find_table(source_options, table_names)
            new_table = _find_table(job_options, table_names)
            # A table is None if that job lacks it, as one without LoRA does. There is then nothing to compare.
            if old_table is None or new_table is None or old_table.get(name) == new_table.get(name):
                continue
            fact = f"model.init_from was trained with model.{key} = {old_table.get(name, 'its default')}"
            # Inside a nested TOML table, such as [model.lora], a key that the user left out is None.
            is_set_by_user = new_table.get(name) is not None if table_names else f"model.{key}" in user_keys
            if not is_set_by_user:
                raise UserError(f"{fact}, and this job's default is another. Set that key in the job.")
            yield f"{fact}, and this job has another. Its weights fit, but will compute something else."

    def kept_assets(self, dependent_tensors: Mapping[str, Sequence[str]]) -> dict[str, bytes]:
        """Returns the source's assets that the new run takes over.

        `dependent_tensors` gives, for an asset, the patterns of the tensors that only make sense with it, as an output
        layer does with its vocabulary. If none of those is loaded, the asset is dropped, to be made from the new data.
        """
        loaded_names = [name for name in self._tensors if not _matches_any(self._settings.init_exclude, name)]
        return {
            asset: content
            for asset, content in self._assets.items()
            if asset not in dependent_tensors
            or any(_matches_any(dependent_tensors[asset], name) for name in loaded_names)
        }

    def match(self, model: nn.Module) -> tuple[LazyTensors, str]:
        """Returns the weights to load into the model, and a line that tells the user what is taken and what is not."""
        exclude_patterns = self._settings.init_exclude
        # A tensor can have three names here: in the source, in the model, and in the model's checkpoints. The last,
        # its stored name, differs only for a tied weight, which is stored once under the first of its names.
        stored_name_of = map_stored_names(model)
        # The patterns are matched against the source's names too, so that they can drop a part that the model lacks.
        all_names = {name: name for name in self._tensors} | stored_name_of
        excluded = patterns.select(exclude_patterns, all_names, "model.init_exclude")

        # A source without LoRA can start a model with it: the wrapped layers are renamed, and the adapters are new.
        model_name_of = {name_without_lora(name): name for name in stored_name_of}
        source_name_of = {}  # the tensors to load: from the name in the model to the name in the source
        for source_name in self._tensors:
            name = model_name_of.get(source_name, source_name)
            if stored_name_of.get(name, name) not in excluded:
                source_name_of[name] = source_name
        new_adapters = {name for name in stored_name_of if is_adapter(name) and name not in source_name_of}

        matched = match_weights(
            model,
            self._tensors.rename(source_name_of),
            source=f"model.init_from: {self.source}",
            fresh=excluded | new_adapters,
            hint="Name such parts in model.init_exclude, or map their names with model.init_rename.",
        )
        summary = f"{format_count(len(source_name_of), 'tensor')} from {self.source}"
        if excluded:
            listed = format_list(exclude_patterns, _MAX_LISTED_PARTS)
            summary += f"; not taken, by model.init_exclude: {listed} ({format_count(len(excluded), 'tensor')})"
        return matched, summary


def _open_source(path: Path, base: Path | None, warn: Warn) -> _SourceModel:
    """Opens `model.init_from`, whichever form it has."""
    if pickle_file := find_pickle(path):
        # FunASR saves a LoRA matrix as "x.lora_A". Our models use peft, which calls it "x.lora_A.default.weight".
        tensors = read_pickle(pickle_file)
        renamed = {_BARE_LORA_MATRIX.sub(r"\g<0>.default.weight", name): tensor for name, tensor in tensors.items()}
        return _SourceModel(path, LazyTensors.of(renamed))
    if path.is_file():
        files = indexed_files(path) if path.name.endswith(INDEX_SUFFIX) else [path]
        return _SourceModel(path, open_tensors(files), _read_assets_beside(path))
    # A checkpoint has such weight files too. It is left for the end, where its checksums and assets are read as well.
    if not is_checkpoint(path):
        if files := weight_files(path):
            return _SourceModel(path, open_tensors(files))
        if not RunDir(path).is_run() and any(path.glob("*.safetensors")):
            raise UserError(
                f"model.init_from: {path} has no {SAFETENSORS}, and no {SAFETENSORS}{INDEX_SUFFIX} that "
                "names its shards. Put the index there, or name the one file that holds the weights."
            )
    if not path.exists():
        raise UserError(f"model.init_from: {path} does not exist.")

    # What remains is a checkpoint or a run. A run may still be training, and delete the checkpoint while it is opened.
    def open_checkpoint() -> _SourceModel:
        checkpoint = find_model(path, warn)
        return _SourceModel(checkpoint.path, assets=checkpoint.assets, tensors=weights_with_base(checkpoint, base))

    return retry_if_pruned(RunDir(path), open_checkpoint)


def _read_assets_beside(file: Path) -> dict[str, bytes]:
    """Returns the assets of the checkpoint that the file belongs to, if any.

    A user may name just the weights file of a checkpoint, but those weights mean nothing without its vocabulary.
    """
    if not is_checkpoint(file.parent):
        return {}
    checkpoint = Checkpoint.open(file.parent)
    return checkpoint.verify().assets if file.name in checkpoint.state.checksums else {}


def _find_table(table: Any, names: Sequence[str]) -> Any:
    """Returns the nested table that `names` lead to, or None if one of them is not set."""
    for name in names:
        if not table:
            break
        table = table.get(name)
    return table


def _matches_any(name_patterns: Sequence[str], name: str) -> bool:
    return any(patterns.matches(pattern, name) for pattern in name_patterns)


def _apply_renames(source_names: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Applies `model.init_rename`, and returns a mapping from each new name to the source's.

    `renames` maps old prefixes to new ones. A prefix matches only up to a dot, the longest match wins, and the
    empty prefix matches every name. So {"enc": "encoder"} renames "enc.norm.weight", but not "enc2.norm.weight".
    """
    new_prefix_of = {old.strip("."): new.strip(".") for old, new in renames.items()}
    unused_prefixes = set(new_prefix_of)
    source_name_of: dict[str, str] = {}
    for name in source_names:
        new_name = name
        matching = [prefix for prefix in new_prefix_of if not prefix or f"{name}.".startswith(f"{prefix}.")]
        if matching:
            prefix = max(matching, key=len)
            unused_prefixes.discard(prefix)
            rest = name.removeprefix(prefix).lstrip(".")
            new_name = f"{new_prefix_of[prefix]}.{rest}".strip(".")
        if new_name in source_name_of:
            raise UserError(f"model.init_rename gives both {source_name_of[new_name]} and {name} the name {new_name}.")
        source_name_of[new_name] = name
    if unused_prefixes:
        raise UserError(
            f'model.init_rename: "{min(unused_prefixes)}" starts no name in model.init_from. '
            f"Its parts are {format_list(patterns.parts(source_names), _MAX_LISTED_PARTS)}."
        )
    return source_name_of

"""`model.init_from`: starting a new run from another model's weights."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path

from torch import Tensor, nn

from accel_asr.checkpoint.base import weights_with_base
from accel_asr.checkpoint.folder import Checkpoint, checkpoint_job_file, is_checkpoint
from accel_asr.checkpoint.lookup import find_model
from accel_asr.checkpoint.shards import Renamed, Shards
from accel_asr.checkpoint.store import Warn, retry_if_pruned
from accel_asr.checkpoint.weights import load_weights
from accel_asr.errors import UserError
from accel_asr.job import ModelSection
from accel_asr.job.source import JobSource
from accel_asr.models.weights.files import INDEX_SUFFIX, SAFETENSORS, indexed_files, weight_files
from accel_asr.models.weights.pickles import find_pickle, read_pickle
from accel_asr.models.weights.tensors import aliases, is_adapter, name_without_lora
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils import patterns
from accel_asr.utils.text import format_count, format_list

_ADAPTER = re.compile(r"\.lora_[AB]$")


class WarmStart:
    def __init__(self, settings: ModelSection, base: Path | None, warn: Warn) -> None:
        assert settings.init_from is not None
        self.source, self._exclude = settings.init_from, settings.init_exclude
        self._settings, self._assets = settings, dict[str, bytes]()
        tensors: Mapping[str, Tensor]
        if pickle := find_pickle(self.source):
            # FunASR's adapters are bare matrices, and ours are layers.
            tensors = {_ADAPTER.sub(r"\g<0>.default.weight", name): one for name, one in read_pickle(pickle).items()}
        elif self.source.is_file():
            is_index = self.source.name.endswith(INDEX_SUFFIX)
            tensors = Shards(indexed_files(self.source) if is_index else [self.source])
            self._assets = _assets_beside(self.source)
        elif not is_checkpoint(self.source) and (files := weight_files(self.source)):
            tensors = Shards(files)
        elif not (is_checkpoint(self.source) or RunDir(self.source).is_run()) and any(
            self.source.glob("*.safetensors")
        ):
            raise UserError(
                f"model.init_from: {self.source} has no {SAFETENSORS}, and no {SAFETENSORS}{INDEX_SUFFIX} that "
                "names its shards. Put the index there, or name the one file that holds the weights."
            )
        elif not self.source.exists():
            raise UserError(f"model.init_from: {self.source} does not exist.")
        else:
            self.source, self._assets, tensors = retry_if_pruned(
                RunDir(self.source), partial(_opened, self.source, base, warn)
            )
        self._tensors = Renamed(tensors, _new_names(list(tensors), settings.init_rename))

    def option_warnings(self, keys: Sequence[str], given: Collection[str]) -> Iterator[str]:
        """A warning for each of these keys of [model] that the user has given another value than the source had.

        A default that differs is an error, since the user has not chosen it.
        """
        folder = self.source.parent if self.source.is_file() else self.source
        if not self._assets:  # so it is no checkpoint of ours
            return
        theirs, ours = JobSource(checkpoint_job_file(folder)).table["model"], self._settings.model_dump()
        for key in keys:
            *tables, name = key.split(".")
            old, new = (reduce(lambda table, inner: table and table.get(inner), tables, one) for one in (theirs, ours))
            if old is None or new is None or old.get(name) == new.get(name):
                continue
            fact = f"model.init_from was trained with model.{key} = {old.get(name, 'its default')}"
            is_chosen = new.get(name) is not None if tables else f"model.{key}" in given
            if not is_chosen:
                raise UserError(f"{fact}, and this job's default is another. Set that key in the job.")
            yield f"{fact}, and this job has another. Its weights fit, but will compute something else."

    def _is_excluded(self, name: str) -> bool:
        return any(patterns.matches(pattern, name) for pattern in self._exclude)

    def kept_assets(self, dependants: Mapping[str, Sequence[str]]) -> dict[str, bytes]:
        """The source's assets, without those whose dependent tensors all start afresh."""
        taken = [name for name in self._tensors if not self._is_excluded(name)]
        return {
            asset: content
            for asset, content in self._assets.items()
            if asset not in dependants
            or any(patterns.matches(one, name) for one in dependants[asset] for name in taken)
        }

    def apply(self, model: nn.Module) -> str:
        """Returns one line on what was taken and what was not."""
        stored_as = aliases(model)
        chosen = patterns.select(
            self._exclude, {name: name for name in self._tensors} | stored_as, "model.init_exclude"
        )
        # A model without LoRA starts one with it, whose adapters are then new.
        here = {name_without_lora(name): name for name in stored_as}
        taken = {here.get(name, name): name for name in self._tensors}
        taken = {name: source for name, source in taken.items() if stored_as.get(name, name) not in chosen}
        fresh = chosen | {name for name in stored_as if is_adapter(name) and name not in taken}
        hint = "Name such parts in model.init_exclude, or map their names with model.init_rename."
        load_weights(model, Renamed(self._tensors, taken), f"model.init_from: {self.source}", fresh, hint)
        gaps = f"; not taken, by model.init_exclude: {format_list(self._exclude, 12)} ({format_count(len(chosen), 'tensor')})"
        return f"{format_count(len(taken), 'tensor')} from {self.source}{gaps if chosen else ''}"


def _opened(path: Path, base: Path | None, warn: Warn) -> tuple[Path, dict[str, bytes], Mapping[str, Tensor]]:
    checkpoint = find_model(path, warn)
    return checkpoint.path, checkpoint.assets, weights_with_base(checkpoint, base)


def _assets_beside(file: Path) -> dict[str, bytes]:
    """A checkpoint's weights mean nothing without its vocabulary, also when the file is named, not the folder."""
    if not is_checkpoint(file.parent):
        return {}
    checkpoint = Checkpoint.open(file.parent)
    return checkpoint.verify().assets if file.name in checkpoint.state.checksums else {}


def _new_names(names: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Each new name, and the source's. The longest prefix that matches at a dot wins; "" matches every name."""
    prefixes = {old.strip("."): new.strip(".") for old, new in renames.items()}
    unused, result = set(prefixes), dict[str, str]()
    for name in names:
        new = name
        if found := [old for old in prefixes if not old or f"{name}.".startswith(f"{old}.")]:
            old = max(found, key=len)
            unused.discard(old)
            new = f"{prefixes[old]}.{name[len(old) :].lstrip('.')}".strip(".")
        if result.setdefault(new, name) != name:
            raise UserError(f"model.init_rename gives both {result[new]} and {name} the name {new}.")
    if unused:
        raise UserError(
            f'model.init_rename: "{min(unused)}" starts no name in model.init_from. '
            f"Its parts are {format_list(patterns.parts(names), 12)}."
        )
    return result

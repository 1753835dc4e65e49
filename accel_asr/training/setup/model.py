"""Builds a run's model, freezes its frozen parts, and loads its weights.

Frozen tensors that `checkpoint.exclude` names are left out of checkpoints. Together they are called the base.
The run stores them once in a folder of their own, except for the pinned ones. A tensor is pinned if a model hub has it
at a fixed revision, so that it can be downloaded again.

A warm start is a new run that takes its first weights from `model.init_from`. The flag `resume --exclude` is unrelated
to `checkpoint.exclude`: it resets tensors to their initial values, which this file calls restarting them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_asr.checkpoint import base
from accel_asr.checkpoint.blend import BaseWeights
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Excluded
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.checkpoint.weights import load_weights, match_pretrained, match_weights
from accel_asr.errors import UserError
from accel_asr.job import Job, OptimSection
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.models.registry import FAMILIES
from accel_asr.models.weights import tensors
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.optimizer import match_lr_scales, state_tensors_per_parameter
from accel_asr.utils import patterns
from accel_asr.utils.seeding import Stream, seed_everything
from accel_asr.utils.text import format_count, format_list

_MAX_LISTED_PATTERNS = 12


class TensorsToStore(NamedTuple):
    """The tensors that a run writes once, each kind into a folder of its own."""

    base: LazyTensors  # the frozen ones that checkpoints leave out
    first_weights: LazyTensors  # the trained ones as they began, so that a blend does not need their source


@dataclass
class BuiltModel:
    """A model on the host with its weights loaded, before an engine has taken it."""

    module: nn.Module
    origin: str  # where the weights came from, for the summary
    saved_names: list[str]  # the tensors that checkpoints hold
    excluded_names: list[str]  # the tensors of the base
    pinned_names: list[str]  # the tensors of the base that a hub has, so that the run need not store them
    # The tensors of the base in full precision, while `module` may hold them in half. Most are read from their files.
    _base: LazyTensors
    _optimizer_state: Mapping[str, Tensor] = field(default_factory=dict)
    blend_base: BaseWeights | None = None  # in a new run, the loaded weights that training will change
    _first_weights: LazyTensors = field(default_factory=LazyTensors)  # those weights, if the run must store them
    base_folder_bytes: int = field(init=False)  # the size of the tensors that the run stores in its base folder
    first_weights_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.base_folder_bytes = sum(tensor.nbytes for tensor in self._base_folder_tensors().entries.values())
        self.first_weights_bytes = sum(tensor.nbytes for tensor in self._first_weights.entries.values())

    def _base_folder_tensors(self) -> LazyTensors:
        return self._base.select(sorted(set(self.excluded_names) - set(self.pinned_names)))

    def take_tensors_to_store(self) -> TensorsToStore:
        """Returns the tensors that the run stores once, and drops the references that hold their files open."""
        stored = TensorsToStore(self._base_folder_tensors(), self._first_weights)
        self._base = self._first_weights = LazyTensors()
        self.blend_base = None
        return stored

    def take_optimizer_state(self) -> Mapping[str, Tensor]:
        """Returns the checkpoint's optimizer state, and drops this object's reference to it.

        That state holds the checkpoint's files open, which would keep their disk space in use after it is pruned.
        """
        optimizer_state = self._optimizer_state
        self._optimizer_state = {}
        return optimizer_state

    def checkpoint_bytes(self, settings: OptimSection) -> int:
        """Returns the size of the saved tensors and the optimizer's state. Call it before the model is sharded."""
        stored = tensors.stored_tensors(self.module)
        saved = [stored[name] for name in self.saved_names]
        saved_bytes = sum(tensor.nbytes for tensor in saved)
        trained = [tensor for tensor in saved if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        trained_bytes = sum(tensor.nbytes for tensor in trained)
        return saved_bytes + state_tensors_per_parameter(settings) * trained_bytes

    def describe_base(self, job: Job, from_checkpoint: Excluded | None) -> Excluded | None:
        """Returns the record of the base that checkpoints store, or None if they leave nothing out.

        A resumed run passes its checkpoint's record as `from_checkpoint`, and only the folder in it is updated.
        """
        folder = str(RunDir(job.output_dir).base)
        if from_checkpoint is not None:
            return from_checkpoint.model_copy(update={"base": folder})
        if not self.excluded_names:
            return None
        if self.pinned_names:
            origin = self.origin
        else:
            origin = str(job.model.init_from or f"the first weights of {job.output_dir}")
        digest = base.tensor_digest(self._base, self.excluded_names)
        return Excluded(keys=self.excluded_names, digest=digest, origin=origin, base=folder, pinned=self.pinned_names)


def build_new_model(
    job: Job, family: Family, warm_start: WarmStart | None, frozen_dtype: torch.dtype | None = None
) -> BuiltModel:
    """Returns a new run's model. Pretrained weights replace the random ones, and `model.init_from` replaces both.

    `frozen_dtype` is the half precision in which the engine lets the matrices of the base be held, if any.
    """
    module, frozen = build_and_freeze(job, family)
    excluded = _select_excluded(job, module, frozen)
    first = match_first_weights(family, module, frozen, warm_start)
    base_tensors = _load(module, first.tensors, excluded, frozen_dtype)
    pinned = _find_pinned(job, family, base_tensors, has_warm_start=warm_start is not None)
    origin = first.origin or f"random, from seed {job.seed}"
    is_on_hub = warm_start is None and bool(family.bases) and all("revision" in source for source in family.bases)
    needs_copy = job.checkpoint.base_weight != 0 and not is_on_hub
    return BuiltModel(
        module,
        origin,
        _saved_names(module, excluded),
        excluded,
        pinned,
        base_tensors,
        blend_base=first.base,
        _first_weights=first.base.tensors if needs_copy else LazyTensors(),
    )


class FirstWeights(NamedTuple):
    """The weights that a new run loads in place of random ones."""

    tensors: LazyTensors
    origin: str  # where they come from, or empty if there are none
    base: BaseWeights  # those that training changes, for blending


def match_first_weights(
    family: Family, module: nn.Module, frozen: set[str], warm_start: WarmStart | None
) -> FirstWeights:
    pretrained = family.pretrained_weights()
    weights = match_pretrained(module, pretrained)
    origin = family.origin if pretrained else ""
    new_entries = family.new_token_entries() if isinstance(family, BuiltinFamily) else {}
    if warm_start is not None:
        warm_weights, origin = warm_start.match(module)
        weights |= warm_weights
        # The tokens that the pretrained model lacks are not new to the model of `model.init_from`.
        new_entries = {name: entries for name, entries in new_entries.items() if name not in warm_weights}
    return FirstWeights(weights, origin, BaseWeights.of(list_trained(module, frozen), weights, new_entries))


def list_trained(module: nn.Module, frozen: set[str]) -> list[str]:
    """Returns the stored names of the tensors that training changes."""
    return [name for name in tensors.stored_tensors(module) if name not in frozen]


def build_resumed_model(
    job: Job,
    family: Family,
    checkpoint: Checkpoint,
    base_path: Path | None,
    restart_patterns: Sequence[str],
    frozen_dtype: torch.dtype | None,
) -> BuiltModel:
    """Returns the checkpoint's model, with its optimizer's state.

    `base_path` is the value of `--base`. `restart_patterns` are those of `--exclude`: the tensors that they match
    get the values of a new run, and no optimizer state.
    """
    module, frozen = build_and_freeze(job, family)
    excluded = _select_excluded(job, module, frozen)
    weights = LazyTensors()
    restarted: set[str] = set()
    if restart_patterns:
        pretrained = family.pretrained_weights()
        weights = match_pretrained(module, pretrained)
        restarted = _select_restarted(module, frozen, pretrained.keys(), restart_patterns)
    weights |= match_weights(module, base.weights_with_base(checkpoint, base_path), checkpoint.path, restarted)
    base_tensors = _load(module, weights, excluded, frozen_dtype)

    # An entry's name is its parameter's name and one more part, as in "encoder.norm.weight.exp_avg".
    saved_state = checkpoint.optimizer_state()
    kept_entries = (name for name in saved_state if name.rpartition(".")[0] not in restarted)
    optimizer_state = saved_state.select(kept_entries)

    origin = str(checkpoint.path)
    if restarted:
        shown_patterns = format_list(restart_patterns, _MAX_LISTED_PATTERNS)
        origin += f"; restarted, by --exclude: {shown_patterns} ({format_count(len(restarted), 'tensor')})"
    pinned = checkpoint.state.excluded.pinned if checkpoint.state.excluded else []
    return BuiltModel(module, origin, _saved_names(module, excluded), excluded, pinned, base_tensors, optimizer_state)


def _load(
    module: nn.Module, weights: LazyTensors, excluded: Sequence[str], frozen_dtype: torch.dtype | None
) -> LazyTensors:
    """Loads the weights into the model, and returns the excluded tensors in full precision.

    Those may be held in half precision. They are never saved from this model, so the rounding reaches no file.
    """
    in_model = {name: tensor.detach() for name, tensor in tensors.stored_tensors(module).items()}
    base_tensors = (LazyTensors.of(in_model) | weights).select(excluded)
    if frozen_dtype is not None:
        tensors.cast_to_half(module, set(excluded), frozen_dtype)
    load_weights(module, weights)
    return base_tensors


def build_and_freeze(job: Job, family: Family) -> tuple[nn.Module, set[str]]:
    """Returns the model before any weights are loaded, and the names of its frozen tensors."""
    seed_everything(job.seed, Stream.WEIGHTS)
    module = family.build()
    frozen = tensors.freeze(module, job.model.freeze)
    match_lr_scales(module, job.optim.lr_scale)  # refuses a wrong pattern now, before the run's folder is written
    module.train()  # a model may override this to keep its frozen parts in eval mode
    return module, frozen


def _select_excluded(job: Job, module: nn.Module, frozen: set[str]) -> list[str]:
    """Returns the names of the tensors that `checkpoint.exclude` matches. All of them must be frozen."""
    exclude_patterns = job.checkpoint.exclude
    if exclude_patterns == [tensors.FROZEN_PARTS]:  # "auto", which stands for every part that is wholly frozen
        exclude_patterns = tensors.frozen_parts(module, frozen)
    excluded = tensors.select_without_adapters(exclude_patterns, module, "checkpoint.exclude")
    # A trained tensor that is tied into an excluded part belongs to another part too, and is saved with that one.
    for name, stored_name in tensors.map_stored_names(module).items():
        is_covered = any(patterns.matches(pattern, name) for pattern in exclude_patterns)
        if name != stored_name and stored_name not in frozen and not is_covered:
            excluded.discard(stored_name)
    if trained := sorted(excluded - frozen):
        raise UserError(
            f"checkpoint.exclude covers tensors whose training would be lost: {format_list(trained)}. "
            "Add them to model.freeze, or narrow the pattern."
        )
    return sorted(excluded)


def _saved_names(module: nn.Module, excluded: Sequence[str]) -> list[str]:
    """Returns the tensors that are not excluded, in the model's order. A tied weight is listed only once."""
    stored_names = dict.fromkeys(tensors.map_stored_names(module).values())
    left_out = set(excluded)
    return [name for name in stored_names if name not in left_out]


def _select_restarted(
    module: nn.Module, frozen: set[str], pretrained: Collection[str], restart_patterns: Sequence[str]
) -> set[str]:
    """Returns the names of the tensors to restart. `pretrained` holds the names of the pretrained tensors."""
    aliases = tensors.map_stored_names(module)  # maps each name of a tied tensor to the one name that it is stored by
    pretrained_names = {name for name in aliases if tensors.name_without_lora(name) in pretrained}

    restarted = patterns.select(restart_patterns, aliases, "--exclude")
    # Matching a frozen tensor is an error, except in two cases, where such tensors are simply not restarted.
    # First, a part with LoRA has frozen weights around its adapters, and only the adapters are meant.
    if any(map(tensors.is_adapter, restarted)):
        restarted -= frozen
    # Second, a trainable pretrained part may hold constants, such as fixed position embeddings.
    if restarted - frozen:
        restarted -= frozen & pretrained_names
    if restarted_but_frozen := sorted(restarted & frozen):
        raise UserError(
            f"--exclude covers frozen tensors, which training would never change: {format_list(restarted_but_frozen)}."
        )
    return restarted


def _find_pinned(job: Job, family: Family, base_tensors: LazyTensors, has_warm_start: bool) -> list[str]:
    """Returns the names of the base's tensors that a hub has, in the same type and with the same values."""
    # Fetching pinned tensors later runs the code of the model's family (its kind, such as Whisper) without asking the
    # user. That is safe only for the built-in families, which `FAMILIES` lists, so no other family has pinned tensors.
    if not base_tensors or job.model.family not in FAMILIES:
        return []
    on_hub = LazyTensors.of(family.pretrained_weights(pinned_only=True)).entries
    pinned = []
    for name, tensor in base_tensors.entries.items():
        hub_tensor = on_hub.get(tensors.name_without_lora(name))
        if hub_tensor is None or hub_tensor.dtype != tensor.dtype:
            continue
        if not has_warm_start or torch.equal(hub_tensor.read(), tensor.read()):  # a warm start may have replaced it
            pinned.append(name)
    return pinned

"""A run's model: built, frozen, and filled from a checkpoint or a warm start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from accel_asr.checkpoint import base
from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.shards import select_tensors
from accel_asr.checkpoint.state import Excluded
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.checkpoint.weights import load_pretrained, load_weights
from accel_asr.errors import UserError
from accel_asr.job import Job, OptimSection
from accel_asr.models.family import Family
from accel_asr.models.family_table import FAMILIES
from accel_asr.models.weights import tensors
from accel_asr.run_dir.layout import RunDir
from accel_asr.training import optimizer as optim
from accel_asr.utils import patterns
from accel_asr.utils.seeding import Stream, seed_everything
from accel_asr.utils.text import format_count, format_list


@dataclass(frozen=True)
class Model:
    module: nn.Module
    saved_names: list[str]
    excluded_names: list[str]
    optimizer_state: Mapping[str, Tensor]
    origin: str  # of the weights, in words
    pinned_names: list[str]  # the excluded tensors that need no base folder

    def exclusion(self, job: Job, earlier: Excluded | None) -> Excluded | None:
        place = str(RunDir(job.output_dir).base)
        if earlier is not None or not self.excluded_names:
            return earlier and earlier.model_copy(update={"base": place})
        digest = base.tensor_digest(tensors.stored_tensors(self.module), self.excluded_names)
        origin = str(job.model.init_from or f"the first weights of {job.output_dir}")
        origin = self.origin if self.pinned_names else origin
        return Excluded(keys=self.excluded_names, digest=digest, origin=origin, base=place, pinned=self.pinned_names)

    def checkpoint_bytes(self, settings: OptimSection) -> int:
        """Of the saved tensors and the optimizer's state. Ask before an engine shards the model."""
        stored = tensors.stored_tensors(self.module)
        saved = [stored[name] for name in self.saved_names]
        trained = [tensor for tensor in saved if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        return sum(tensor.nbytes for tensor in saved) + optim.moments(settings) * sum(p.nbytes for p in trained)

    @property
    def base_names(self) -> list[str]:
        return sorted(set(self.excluded_names) - set(self.pinned_names))


def _pinned(job: Job, family: Family, module: nn.Module, excluded: set[str]) -> list[str]:
    """A warm start may have replaced what the hub has, so the values decide."""
    if not excluded or job.model.family not in FAMILIES:
        return []
    on_hub, held = family.pretrained_weights(pinned_only=True), tensors.stored_tensors(module)
    found = {name: on_hub.get(tensors.name_without_lora(name)) for name in sorted(excluded)}
    return [name for name, tensor in found.items() if tensor is not None and torch.equal(tensor, held[name])]


def build_model(
    job: Job, family: Family, source: Checkpoint | WarmStart | None, base_path: Path | None, restart: Sequence[str]
) -> Model:
    seed_everything(job.seed, Stream.WEIGHTS)
    module = family.build()
    stored_as = tensors.aliases(module)
    frozen = tensors.freeze(module, job.model.freeze)
    module.train()  # a family may keep its frozen parts out of training mode
    chosen = job.checkpoint.exclude
    chosen = tensors.frozen_parts(module, frozen) if chosen == [tensors.FROZEN_PARTS] else chosen
    excluded = tensors.select_base(chosen, module, "checkpoint.exclude")
    if trained := sorted(excluded - frozen):
        raise UserError(
            f"checkpoint.exclude covers tensors whose training would be lost: {format_list(trained)}. "
            "Add them to model.freeze, or narrow the pattern."
        )

    optimizer_state: Mapping[str, Tensor] = {}
    origin, supplied = f"random, from seed {job.seed}", set[str]()
    if (restart or not isinstance(source, Checkpoint)) and (pretrained := family.pretrained_weights()):
        load_pretrained(module, pretrained)
        origin, supplied = family.origin, {name for name in stored_as if tensors.name_without_lora(name) in pretrained}
        del pretrained
    if isinstance(source, WarmStart):
        origin = source.apply(module)
    elif source is not None:
        fresh = patterns.select(restart, stored_as, "--exclude")
        if any(map(tensors.is_adapter, fresh)):  # restarting an adapted part means restarting its adapters
            fresh -= frozen
        if fresh - frozen:  # a pretrained part has constants of its own, such as Whisper's positions
            fresh -= frozen & supplied
        if fixed := sorted(fresh & frozen):
            raise UserError(
                f"--exclude covers frozen tensors, which training would never change: {format_list(fixed)}."
            )
        load_weights(module, base.weights_with_base(source, base_path), source.path, fresh)
        saved = source.optimizer_state()
        optimizer_state = select_tensors(saved, (name for name in saved if name.rpartition(".")[0] not in fresh))
        origin = str(source.path)
        if fresh:
            origin += f"; restarted, by --exclude: {format_list(restart, 12)} ({format_count(len(fresh), 'tensor')})"
    if isinstance(source, Checkpoint):
        pinned = source.state.excluded.pinned if source.state.excluded else []
    else:
        pinned = _pinned(job, family, module, excluded)
    saved_names = [name for name in dict.fromkeys(stored_as.values()) if name not in excluded]
    return Model(module, saved_names, sorted(excluded), optimizer_state, origin, pinned)

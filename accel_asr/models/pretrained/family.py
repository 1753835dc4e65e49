"""The base classes of the families that fine-tune transformers models, such as Whisper and the CTC models.

A family is the code for one kind of model, and a job is the TOML file that configures a run.
A job names each pretrained model in a key of [model], which is called a source key here. When a run begins, the family
reads the model's `Description` (all but its weights), and every checkpoint stores it as the asset KEY.zip.
An asset is a file that `fit` makes once and `restore` loads. `Family` in `models/family.py` documents those methods.
A part is a top-level module of the family's network, such as `encoder`.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from torch import nn
from transformers import GradientCheckpointingLayer

from accel_asr.data.sampling.batches import Inputs
from accel_asr.errors import RunError, UserError
from accel_asr.job import Job
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.key_rules import Rule, RunFacts
from accel_asr.models.pretrained import lora
from accel_asr.models.pretrained.building import has_dropout, has_layerdrop
from accel_asr.models.pretrained.description import Description, description_file
from accel_asr.models.pretrained.options import PretrainedOptions, find_covered_parts
from accel_asr.models.pretrained.source import Source, is_refused_by_hub
from accel_asr.models.weights.lazy import LazyTensor, LazyTensors

NetworkT = TypeVar("NetworkT", bound=nn.Module)


class PretrainedFamily(BuiltinFamily):
    """A family whose network consists of one or more pretrained transformers models, optionally with LoRA."""

    Augment = SpecAugmentSection
    builds_without_weights = True
    resumable_options = ("dropout", "layerdrop")
    weight_options = ("lora.alpha",)
    source_keys: ClassVar[tuple[str, ...]] = ("pretrained",)
    adaptable_parts: ClassVar[tuple[str, ...]]  # the parts that can take LoRA adapters
    options: PretrainedOptions

    def __init__(self, options: PretrainedOptions, augment: SpecAugmentSection) -> None:
        super().__init__(options, augment)
        self.skips_parameters = options.layerdrop > 0
        self.descriptions: dict[str, Description] = {}  # by source key; filled in by `fit` or `restore`
        lora.check_parts(options.lora, self.adaptable_parts)

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        # These are rules of thumb for fine-tuning. A run has few epochs and large checkpoints, so it keeps only a few.
        return {
            "optim.clip_norm": 1.0,
            "train.valid_at_start": True,
            "checkpoint.keep_best": 3,
            "checkpoint.keep_last": 1,
            "checkpoint.average_best": 3,
        }

    # ---- The pretrained models

    @abstractmethod
    def read_description(self, key: str) -> Description:
        """Reads all but the weights of the model that a source key names. Raises `UserError` for the wrong kind."""

    @abstractmethod
    def read_weights(self, key: str) -> Iterator[tuple[str, LazyTensor]]:
        """Yields the unread weights of the model that a source key names, under their names in the family's network."""

    def source(self, key: str) -> Source:
        """Returns where the model of a source key is: at the hub revision that the run recorded, or as the job says."""
        pinned_id = self.descriptions[key].pinned_id if key in self.descriptions else None
        return Source(pinned_id or getattr(self.options, key), f"model.{key}")

    def find_description(self, key: str, kept: Mapping[str, bytes]) -> Description:
        """Returns the description for a source key: the one that comes with `model.init_from`, or else a new one.

        `kept` holds the assets of the checkpoint that `model.init_from` names. Raises `UserError` if that checkpoint
        was trained from one hub model and the source key names another. Models in local folders are not compared.
        """
        if description_file(key) not in kept:
            return self.read_description(key)
        description = Description.from_bytes(kept[description_file(key)])
        requested = getattr(self.options, key)
        are_both_on_hub = isinstance(requested, str) and description.pinned_id is not None
        if are_both_on_hub and requested.partition("@")[0] != description.metadata["name"]:
            raise UserError(
                f"model.{key} is {requested}, but model.init_from was trained from {description.pinned_id}."
            )
        return description

    def restore(self, assets: Mapping[str, bytes]) -> None:
        self.descriptions = {key: Description.from_bytes(assets[description_file(key)]) for key in self.source_keys}
        self.origin = " and ".join(str(self.source(key).name) for key in self.source_keys)

    @property
    def bases(self) -> list[Mapping[str, str]]:
        return [description.metadata for description in self.descriptions.values()]

    def pretrained_weights(self, pinned_only: bool = False) -> LazyTensors:
        keys = [key for key in self.source_keys if self.descriptions[key].pinned_id or not pinned_only]
        return LazyTensors(entry for key in keys for entry in self.read_weights(key))

    # ---- The network

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        # In transformers, the repeated layers of a model derive from this class.
        return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]

    @property
    def default_lora_parts(self) -> list[str]:
        """The parts that get adapters if `model.lora.parts` names none."""
        return list(self.adaptable_parts)

    def parts_outside_freeze(self, parts: Sequence[str]) -> list[str]:
        """Returns those of the parts that `model.freeze` does not cover whole."""
        frozen = find_covered_parts(self.options.freeze, parts)
        return [part for part in parts if part not in frozen]

    @property
    def lora_parts(self) -> list[str]:
        """The parts that get adapters in this job."""
        if self.options.lora is None:
            return []
        return self.options.lora.parts or self.default_lora_parts

    def apply_lora(self, network: NetworkT, frozen_parts: Iterable[str]) -> NetworkT:
        """Freezes the given parts and adds the adapters, if the job asks for LoRA. Returns the same network."""
        if self.options.lora is not None:
            for part in frozen_parts:
                network.get_submodule(part).requires_grad_(False)
            lora.add_adapters(network, self.blocks(network), self.lora_parts, self.options.lora)
        return network

    # ---- The hooks of `BuiltinFamily`

    @property
    def pretrained_sources(self) -> list[Path | str]:
        return [getattr(self.options, key) for key in self.source_keys]

    def why_unavailable(self) -> str | None:
        """Returns the error message if the hub cannot be reached, and raises any other error.

        An unreachable hub should not stop `init`, since the machine that trains may be able to reach it. A model that
        the hub lacks is an error on every machine.
        """
        for key in self.source_keys:
            source = self.source(key)
            if isinstance(source.name, Path):
                continue
            try:
                source.folder()
            except RunError as error:
                if is_refused_by_hub(error):
                    raise
                return str(error)
        return None

    def source_key_rules(self, is_fitted: bool) -> Iterator[Rule]:
        if self.options.allow_pickle:
            has_safetensors = all(self.source(key).has_safetensors() for key in self.source_keys)
            yield Rule("model.allow_pickle", has_safetensors, "since the model has safetensors files")

    @property
    def trained_source_keys(self) -> list[str]:
        """The source keys of the models that run in training mode, and so apply their dropout."""
        return list(self.source_keys)

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        if facts is not None:
            configs = [self.descriptions[key].config for key in self.trained_source_keys]
            yield Rule("model.dropout", not has_dropout(configs), "since no part that learns has dropout")
            yield Rule("model.layerdrop", not has_layerdrop(configs), "since no part that learns can skip blocks")

    def card_remarks(self) -> list[str]:
        if self.options.lora is None:
            return []
        return [f"Trained with LoRA of rank {self.options.lora.rank}."]


class AutoregressiveFamily(PretrainedFamily):
    """A pretrained family whose model writes text token by token, and is trained with cross-entropy on those tokens.

    The result of its `collate` must hold the tokens that have a loss, as "targets".
    """

    def count(self, inputs: Inputs) -> int:
        return len(inputs["targets"])

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("acc",)

    @property
    def methods(self) -> tuple[str, ...]:
        return ("greedy", "beam")

    @property
    def decodes_token_by_token(self) -> bool:
        return True

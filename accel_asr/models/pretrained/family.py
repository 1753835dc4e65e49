"""The base of the families that start from transformers models."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer
from transformers.initialization import no_init_weights

from accel_asr.errors import RunError, UserError
from accel_asr.job import Job
from accel_asr.job.values import split_at_commas
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.key_rules import Rule, RunFacts
from accel_asr.models.pretrained import lora
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.options import PretrainedOptions
from accel_asr.models.pretrained.source import Source, is_refused_by_hub, transformers_silenced
from accel_asr.models.weights.tensors import fix_statistics
from accel_asr.utils import patterns

CASES: dict[str, Callable[[str], str]] = {"keep": str, "lower": str.lower, "upper": str.upper}


def choose_case(setting: str, texts: Iterable[str]) -> str:
    """A subword model spells text in capitals letter by letter, which it learns slowly and badly."""
    if setting != "auto":
        return setting
    return "lower" if " ".join(texts).isupper() else "keep"


def names_in(value: object) -> list[str]:
    """A list of names as the user wrote it, before it is validated."""
    names = split_at_commas(value)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def parts_in(value: object, parts: Iterable[str]) -> list[str]:
    """Those that the user's patterns cover wholly, as `llm`, `llm.` and `llm.*` do."""
    return [part for part in parts if any(patterns.matches(one, f"{part}.") for one in names_in(value))]


def uses_lora(model: Mapping[str, Any]) -> bool:
    return model.get("lora", False) is not False


class PretrainedFamily(BuiltinFamily):
    """Each key of [model] in `source_keys` names a model, which the asset KEY.zip describes."""

    Augment = SpecAugmentSection
    resumable_options = ("dropout", "layerdrop")
    weight_options = ("lora.alpha",)
    source_keys: ClassVar[tuple[str, ...]] = ("pretrained",)
    adaptable: ClassVar[tuple[str, ...]]  # the parts that can take adapters
    options: PretrainedOptions

    def __init__(self, options: PretrainedOptions, augment: SpecAugmentSection) -> None:
        super().__init__(options, augment)
        self.skips_parameters = options.layerdrop > 0
        self.described: dict[str, Description] = {}
        lora.check_parts(options.lora, self.adaptable)

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "optim.clip_norm": 1.0,
            "train.valid_at_start": True,
            "checkpoint.keep_best": 3,
            "checkpoint.keep_last": 1,
            "checkpoint.average_best": 3,
        }

    def source(self, key: str) -> Source:
        """As the job names it, until a revision has been recorded."""
        pin = self.described[key].pin if key in self.described else None
        return Source(pin or getattr(self.options, key), f"model.{key}")

    def describe(self, key: str, kept: Mapping[str, bytes]) -> Description:
        """The model of a key. One that comes along with `model.init_from` must not be another than the job's."""
        if f"{key}.zip" not in kept:
            return self.fetch(key)
        description, named = Description.from_bytes(kept[f"{key}.zip"]), getattr(self.options, key)
        if isinstance(named, str) and description.pin and named.partition("@")[0] != description.about["name"]:
            raise UserError(f"model.{key} is {named}, but model.init_from was trained from {description.pin}.")
        return description

    @abstractmethod
    def fetch(self, key: str) -> Description:
        """Read all but the weights, and refuse a model of the wrong kind."""

    def restore(self, assets: Mapping[str, bytes]) -> None:
        self.described = {key: Description.from_bytes(assets[f"{key}.zip"]) for key in self.source_keys}
        self.origin = " and ".join(str(self.source(key).name) for key in self.source_keys)

    @property
    def bases(self) -> list[Mapping[str, str]]:
        return [one.about for one in self.described.values()]

    @property
    def pretrained_sources(self) -> list[Path | str]:
        return [getattr(self.options, key) for key in self.source_keys]

    def why_unavailable(self) -> str | None:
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

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        if facts is not None:
            yield Rule("model.dropout", not self.has_rate("dropout"), "since no part that learns has dropout")
            yield Rule("model.layerdrop", not self.has_rate("layerdrop"), "since no part that learns can skip blocks")

    def card_remarks(self) -> list[str]:
        lora = self.options.lora
        return [f"Trained with LoRA of rank {lora.rank}, which is merged into the weights."] if lora else []

    def skeleton(self, kind: Any, config: Any) -> Any:
        """The model with its weights unset, with the job's regularisation in place of its own."""
        config = copy.deepcopy(config)
        for one in (config, *(getattr(config, name) for name in config.sub_configs)):
            for name, value in list(vars(one).items()) if one is not None else ():
                if name.endswith("layerdrop"):
                    setattr(one, name, self.options.layerdrop)
                elif name == "apply_spec_augment":  # ours runs on the device, and copes with short audio
                    setattr(one, name, False)
                elif self.options.dropout is not None and type(value) in (float, int) and _is_dropout(name):
                    setattr(one, name, self.options.dropout)
        with no_init_weights(), transformers_silenced():
            model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
            model.tie_weights()
        for module in model.modules():
            # Fillers and padding would pollute batch normalisation's statistics. Other layers' buffers are constants.
            if not list(module.children()) and dict(module.named_buffers()).keys() & module.state_dict():
                fix_statistics(module)
        return model.train()

    @property
    def regularised_keys(self) -> list[str]:
        """Of `source_keys`, those whose model runs in training mode."""
        return list(self.source_keys)

    def has_rate(self, kind: Literal["dropout", "layerdrop"]) -> bool:
        """Whether training uses a rate that `model.dropout`, or `model.layerdrop`, would replace."""
        configs = [self.described[key].config for key in self.regularised_keys]
        configs += [getattr(config, name) for config in configs for name in config.sub_configs]
        names = [name for config in configs if config is not None for name in vars(config)]
        return any(_is_dropout(name) if kind == "dropout" else name.endswith(kind) for name in names)

    @property
    def lora_parts(self) -> list[str]:
        return self.options.lora.parts or list(self.adaptable) if self.options.lora else []

    def adapted(self, network: Any, frozen: Iterable[str]) -> Any:
        """With the job's adapters, if it has any, and then with those parts frozen."""
        if self.options.lora is not None:
            for part in frozen:
                network.get_submodule(part).requires_grad_(False)
            lora.add_adapters(network, self.blocks(network), self.lora_parts, self.options.lora)
        return network

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def pretrained_weights(self, pinned_only: bool = False) -> dict[str, Tensor]:
        keys = [key for key in self.source_keys if self.described[key].pin or not pinned_only]
        return {name: tensor for key in keys for name, tensor in self.weights_of(key)}

    @abstractmethod
    def weights_of(self, key: str) -> Iterator[tuple[str, Tensor]]:
        """Under their names in the network."""


def _is_dropout(name: str) -> bool:
    return "dropout" in name or name.endswith("_pdrop")


def tensors_of(model: nn.Module, absent: set[str], parts: Mapping[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a loaded model's parts, without those that its files lack."""
    state = model.state_dict(keep_vars=True)
    random = {id(state[name]) for name in absent if name in state}
    for part, module in parts.items():
        for name, tensor in module.state_dict(keep_vars=True).items():
            if id(tensor) not in random:
                yield f"{part}.{name}", tensor.detach()

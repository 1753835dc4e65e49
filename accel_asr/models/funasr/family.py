"""FunASR's models as a family."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import AugmentSection, DecodeSection, Job
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Exporter
from accel_asr.models.funasr import building, export, files, fitting, frontend
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr.architectures.base import METRICS, Architecture, Network
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.funasr.origin import CONFIG_SUFFIXES, Origin
from accel_asr.models.funasr.weights import read_weights
from accel_asr.models.key_rules import VOCABULARY_IS_INHERITED, Rule, RunFacts
from accel_asr.models.pretrained import lora
from accel_asr.models.suggestions import (
    CommentedKeys,
    InitContext,
    suggest_fine_tuning,
    suggest_max_seconds,
    typical_epochs,
)
from accel_asr.models.weights import tensors
from accel_asr.utils.text import format_count, format_list

_DEFAULT_MODEL = "iic/SenseVoiceSmall"
_RANDOM_DEPTH = ("stochastic_depth_rate", "layer_drop_rate")


class FunasrFamily(BuiltinFamily):
    Options, Decode = FunasrOptions, FunasrDecoding
    decoding_options = ("hub", "trust_remote_code", "itn", "prompt")
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        **dict.fromkeys([fitting.DESCRIPTION, files.CODE], ()),  # they follow the job, not the weights
        **dict.fromkeys([files.TOKENS, files.WORDS, files.PIECES], fitting.TOKEN_TENSORS),
        **dict.fromkeys([files.LLM, files.LLM_TOKENIZER], ("llm",)),
        files.STATISTICS: ("encoder", "audio_encoder"),
    }
    exporters: ClassVar[Mapping[str, Exporter]] = {"funasr": export.write_funasr}
    options: FunasrOptions

    def __init__(self, options: FunasrOptions, augment: AugmentSection) -> None:
        super().__init__(options, augment)
        self._architecture: Architecture | None = None
        self._names: dict[str, str] = {}  # of the network's tensors, without adapters
        self._remarks: dict[str, str] = {}  # what building and filling the network has shown

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        is_new = str(model.get("pretrained")).lower().endswith(CONFIG_SUFFIXES) and "init_from" not in model
        return {
            "augment.speeds": [1.0],
            "optim.lr": 1e-3 if is_new else 1e-4,
            "train.valid_at_start": not is_new,
            "checkpoint.exclude": [tensors.FROZEN_PARTS],
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        keys = suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)
        source, _ = keys["model.pretrained"]
        if isinstance(source, str):
            keys["model.hub"] = ("ms", "it is downloaded from ModelScope; hf is Hugging Face")
        elif source.is_file():
            keys["model.pretrained"] = (source, "the network, with random weights")
            keys["train.epochs"] = (typical_epochs(context).from_scratch, "")
        return keys

    @property
    def pretrained_sources(self) -> list[Path | str]:
        return [self.options.pretrained]

    def why_unavailable(self) -> str | None:
        if isinstance(self.options.pretrained, Path):
            return None
        return f"{self.options.pretrained} is downloaded when training starts."

    def source_key_rules(self, is_fitted: bool) -> Iterator[Rule]:
        source = self.options.pretrained
        if is_fitted:
            lacks_code = files.CODE not in self.assets
        elif isinstance(source, Path):
            folder = source.parent if source.is_file() else source
            lacks_code = not (folder / files.CODE).is_file()
        else:
            lacks_code = False  # unknown until the model is downloaded
        yield Rule("model.hub", isinstance(source, Path), "since model.pretrained is on this machine")
        yield Rule("model.trust_remote_code", lacks_code, "since the model has no model.py")

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        specaugment_keys = "model.config.specaug model.config.specaug_conf"
        yield Rule(specaugment_keys, not job.augment.enabled, "with augment.enabled = false")
        overridden_keys = " ".join(f"model.config.{key}" for key in building.OVERRIDDEN)
        yield Rule(overridden_keys, True, "since the job's own keys decide that")
        if facts is not None:
            is_inherited = files.TOKENS in facts.inherited_assets or files.PIECES in facts.inherited_assets
            yield Rule("model.vocabulary_size", is_inherited, VOCABULARY_IS_INHERITED)
            has_llm = self.config.get("tokenizer") == "HuggingfaceTokenizer"
            yield Rule("model.allow_unknown", has_llm, "since a language model can write any text")

    @property
    def decodes_token_by_token(self) -> bool:
        """Of FunASR's models only Nano does, whose config names a language model."""
        return "llm" in self.architecture.config

    @property
    def architecture(self) -> Architecture:
        assert self._architecture is not None
        return self._architecture

    @property
    def metrics(self) -> tuple[str, ...]:
        """Until the config is read, those of any architecture. So too the methods."""
        return self._architecture.metrics if self._architecture else METRICS

    @property
    def methods(self) -> tuple[str, ...]:
        return self._architecture.methods if self._architecture else ("beam", "greedy")

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        return fitting.fit_assets(self.options, corpus, seed, kept)

    def restore(self, assets: Mapping[str, bytes]) -> None:
        description, self.assets, self._place = (
            json.loads(assets[fitting.DESCRIPTION]),
            assets,
            str(self.options.pretrained),
        )
        self.about, self.config, self.has_weights = (description[name] for name in ("about", "config", "has_weights"))
        self.origin = self._pin or self._place
        fitting.run_own_code(assets, self.options, self._place)
        kind = building.architecture_of(self.config, self._place)
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = building.build_tokenizer(files.with_files(self.config, assets, Path(folder)), self._place)
        self._architecture = kind(self.config, tokenizer, self.options, self._place)
        self.frontend = frontend.Settings.of(self.config, self._place)
        self.sample_rate = self.frontend.fs
        self._least_samples = self.frontend.samples_for(self._architecture.least_stacks)
        self.skips_parameters = any(key.endswith(_RANDOM_DEPTH) and one for key, one in configs.leaves(self.config))
        self._refuse_unread("model", self.options)

    def check_decoding(self, settings: DecodeSection) -> None:
        self._refuse_unread("decode", settings)

    def _refuse_unread(self, section: str, settings: Any) -> None:
        for dotted in {one for kind in building.ARCHITECTURES.values() for one in kind.own_options}:
            name = dotted.removeprefix(f"{section}.")
            is_set = name != dotted and getattr(settings, name) != type(settings).model_fields[name].default
            if is_set and dotted not in self.architecture.own_options:
                raise UserError(f"{dotted} has no effect on a {self.config['model']}. Remove it.")

    @property
    def _pin(self) -> str | None:
        return f"{self.about['name']}@{self.about['revision']}" if "revision" in self.about else None

    @property
    def bases(self) -> list[Mapping[str, str]]:
        return [self.about] * self.has_weights

    def notes(self) -> list[str]:
        notes = [f"FunASR's {self.config['model']}; of its config, only the keys of the model are read"]
        if not self.has_weights and self.options.init_from is None:
            notes.append("it has no model.pt, so it starts from random weights")
        if configs.get(self.config, "llm_conf.use_lora") and not self.options.lora:
            notes.append("llm_conf.use_lora adds no adapters here; model.lora does")
        return [*notes, *self.architecture.notes(), *self._remarks.values()]

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        if (samples := round(seconds * self.sample_rate)) < self.frontend.size:
            return Problem(f"shorter than one {self.frontend.frame_length} ms frame", f"{seconds * 1000:.0f} ms")
        return self.architecture.problem(utterance, self.frontend.stacks(samples))

    def build(self) -> Network:
        with tempfile.TemporaryDirectory() as folder:
            config = files.with_files(self.config, self.assets, Path(folder))
            whole = building.build_whole(config, self.architecture.tokenizer, self.frontend.width, self._place)
        if not self.augment.enabled and hasattr(whole, "specaug"):
            whole.specaug = None
        features = frontend.Frontend(self.frontend, self.assets.get(files.STATISTICS))
        network = self.architecture.network(whole, features)
        self._names = tensors.aliases(network)
        self._settle_batch_norm(network)
        if settings := self.options.lora:
            adaptable = self.architecture.adaptable
            lora.check_parts(settings, adaptable)
            parts = settings.parts or (["llm"] if "llm" in adaptable else list(adaptable))
            for part in map(network.get_submodule, parts):
                part.requires_grad_(False)
            lora.add_adapters(network, self.blocks(network), parts, settings)
        return network.train()

    def _settle_batch_norm(self, network: Network) -> None:
        norms = [one for one in network.modules() if isinstance(one, nn.modules.batchnorm._BatchNorm)]
        if self.options.batch_norm == "fixed":
            if not norms:
                raise UserError("model.batch_norm has no effect: the model has no batch normalisation. Remove it.")
            for norm in norms:
                tensors.fix_statistics(norm)

    def pretrained_weights(self, pinned_only: bool = False) -> dict[str, Tensor]:
        if pinned_only and (self._pin is None or self.options.trust_remote_code):
            return {}
        origin = Origin.open(self._pin or self.options.pretrained, self.options.hub, self.options.config)
        found = read_weights(origin)
        if pinned_only:
            return found
        known = {self._names[name]: tensor for name, tensor in found.items() if name in self._names}
        if origin.weights and (absent := [name for name in dict.fromkeys(self._names.values()) if name not in known]):
            raise UserError(
                f"{origin.weights} lacks weights that fit its config, which would stay random: {format_list(absent)}. "
                "To take only some, name the config in model.pretrained, with model.init_from and model.init_exclude."
            )
        if spare := [name for name in found if name not in self._names]:
            self._remarks["spare"] = (
                f"{format_count(len(spare), 'tensor')} with no place in the model: {format_list(spare, 3)}"
            )
        return known

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        sizes = [max(len(wave), self._least_samples) for wave in waves]
        samples = np.zeros((len(waves), max(sizes)), np.float32)
        for row, wave in enumerate(waves):
            samples[row, : len(wave)] = wave
        return {
            "waves": torch.from_numpy(samples),
            "frames": torch.tensor(list(map(self.frontend.frames, sizes))),
            "seconds": [size / self.sample_rate for size in sizes],
            **self.architecture.collate(utterances, list(map(self.frontend.stacks, sizes))),
        }

    def count(self, inputs: Inputs) -> int:
        return inputs["count"]

    def decode(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        return self.architecture.decode(model, inputs, settings)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Without those that no pass goes through."""
        if type(model).__name__ == "MultiSequential":
            return list(model.children())
        if isinstance(model, Network):
            return [one for name, part in model.named_children() if name != "ctc_decoder" for one in self.blocks(part)]
        return super().blocks(model)

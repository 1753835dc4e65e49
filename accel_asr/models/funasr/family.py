"""`FunasrFamily`, which connects the models of the FunASR toolkit to the trainer.

A *family* adapts one type of model to the trainer, and `models/family.py` says what each overridden member is for.
This family's *assets*, the small files that every checkpoint stores, are the model's config and the files that it
names. What differs between the models is left to an `Architecture`, known only once `restore` has read the config.

*Config* always means FunASR's YAML description of the model, and *job* the user's TOML file of settings. A *stack* is
one frame of the encoder's input: several filter-bank frames that the front end has joined. Fun-ASR-Nano, or Nano, is
the one model in which a language model (`llm`) writes the text.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from accel_asr.data.audio.audio_io import Wave, pad_waves
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import AugmentSection, DecodeSection, Job
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Exporter
from accel_asr.models.funasr import building, export, files, fitting, funasr_private, library
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr.architectures import ARCHITECTURES, find_architecture
from accel_asr.models.funasr.architectures.base import CTC_BEAM, Architecture
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.frontend import Frontend, FrontendSettings
from accel_asr.models.funasr.network import FUNASR_METRIC_NAMES, Network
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
from accel_asr.models.transcript import Transcript
from accel_asr.models.weights import tensors
from accel_asr.utils import torch_private
from accel_asr.utils.text import format_count, format_list

_DEFAULT_MODEL = "iic/SenseVoiceSmall"
_LAYER_DROP_KEYS = ("stochastic_depth_rate", "layer_drop_rate")  # with these, training skips blocks at random
_LR_FROM_SCRATCH = 1e-3
_LR_FOR_FINE_TUNING = 1e-4


class FunasrFamily(BuiltinFamily):
    """Fine-tunes one of FunASR's published models, or trains one from its config alone."""

    Options = FunasrOptions
    Decode = FunasrDecoding
    decoding_options = ("hub", "trust_remote_code", "itn", "prompt")
    # For each asset, the tensors that mean nothing without it. A new run takes an asset from `model.init_from` only if
    # it also loads one of those tensors.
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {
        # No tensor depends on these two, so they come from the job's own model and never from `model.init_from`.
        files.DESCRIPTION: (),
        files.REMOTE_CODE: (),
        files.TOKEN_LIST: fitting.VOCABULARY_TENSORS,
        files.WORD_PIECES: fitting.VOCABULARY_TENSORS,
        files.SENTENCEPIECE: fitting.VOCABULARY_TENSORS,
        files.LLM_CONFIG: ("llm",),
        files.LLM_TOKENIZER: ("llm",),
        files.CMVN: ("encoder", "audio_encoder"),
    }
    exporters: ClassVar[Mapping[str, Exporter]] = {"funasr": export.write_funasr}
    options: FunasrOptions

    def __init__(self, options: FunasrOptions, augment: AugmentSection) -> None:
        super().__init__(options, augment)
        self._place = str(options.pretrained)  # names the model in error messages
        self._architecture: Architecture | None = None
        # `build` fills this before it adds LoRA. It maps each tensor's name to the name that checkpoints store it
        # under. The two differ only for tied weights, which are stored once, under their first name.
        self._stored_names: dict[str, str] = {}
        # `pretrained_weights` fills this with the names in model.pt for which the network has no tensor.
        self._unused_weights: list[str] = []

    @property
    def architecture(self) -> Architecture:
        assert self._architecture is not None, "restore has not been called"
        return self._architecture

    # ---- The job's keys

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        is_config_alone = str(model.get("pretrained")).lower().endswith(CONFIG_SUFFIXES)
        is_from_scratch = is_config_alone and "init_from" not in model
        return {
            "augment.speeds": [1.0],  # no speed perturbation
            "optim.lr": _LR_FROM_SCRATCH if is_from_scratch else _LR_FOR_FINE_TUNING,
            "train.valid_at_start": not is_from_scratch,  # gives the score that fine-tuning has to beat
            "checkpoint.exclude": [tensors.FROZEN_PARTS],
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        keys = suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)
        source, _ = keys["model.pretrained"]  # the value, and its comment in the job file
        if isinstance(source, str):  # a hub id; a local model is a Path
            keys["model.hub"] = ("ms", "it is downloaded from ModelScope; hf is Hugging Face")
        elif source.is_file():  # a config alone, without weights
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
        """Yields rules that warn of keys with no effect. `is_fitted` says whether `restore` has loaded the assets."""
        source = self.options.pretrained
        if is_fitted:
            lacks_code = files.REMOTE_CODE not in self.assets
        elif isinstance(source, Path):
            folder = source.parent if source.is_file() else source
            lacks_code = not (folder / files.REMOTE_CODE).is_file()
        else:
            lacks_code = False  # unknown until the model is downloaded
        yield Rule("model.hub", isinstance(source, Path), "since model.pretrained is on this machine")
        yield Rule("model.trust_remote_code", lacks_code, "since the model has no model.py")

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        """Yields rules that warn of job keys with no effect. Each has the keys, its condition, and the reason."""
        specaugment_keys = "model.config.specaug model.config.specaug_conf"
        yield Rule(specaugment_keys, not job.augment.enabled, "with augment.enabled = false")
        overridden_keys = " ".join(f"model.config.{key}" for key in building.OVERRIDDEN_KEYS)
        yield Rule(overridden_keys, True, "since the job's own keys decide that")
        if facts is not None:
            is_inherited = any(name in facts.inherited_assets for name in (files.TOKEN_LIST, files.SENTENCEPIECE))
            yield Rule("model.vocabulary_size", is_inherited, VOCABULARY_IS_INHERITED)
            has_llm = self.config.get("tokenizer") == "HuggingfaceTokenizer"
            yield Rule("model.allow_unknown", has_llm, "since a language model can write any text")

    def check_decoding(self, settings: DecodeSection) -> None:
        self._refuse_keys_of_other_architectures("decode", settings)

    def _refuse_keys_of_other_architectures(self, section_name: str, section: Any) -> None:
        """Raises `UserError` if the job's section changes a key that only another architecture reads."""
        for architecture in ARCHITECTURES.values():
            for key in architecture.exclusive_job_keys:
                key_section, _, name = key.partition(".")
                if key_section != section_name or key in self.architecture.exclusive_job_keys:
                    continue
                if getattr(section, name) != type(section).model_fields[name].default:
                    raise UserError(f"{key} has no effect on a {self.config['model']}. Remove it.")

    def notes(self) -> list[str]:
        notes = [f"FunASR's {self.config['model']}; of its config, only the keys of the model are read"]
        if not self._has_weights and self.options.init_from is None:
            notes.append("it has no model.pt, so it starts from random weights")
        if config_utils.get(self.config, "llm_conf.use_lora") and not self.options.lora:
            notes.append("llm_conf.use_lora adds no adapters here; model.lora does")
        notes += self.architecture.notes()
        if self._unused_weights:
            count = format_count(len(self._unused_weights), "tensor")
            notes.append(f"{count} with no place in the model: {format_list(self._unused_weights, 3)}")
        return notes

    # ---- Assets

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns the assets of a new run. `kept` holds those that come from the checkpoint in `model.init_from`."""
        return fitting.fit_assets(self.options, corpus, seed, kept)

    def restore(self, assets: Mapping[str, bytes]) -> None:
        """Reads the config from the assets, and builds the tokenizer and the architecture.

        With `model.trust_remote_code`, it also runs the `model.py` that came with the model.
        """
        description = json.loads(assets[files.DESCRIPTION])
        self.assets = assets
        self.config: Config = description["config"]
        self._identity: dict[str, str] = description["about"]  # the `name` and perhaps the `revision` of the model
        self._has_weights: bool = description["has_weights"]
        self.origin = self._pinned_name or self._place  # names the weights in the run's summary

        if self.options.trust_remote_code and files.REMOTE_CODE in assets:
            library.run_remote_code(assets[files.REMOTE_CODE], self._place)
        architecture_class = find_architecture(self.config, self._place)
        with files.config_with_files(self.config, assets) as config_with_paths:
            tokenizer = building.build_tokenizer(config_with_paths, self._place)
        self._architecture = architecture_class(self.config, tokenizer, self.options, self._place)

        self._frontend_settings = FrontendSettings.from_config(self.config, self._place)
        self.sample_rate = self._frontend_settings.fs
        self._min_samples = self._frontend_settings.min_samples(self._architecture.min_stacks())
        config_items = config_utils.leaves(self.config)
        # A skipped block gets no gradient in that step, which DDP has to be told to expect.
        self.skips_parameters = any(value for key, value in config_items if key.endswith(_LAYER_DROP_KEYS))
        self._refuse_keys_of_other_architectures("model", self.options)

    # ---- The network and its first weights

    def build(self) -> Network:
        with files.config_with_files(self.config, self.assets) as config_with_paths:
            input_size = self._frontend_settings.stack_width
            funasr_model = building.build_funasr_model(
                config_with_paths, self.architecture.tokenizer, input_size, self._place
            )
        if not self.augment.enabled and hasattr(funasr_model, "specaug"):
            funasr_model.specaug = None  # FunASR's models apply SpecAugment themselves, unless this is None
        frontend = Frontend(self._frontend_settings, self.assets.get(files.CMVN))
        network = self.architecture.build_network(funasr_model, frontend)
        self._stored_names = tensors.map_stored_names(network)
        if self.options.batch_norm == "fixed":
            _fix_batch_norms(network)
        self._add_lora(network)
        return network.train()

    def _add_lora(self, network: Network) -> None:
        """If the job has `model.lora`, freezes the top-level modules that it names and adds adapters to them."""
        settings = self.options.lora
        if not settings:
            return
        possible_parts = self.architecture.lora_parts
        lora.check_parts(settings, possible_parts)
        default_parts = ["llm"] if "llm" in possible_parts else list(possible_parts)
        parts = settings.parts or default_parts
        for part in parts:
            network.get_submodule(part).requires_grad_(False)
        lora.add_adapters(network, self.blocks(network), parts, settings)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Returns the repeated layers, without those of Nano's `ctc_decoder`, which no forward pass here runs.

        The trainer shards and compiles these one by one. The method recurses, so `model` may be any submodule.
        """
        if funasr_private.is_block_list(model):
            return list(model.children())
        if isinstance(model, Network):
            parts = [part for name, part in model.named_children() if name != "ctc_decoder"]
            return [block for part in parts for block in self.blocks(part)]
        return super().blocks(model)

    @property
    def _pinned_name(self) -> str | None:
        """`repository@commit` if the model is from Hugging Face, which can supply the very same weights again."""
        if "revision" not in self._identity:
            return None
        return f"{self._identity['name']}@{self._identity['revision']}"

    @property
    def bases(self) -> list[Mapping[str, str]]:
        """The name and revision of the pretrained model that training starts from, if it has weights."""
        return [self._identity] if self._has_weights else []

    def pretrained_weights(self, pinned_only: bool = False) -> dict[str, Tensor]:
        """Returns the weights in the model's `model.pt`. Unless `pinned_only` is set, call `build` first.

        With `pinned_only`, the result is empty unless the weights can be downloaded again from a fixed commit. A run
        need not store its own copy of frozen tensors that are "pinned" in this way.
        """
        # A model with its own code is never pinned, since reading such a checkpoint would run that code unasked.
        if pinned_only and (self._pinned_name is None or self.options.trust_remote_code):
            return {}
        origin = Origin.open(self._pinned_name or self.options.pretrained, self.options.hub, self.options.config)
        weights = read_weights(origin)
        if pinned_only:
            return weights

        stored_names = self._stored_names
        used_weights = {stored_names[name]: tensor for name, tensor in weights.items() if name in stored_names}
        needed_names = dict.fromkeys(stored_names.values())  # each once, in the model's order
        missing = [name for name in needed_names if name not in used_weights]
        if origin.weights_path and missing:  # with no weights file, the network is meant to start random
            raise UserError(
                f"{origin.weights_path} lacks weights that fit its config, which would stay random: "
                f"{format_list(missing)}. "
                "To take only some, name the config in model.pretrained, with model.init_from and model.init_exclude."
            )
        self._unused_weights = [name for name in weights if name not in stored_names]
        return used_weights

    # ---- Micro-batches and decoding

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        """Returns why training must leave the utterance out, or None if it can be trained on."""
        samples = round(seconds * self.sample_rate)
        if samples < self._frontend_settings.frame_samples:
            return Problem(
                f"shorter than one {self._frontend_settings.frame_length} ms frame", f"{seconds * 1000:.0f} ms"
            )
        return self.architecture.find_problem(utterance, self._frontend_settings.count_stacks(samples))

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        """Returns the network's inputs. A wave that is too short for the encoder is lengthened with silence."""
        sample_counts = [max(len(wave), self._min_samples) for wave in waves]
        stacks = [self._frontend_settings.count_stacks(samples) for samples in sample_counts]
        return {
            "waves": torch.from_numpy(pad_waves(waves, self._min_samples)),
            "frames": torch.tensor([self._frontend_settings.count_frames(samples) for samples in sample_counts]),
            "seconds": [samples / self.sample_rate for samples in sample_counts],
            **self.architecture.collate(utterances, stacks),
        }

    def count(self, inputs: Inputs) -> int:
        """Returns the number of tokens or utterances that the batch's loss is summed over."""
        return inputs["count"]

    @property
    def metrics(self) -> tuple[str, ...]:
        """The architecture's metrics or, before `restore`, those that any architecture has."""
        return self._architecture.metrics if self._architecture else tuple(FUNASR_METRIC_NAMES)

    @property
    def methods(self) -> tuple[str, ...]:
        """The architecture's decoding methods or, before `restore`, those that any architecture has."""
        return self._architecture.methods if self._architecture else ("beam", "greedy", CTC_BEAM)

    @property
    def biased_methods(self) -> tuple[str, ...]:
        return self._architecture.biased_methods if self._architecture else ()

    @property
    def token_texts(self) -> TokenTexts:
        return self.architecture.token_texts

    @property
    def decodes_token_by_token(self) -> bool:
        """True only for Fun-ASR-Nano, whose config names a language model."""
        return "llm" in self.config

    def decode(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> Sequence[str | Transcript]:
        if settings.method == CTC_BEAM:
            return self.architecture.decode_with_ctc_beam(model, inputs, settings)
        return self.architecture.decode(model, inputs, settings)

    @property
    def has_word_times(self) -> bool:
        return self.architecture.has_word_times

    def decode_with_words(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> Sequence[str | Transcript]:
        return self.architecture.decode_with_words(model, inputs, settings)


def _fix_batch_norms(network: Network) -> None:
    """Keeps the running statistics of every batch normalisation as they are."""
    norms = [module for module in network.modules() if torch_private.is_batch_norm(module)]
    if not norms:
        raise UserError("model.batch_norm has no effect: the model has no batch normalisation. Remove it.")
    for norm in norms:
        tensors.freeze_statistics(norm)

"""A FunASR training config as the keys of a job, and a list of every option that has no equivalent."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from accel_asr.errors import UserError
from accel_asr.job.values import absolute, model_source
from accel_asr.models.funasr import config as configs
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.models.weights.pickles import find_pickle

_ENGINE = "the launcher chooses the engine (see `accel-asr configs`)"
_BATCHING = "our plan sorts, batches and shuffles in one way"
_TEXT_LIMIT = "text is limited only by what the model can align"
_WHY_NOT = {
    **dict.fromkeys(["use_ddp", "use_fsdp", "use_deepspeed", "deepspeed_config", "backend", "device"], _ENGINE),
    **dict.fromkeys(["batch_sampler", "buffer_size", "sort_size", "shuffle", "batch_size_sample_max"], _BATCHING),
    **dict.fromkeys(["max_token_length", "min_token_length", "max_target_length", "min_target_length"], _TEXT_LIMIT),
    **dict.fromkeys(["dataset", "index_ds", "IndexDSJsonl", "dataloader"], "the manifest's format is detected"),
    "resume": "a run always continues",
    "retry": "unreadable audio is counted, never replaced",
    "output_dir": "a run needs a folder of its own",
    "disable_update": "nothing checks for updates",
    "wandb_token": "run `wandb login`; no token is written to a job",
    "total_steps": "the decay ends with the run",
    "grad_clip_type": "the 2-norm is clipped",
}
_OVERRULED = {
    "ctc_conf.ignore_nan_grad": "rows that CTC cannot align are left out beforehand, and counted",
    "llm_conf.llm_dtype": "train.precision holds for all parts",
    "ctc_decoder_conf.init_param_path": "model.init_from loads weights",
}
_OPTIMIZERS = {"adam": "adam", "fairseq_adam": "adamw", "adamw": "adamw", "sgd": "sgd"}
_SCHEDULES = {
    "warmuplr": "inverse-sqrt",
    "noamlr": "inverse-sqrt",
    "custom_lambdalr": "linear",
    "tri_stage": "tri-stage",
}
_PLAIN: dict[str, tuple[str, Any]] = {
    "seed": ("seed", int),
    "enable_tf32": ("train.tf32", bool),
    "train_conf.keep_nbest_models": ("checkpoint.keep_best", int),
    "dataset_conf.num_workers": ("data.workers", int),
    "dataset_conf.data_split_num": ("data.slices", int),
}
_INTERVALS = {
    "log_interval": "train.log_every",
    "validate_interval": "train.valid_every",
    "save_checkpoint_interval": "checkpoint.every",
}
_FRAMES_PER_SECOND = 100
_AT_DOTS = "a pattern matches at dots; end it in * to match any start"


@dataclass
class Translation:
    path: Path
    left: dict[str, Any]  # the options that nothing has taken
    keys: CommentedKeys = field(default_factory=dict)
    whys: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Path, pretrained: Path | str | None = None) -> "Translation":
        """`source` is a config or a model's folder. Paths among the keys are absolute."""
        path = source / "config.yaml" if source.is_dir() else source
        config = configs.read_config(path)
        options = {name: one for name, one in configs.leaves(config) if one is not None}
        made = cls(path, {name: one for name, one in options.items() if not configs.is_of_the_model(name)})
        made._model(config, source, pretrained)
        made._overruled(options)
        made._tensors(config)
        made._data(config)
        made._optimizer()
        made._course(config)
        for option, (key, kind) in _PLAIN.items():
            made._put(key, made._take(option, kind))
        return made

    @property
    def without_equivalent(self) -> list[str]:
        lines = []
        for name, value in self.left.items():
            last = name.rpartition(".")[2]
            shown = "..." if last == "wandb_token" else json.dumps(value, ensure_ascii=False)
            why = self.whys.get(name) or _WHY_NOT.get(last)
            lines.append(f"{name} = {shown}" + f": {why}" * bool(why))
        return lines

    def _take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self.left:
            return default
        try:
            return TypeAdapter(kind).validate_python(value := self.left.pop(name))
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Input ").partition(",")[0]
            raise UserError(f"{self.path}: {name} {wanted}, not {json.dumps(value)[:60]}.") from None

    def _put(self, key: str, value: Any, comment: str = "") -> None:
        if value is not None and value != [] and value != {}:
            self.keys[key] = (value, comment)

    def _names(self, name: str) -> list[str]:
        value = self._take(name, str | list[str | None], [])
        return [str(one).strip().strip(".") for one in (value.split(",") if isinstance(value, str) else value)]

    def _patterns(self, name: str) -> list[str]:
        return [one.removeprefix("module.") for one in self._names(name) if one.lower() not in ("", "none")]

    def _path(self, name: str) -> Path | None:
        """FunASR starts a relative path at the folder that it runs in."""
        if (value := self._take(name, str)) is None:
            return None
        places = [absolute(value.replace("\\", "/"), start) for start in (Path.cwd(), self.path.parent)]
        return next((one for one in places if one.exists()), places[0])

    def _model(self, config: configs.Config, source: Path, pretrained: Path | str | None) -> None:
        self._put("model.family", "funasr")
        weights, comment = self._path("init_param"), "the network, its tokens and its weights"
        if pretrained is not None:
            self.left |= {name: one for name, one in configs.leaves(config) if configs.is_of_the_model(name)}
            self.whys |= {name: "model.pretrained has its own" for name in self.left if configs.is_of_the_model(name)}
        elif "model_conf" not in config and not any(name.endswith("encoder") for name in config):
            if config.get("model") is None:
                raise UserError(f'{self.path}: this has no "model" key. Name the model with --pretrained.')
            pretrained = model_source(str(config["model"]), self.path.parent)
            changes = {name: one for name, one in configs.leaves(config) if configs.is_of_the_model(name)}
            self._put(
                "model.config", {name: one for name, one in changes.items() if name != "model" and one is not None}
            )
        elif source.is_dir() or (self.path.name == "config.yaml" and not weights and find_pickle(self.path.parent)):
            if weights:
                self.left["init_param"] = config["init_param"]
                self.whys["init_param"] = "the folder's own weights are used; model.init_from takes others"
            pretrained, weights = self.path.parent, None
        else:
            pretrained, comment = self.path, "the network and its tokens" + ", with random weights" * (not weights)
        self._put("model.pretrained", pretrained, comment)
        if isinstance(pretrained, str):
            self._put(
                "model.hub", "hf" if self._take("hub", str) in ("hf", "huggingface") else "ms", "it is downloaded"
            )
        self._put("model.init_from", weights)
        if self.left.get("trust_remote_code"):
            self.whys["trust_remote_code"] = "if you trust its model.py, set model.trust_remote_code yourself"

    def _overruled(self, options: dict[str, Any]) -> None:
        """CommentedKeys of the model that the job decides in its place."""
        if any(options.get(f"{part}_conf.activation_checkpoint") for part in ("llm", "audio_encoder")):
            self._put("train.gradient_checkpointing", True)
        for name, why in _OVERRULED.items():
            if options.get(name):
                self.left[name], self.whys[name] = options[name], why

    def _tensors(self, config: configs.Config) -> None:
        if "model.init_from" in self.keys:
            self._put("model.init_exclude", self._patterns("excludes"), _AT_DOTS)
            names = ["" if one.lower() == "none" else one for one in self._names("scope_map")]
            if len(names) % 2:
                raise UserError(f"{self.path}: scope_map should hold pairs of an old and a new prefix.")
            pairs = zip(names[::2], names[1::2], strict=True)
            self._put("model.init_rename", {old: new for old, new in pairs if (old, new) != ("module", "")})
        else:
            self.whys |= dict.fromkeys(["excludes", "scope_map"], "it applies to model.init_from, and there is none")
        self._put("model.freeze", self._patterns("freeze_param"))
        self._put("checkpoint.exclude", self._patterns("train_conf.effective_save_name_excludes"), _AT_DOTS)
        if configs.get(config, "llm_conf.use_lora"):
            given = configs.get(config, "llm_conf.lora_conf", {})
            theirs = {"rank": ("r", 16), "alpha": ("lora_alpha", 32), "dropout": ("lora_dropout", 0.05)}
            theirs["layers"] = ("target_modules", ["q_proj", "v_proj"])  # type: ignore[assignment]
            self._put("model.lora", {ours: configs.get(given, name, usual) for ours, (name, usual) in theirs.items()})
        if self.left.get("lora_only"):
            self.whys["lora_only"] = "name the other parts in model.freeze"

    def _data(self, config: configs.Config) -> None:
        self._put("data.train", self._path("train_data_set_list"))
        self._put("data.valid", self._path("valid_data_set_list"))
        is_by_example = self._take("dataset_conf.batch_type", str, "example") == "example"
        if size := self._take("dataset_conf.batch_size", int):
            rough = "its batch_size, read as 10 ms frames; Nano counts tokens, so check it"
            comment = rough if config.get("model") == "FunASRNano" else "padded audio"
            if is_by_example:
                self._put("data.batch_size", size)
            else:
                self._put("data.batch_seconds", size / _FRAMES_PER_SECOND, comment)
        for end in ("min", "max") if config.get("model") != "FunASRNano" else ():
            frames = self._take(f"dataset_conf.{end}_source_length", int)
            self._put(f"data.{end}_seconds", frames / _FRAMES_PER_SECOND if frames else None)
        speeds = "dataset_conf.preprocessor_speech_conf.speed_perturb"
        if self.left.get("dataset_conf.preprocessor_speech") == "SpeechPreprocessSpeedPerturb":
            self._take("dataset_conf.preprocessor_speech", str)
            self._put("augment.speeds", self._take(speeds, list[float]))

    def _choice(self, name: str, known: dict[str, str], default: str) -> str:
        if (chosen := str(self.left.get(name, default)).lower()) not in known:
            self.whys[name] = f"the job has {known[default]} in its place"
            return default
        self.left.pop(name, None)
        return chosen

    def _optimizer(self) -> None:
        name, schedule = self._choice("optim", _OPTIMIZERS, "adam"), self._choice("scheduler", _SCHEDULES, "warmuplr")
        rate = self._take("optim_conf.lr", float, 0.1 if name == "sgd" else 1e-3)
        warmup = round(self._take("scheduler_conf.warmup_steps", float, 25_000)) if schedule != "tri_stage" else None
        if schedule == "noamlr":
            rate /= math.sqrt(self._take("scheduler_conf.model_size", float, 320) * max(warmup or 1, 1))
        self._put("optim.name", _OPTIMIZERS[name])
        self._put("optim.lr", rate, "the peak of noamlr" * (schedule == "noamlr"))
        self._put("optim.schedule", _SCHEDULES[schedule])
        self._put("optim.warmup_steps", warmup)
        decay = self._take("optim_conf.weight_decay", float, 0.01 if name == "adamw" else 0.0)
        self._put("optim.weight_decay", decay, "here not on biases and norms" * bool(decay))
        if name == "sgd":
            self._put("optim.momentum", self._take("optim_conf.momentum", float))
        else:
            self._put("optim.betas", self._take("optim_conf.betas", list[float], [0.9, 0.999]))
            self._put("optim.eps", self._take("optim_conf.eps", float))
        self._put("optim.clip_norm", max(self._take("train_conf.grad_clip", float, 10.0), 0.0))

    def _course(self, config: configs.Config) -> None:
        self._put("train.epochs", self._take("train_conf.max_epoch", int, 100))
        self._put("train.accumulate", accumulate := self._take("train_conf.accum_grad", int))
        halves = [name for name in ("fp16", "bf16") if self._take(f"train_conf.use_{name}", bool)]
        self._put("train.precision", halves[-1] if halves else "fp32", "auto is bf16 on a GPU" * (not halves))
        for name, key in _INTERVALS.items():
            if (batches := self._take(f"train_conf.{name}", int)) is not None:
                self._put(key, max(batches // max(accumulate or 1, 1), 1), "steps")
        if "train.valid_every" in self.keys and self.left.get("train_conf.early_stopping_patience"):
            self.whys["train_conf.early_stopping_patience"] = "train.patience counts validations, not epochs"
        elif "data.valid" in self.keys:
            self._put("train.patience", self._take("train_conf.early_stopping_patience", int) or None)
        else:
            self.whys["train_conf.early_stopping_patience"] = "set train.patience once there is a data.valid"
        self._put("checkpoint.average_best", self._take("train_conf.avg_nbest_model", int, 10))
        metric = self._take("train_conf.avg_keep_nbest_models_type", str, "acc")
        if metric == "acc" and config.get("model") not in ("Paraformer", "Conformer", "Transformer", "FunASRNano"):
            self._put("checkpoint.metric", "auto", "the error rate, since not every model has an acc")
        else:
            self._put("checkpoint.metric", metric, "wer or cer ranks by the decoded text")
        if self._take("train_conf.use_wandb", bool):
            self._put("log.trackers", ["tensorboard", "wandb"])

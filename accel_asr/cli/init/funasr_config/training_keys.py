"""Translates the options of a FunASR config for the data, the optimizer, the training loop and the checkpoints.

An "option" is a setting of FunASR's config, and a "key" is a setting of a job. `Translator.take` reads an option and
marks it as translated, and `Translator.put` sets a key unless its value is None. The default that is passed to `take`
is FunASR's own, since a job's default may differ, and the job should train as the config would.
`peek` reads an option without marking it. Options that are never taken are listed for the user as untranslated, and
`explain` gives the reason that is shown beside one.
"""

import math
from typing import Any

from accel_asr.cli.init.funasr_config.translator import Translator

_FRAMES_PER_SECOND = 100  # FunASR measures audio in 10 ms frames
_NANO = "FunASRNano"  # this model measures its input in tokens instead
# FunASR ranks checkpoints by `acc` by default. These models are known to report that metric. SenseVoice does not.
_MODELS_WITH_ACCURACY = ("Paraformer", "Conformer", "Transformer", _NANO)

# These two map FunASR's names to the job's. Despite its name, fairseq_adam decays the weights as AdamW does.
_OPTIMIZERS = {"adam": "adam", "fairseq_adam": "adamw", "adamw": "adamw", "sgd": "sgd"}
_SCHEDULES = {
    "warmuplr": "inverse-sqrt",
    "noamlr": "inverse-sqrt",
    "custom_lambdalr": "linear",
    "tri_stage": "tri-stage",
}
# Options that count micro-batches, and their keys, which count optimizer steps.
_INTERVALS = {
    "train_conf.log_interval": "train.log_every",
    "train_conf.validate_interval": "train.valid_every",
    "train_conf.save_checkpoint_interval": "checkpoint.every",
}
# Options whose value a job takes unchanged, each with its key and its type.
_RENAMED_OPTIONS: dict[str, tuple[str, type]] = {
    "seed": ("seed", int),
    "enable_tf32": ("train.tf32", bool),
    "train_conf.keep_nbest_models": ("checkpoint.keep_best", int),
    "dataset_conf.num_workers": ("data.workers", int),
    "dataset_conf.data_split_num": ("data.slices", int),
}


def translate_data(translator: Translator) -> None:
    """Translates the manifests, the batch size, the length limits and the speed perturbation."""
    is_nano = translator.config.get("model") == _NANO
    translator.put("data.train", translator.take_path("train_data_set_list"))
    translator.put("data.valid", translator.take_path("valid_data_set_list"))

    counts_utterances = translator.take("dataset_conf.batch_type", str, "example") == "example"
    batch_size = translator.take("dataset_conf.batch_size", int)
    if batch_size and counts_utterances:
        translator.put("data.batch_size", batch_size)
    elif batch_size:
        comment = "its batch_size, read as 10 ms frames; Nano counts tokens, so check it" if is_nano else "padded audio"
        translator.put("data.batch_seconds", batch_size / _FRAMES_PER_SECOND, comment)

    if not is_nano:  # Nano's limits count tokens, which cannot be converted to seconds
        for limit in ("min", "max"):
            if frames := translator.take(f"dataset_conf.{limit}_source_length", int):
                translator.put(f"data.{limit}_seconds", frames / _FRAMES_PER_SECOND)

    if translator.peek("dataset_conf.preprocessor_speech") == "SpeechPreprocessSpeedPerturb":
        translator.take("dataset_conf.preprocessor_speech", str)  # any other preprocessor stays untranslated
        speeds = translator.take("dataset_conf.preprocessor_speech_conf.speed_perturb", list[float])
        translator.put("augment.speeds", speeds)


def translate_optimizer(translator: Translator) -> None:
    """Translates the optimizer, its learning-rate schedule and the gradient clipping."""
    optimizer = _take_choice(translator, "optim", _OPTIMIZERS, default="adam")
    scheduler = _take_choice(translator, "scheduler", _SCHEDULES, default="warmuplr")
    translator.put("optim.name", _OPTIMIZERS[optimizer])
    _translate_schedule(translator, scheduler, default_lr=0.1 if optimizer == "sgd" else 1e-3)

    # `optimizer` is FunASR's name. Only torch's AdamW has a decay by default, so fairseq_adam gets 0.
    weight_decay = translator.take("optim_conf.weight_decay", float, 0.01 if optimizer == "adamw" else 0.0)
    translator.put("optim.weight_decay", weight_decay, "here not on biases and norms" if weight_decay else "")
    if optimizer == "sgd":
        translator.put("optim.momentum", translator.take("optim_conf.momentum", float))
    else:
        translator.put("optim.betas", translator.take("optim_conf.betas", list[float], [0.9, 0.999]))
        translator.put("optim.eps", translator.take("optim_conf.eps", float))
    # FunASR turns clipping off with any value up to 0, and a job with 0.
    translator.put("optim.clip_norm", max(translator.take("train_conf.grad_clip", float, 10.0), 0.0))


def _take_choice(translator: Translator, option: str, equivalents: dict[str, str], default: str) -> str:
    """Takes an option whose value should be a key of `equivalents`, and returns that value in lower case.

    If the value has no equivalent, the option stays untranslated and `default` is returned.
    """
    choice = str(translator.peek(option, default)).lower()
    if choice not in equivalents:
        translator.explain(option, f"the job has {equivalents[default]} in its place")
        return default
    translator.take(option, Any)
    return choice


def _translate_schedule(translator: Translator, scheduler: str, default_lr: float) -> None:
    """Sets the peak learning rate, the schedule and the warm-up."""
    lr = translator.take("optim_conf.lr", float, default_lr)
    warmup_steps = None
    if scheduler != "tri_stage":  # FunASR's tri_stage scheduler has no warmup_steps
        warmup_steps = round(translator.take("scheduler_conf.warmup_steps", float, 25_000))
    comment = ""
    if scheduler == "noamlr":  # its `lr` is a factor on a curve that peaks at 1 / sqrt(model_size * warmup_steps)
        model_size = translator.take("scheduler_conf.model_size", float, 320)
        lr /= math.sqrt(model_size * max(warmup_steps or 1, 1))  # no warm-up counts as one step, not to divide by 0
        comment = "the peak of noamlr"
    translator.put("optim.lr", lr, comment)
    translator.put("optim.schedule", _SCHEDULES[scheduler])
    translator.put("optim.warmup_steps", warmup_steps)


def translate_loop(translator: Translator) -> None:
    """Translates the run's length, gradient accumulation, precision, intervals and early stopping."""
    translator.put("train.epochs", translator.take("train_conf.max_epoch", int, 100))
    accumulate = translator.take("train_conf.accum_grad", int)
    translator.put("train.accumulate", accumulate)

    use_fp16 = translator.take("train_conf.use_fp16", bool)
    use_bf16 = translator.take("train_conf.use_bf16", bool)
    if use_bf16:
        translator.put("train.precision", "bf16")
    elif use_fp16:
        translator.put("train.precision", "fp16")
    else:
        translator.put("train.precision", "fp32", "auto is bf16 on a GPU")

    batches_per_step = max(accumulate or 1, 1)
    for option, key in _INTERVALS.items():
        batches = translator.take(option, int)
        if batches is not None:
            translator.put(key, max(batches // batches_per_step, 1), "steps")

    patience_option = "train_conf.early_stopping_patience"
    # FunASR's patience counts epochs, and a job's counts validations. The two agree only if the job validates once
    # per epoch, which it does when `train.valid_every` is not set.
    if "train.valid_every" in translator.keys and translator.peek(patience_option):
        translator.explain(patience_option, "train.patience counts validations, not epochs")
    elif "data.valid" in translator.keys:
        translator.put("train.patience", translator.take(patience_option, int) or None)  # 0 is off, the default
    else:
        translator.explain(patience_option, "set train.patience once there is a data.valid")


def translate_checkpoints(translator: Translator) -> None:
    """Translates how checkpoints are ranked and averaged, and whether metrics go to Weights & Biases."""
    translator.put("checkpoint.average_best", translator.take("train_conf.avg_nbest_model", int, 10))
    metric = translator.take("train_conf.avg_keep_nbest_models_type", str, "acc")
    if metric == "acc" and translator.config.get("model") not in _MODELS_WITH_ACCURACY:
        translator.put("checkpoint.metric", "auto", "the error rate, since not every model has an acc")
    else:
        translator.put("checkpoint.metric", metric, "wer or cer ranks by the decoded text")
    if translator.take("train_conf.use_wandb", bool):
        translator.put("log.trackers", ["tensorboard", "wandb"])


def translate_renamed_options(translator: Translator) -> None:
    """Translates the options that differ from a job's keys in nothing but their name."""
    for option, (key, value_type) in _RENAMED_OPTIONS.items():
        translator.put(key, translator.take(option, value_type))

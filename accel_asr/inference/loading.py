"""Finds and loads the model that a command's MODEL argument names.

MODEL is a checkpoint, an average of checkpoints, a run's folder, or a pretrained model's folder or hub id. A run stands
for its result, which is its average or its best checkpoint, whichever validates better.

The rest of the code needs a job (the settings of a job.toml) for every model. A checkpoint stores one, and a pretrained
model gets a placeholder. The job names the model's family, which is the code for one kind of model, such as Whisper.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from accel_asr.checkpoint import store
from accel_asr.checkpoint.base import weights_with_base
from accel_asr.checkpoint.folder import Checkpoint, is_checkpoint
from accel_asr.checkpoint.lookup import find_model
from accel_asr.checkpoint.weights import load_weights, match_pretrained, match_weights
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.amd_linear import speed_up_linear_layers
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.kernels import choose_kernels
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.placeholder import DEVICE, placeholder_job
from accel_asr.job.schema import MANIFEST_READING_KEYS
from accel_asr.job.source import JobSource, flatten, parse_override
from accel_asr.job.values import absolute, model_source
from accel_asr.models.biasing.options import job_without_biasing
from accel_asr.models.family import Family
from accel_asr.models.ineffective_keys import BEAM_WITH_GREEDY, ineffective_override_warnings
from accel_asr.models.migration import migrate
from accel_asr.models.registry import family_for_pretrained, has_model_config, refuse_nemo_file
from accel_asr.models.resolution import decode_settings, family_of, resolve_job, restore_assets
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.models.weights.tensors import cast_to_half
from accel_asr.run_dir import consent
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.patterns import matches
from accel_asr.utils.terminal import show_warning
from accel_asr.utils.text import format_list

# What `--set` may change for any model. "decode" covers that whole section.
_SETTABLE_KEYS = (
    "decode",
    "data.batch_seconds",
    "data.batch_size",
    "data.workers",
    *MANIFEST_READING_KEYS,
    "data.subtitles",
    "data.join",
    "data.max_seconds",
    "data.max_gap_seconds",
    "data.gap_share",
    "data.find_speech",
    consent.CODE_DIR,
    DEVICE,
)
_MAX_LISTED_KEYS = 12
_FULL_PRECISION = DecodingPrecision("fp32", tf32=False)
_NO_MANIFEST = "-/-"  # fills the required `data.train` in a pretrained model's placeholder job, and is never read

T = TypeVar("T")


@dataclass(frozen=True)
class ResolvedModel:
    """All that is known about a model before its weights are loaded."""

    name: str  # the checkpoint's path, or the pretrained model's name
    job: Job  # with the overrides of `--set`
    family: Family  # with its assets, such as the vocabulary
    checkpoint: Checkpoint | None  # None for a pretrained model


def retry_if_pruned(name: str, ranks: Ranks, load: Callable[[], T]) -> T:
    """Returns `load()`, which is called again if MODEL is a live run that has pruned the checkpoint meanwhile.

    Several ranks could not agree on when to retry, so they try only once.
    """
    if ranks.world_size > 1:
        return load()
    return store.retry_if_pruned(RunDir(absolute(name)), load)


def open_model(name: str, overrides: Sequence[str], ranks: Ranks, to_export: bool = False) -> ResolvedModel:
    """Resolves MODEL and checks the overrides of `--set`. All ranks call this together.

    With `to_export`, it refuses a run whose result validates no better than the model that it started from. The job
    then has no hotwords and no language model, since no export holds those.
    """
    refuse_nemo_file(name, "MODEL")
    path = absolute(name)
    override_keys = list(dict(map(parse_override, overrides)))
    names_a_hub = "model.hub" in override_keys  # if so, MODEL is taken for an id on that hub unless the path exists
    if _is_pretrained(name, path, names_a_hub):
        checkpoint = None
        job = _pretrained_job(name, overrides, names_a_hub)
    else:
        checkpoint = ranks.on_main(lambda: find_model(path, show_warning, must_beat_base=to_export))
        name = str(checkpoint.path)
        job = _checkpoint_job(checkpoint, overrides, None if is_checkpoint(path) else RunDir(path))

    if to_export:
        job = job_without_biasing(job)
    model = ResolvedModel(name, job, family_of(job), checkpoint)
    _refuse_unsettable_keys(model, override_keys)
    _restore_assets(model, ranks)
    if "decode.beam" in override_keys and decode_settings(job.decode, model.family).method == "greedy":
        raise UserError(BEAM_WITH_GREEDY)
    if ranks.is_main:
        _warn_of_ineffective_overrides(model, override_keys)
    if checkpoint is None and not model.family.bases:  # `bases` lists the pretrained models that give it weights
        raise UserError(f"{name} has no weights, such as a model.pt.")
    return model


def load_model(
    family: Family,
    checkpoint: Checkpoint | None,
    base: Path | None,
    device: torch.device,
    precision: DecodingPrecision = _FULL_PRECISION,
) -> nn.Module:
    """Returns the model on the device, in eval mode. Without a checkpoint, it has the family's pretrained weights.

    A checkpoint may leave out frozen tensors (`checkpoint.exclude`), and then records where to load them from. If
    those tensors have moved, `base` (the value of `--base`) gives their new place. If `precision` is fp16 or bf16, they
    are held in that type, as they were in training.
    """
    choose_kernels(device, precision.tf32)
    model, weights = build_with_unread_weights(family, checkpoint, base)
    if precision.half_type is not None and checkpoint is not None and checkpoint.state.excluded:
        cast_to_half(model, set(checkpoint.state.excluded.keys), precision.half_type)
    load_weights(model, weights)
    speed_up_linear_layers(model, device)
    return model.to(device).eval()


def build_with_unread_weights(
    family: Family, checkpoint: Checkpoint | None, base: Path | None
) -> tuple[nn.Module, LazyTensors]:
    """Returns a new model, and the weights that `load_model` would load into it."""
    model = family.build()
    if checkpoint is not None:
        return model, match_weights(model, weights_with_base(checkpoint, base), checkpoint.path)
    if base is not None:
        raise UserError("--base has no effect: a pretrained model leaves out no tensors.")
    return model, match_pretrained(model, family.pretrained_weights())


def _is_pretrained(name: str, path: Path, names_a_hub: bool) -> bool:
    """Returns whether MODEL is a pretrained model's folder or a hub id, and not something that training wrote."""
    if path.exists():
        return has_model_config(path) and not (is_checkpoint(path) or RunDir(path).is_run())
    if names_a_hub:
        return True
    # "runs/typo" looks like a hub id. It is taken for a mistyped path if the folder "runs" exists.
    looks_like_hub_id = "/" in name and not path.parent.exists()
    return looks_like_hub_id and isinstance(model_source(name, None), str)  # it gives a `Path` for all but a hub id


def _pretrained_job(name: str, overrides: Sequence[str], names_a_hub: bool) -> Job:
    source = model_source(name, None)
    family = family_for_pretrained(source, "MODEL", names_a_hub=names_a_hub)
    model_section = {"family": family, "pretrained": str(source)}
    return resolve_job(placeholder_job({"train": _NO_MANIFEST}, overrides, model_section))


def _checkpoint_job(checkpoint: Checkpoint, overrides: Sequence[str], named_run: RunDir | None) -> Job:
    """Returns the checkpoint's job. If MODEL is a run, [decode] comes from the run: a resume may have changed it."""
    source = migrate(JobSource(checkpoint.job_file, overrides))
    if named_run is not None and named_run.job_file.is_file():
        run_source = migrate(JobSource(named_run.job_file, overrides))
        source = source.with_section("decode", run_source.table["decode"])
    # A stored job can make us run code, such as that in `model.code_dir`. This raises unless `--set` has allowed it.
    consent.require(source, source.overrides, consent.FOR_THE_MODEL, checkpoint.run.path if checkpoint.run else None)
    return resolve_job(source)


def _refuse_unsettable_keys(model: ResolvedModel, override_keys: Collection[str]) -> None:
    settable = [*_SETTABLE_KEYS, *(f"model.{key}" for key in model.family.decoding_options)]
    if model.checkpoint is None:  # a pretrained model's weights may be a pickle, while a checkpoint's never are
        settable.append("model.allow_pickle")
    for key in override_keys:
        if not any(matches(pattern, key) for pattern in settable):
            choices = format_list(settable, _MAX_LISTED_KEYS)
            raise UserError(f"--set {key} has no effect on a trained model. You can set {choices}.")


def _restore_assets(model: ResolvedModel, ranks: Ranks) -> None:
    """Loads the assets, which are files such as the vocabulary, into `model.family`. All ranks call this together."""
    if model.checkpoint is not None:
        assets = model.checkpoint.assets
    else:
        # `fit(corpus, seed, inherited assets)` derives the assets from training data. Given an empty corpus, it takes
        # them from the pretrained model.
        assets = ranks.on_main(lambda: model.family.fit(Corpus([], np.zeros(0)), 0, {}))
    restore_assets(model.family, assets, model.job)


def _warn_of_ineffective_overrides(model: ResolvedModel, override_keys: Collection[str]) -> None:
    keys = list(override_keys)
    if model.checkpoint is not None:
        stored_settings = flatten(JobSource(model.checkpoint.job_file).table)
        if consent.REMOTE_CODE in consent.required_permissions(stored_settings):
            keys.remove(consent.REMOTE_CODE)  # the user had to give this key for the stored job to be opened at all
    for warning in ineffective_override_warnings(model.job, model.family, keys, is_pretrained=model.checkpoint is None):
        show_warning(warning)

"""What MODEL stands for in a command, and loading it."""

from collections.abc import Callable, Sequence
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
from accel_asr.checkpoint.weights import load_pretrained, load_weights
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.kernels import choose_kernels
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.placeholder import DEVICE, placeholder_job
from accel_asr.job.source import JobSource, flatten, parse_override
from accel_asr.job.values import absolute, model_source
from accel_asr.models import ineffective_keys
from accel_asr.models.family import Family
from accel_asr.models.family_table import family_for_pretrained, has_model_config
from accel_asr.models.migration import migrate
from accel_asr.models.registry import decode_settings, family_of, resolve_job, restore_assets
from accel_asr.models.weights.tensors import cast_to_half
from accel_asr.run_dir import consent
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.patterns import matches
from accel_asr.utils.terminal import show_warning
from accel_asr.utils.text import format_list

_DATA_KEYS: tuple[str, ...] = (
    "batch_seconds",
    "batch_size",
    "workers",
    "audio_root",
    "audio_column",
    "text_column",
    "encoding",
    "allow_pipes",
    "cache_dir",
)
_DATA_KEYS += ("subtitles", "join", "max_seconds", "max_gap_seconds", "gap_share", "find_speech")
_SETTABLE = ("decode", *(f"data.{name}" for name in _DATA_KEYS), consent.CODE_DIR, DEVICE)
_EXACT = DecodingPrecision("fp32", tf32=False)
_PICKLE, _HUB = "model.allow_pickle", "model.hub"

T = TypeVar("T")


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    job: Job
    family: Family  # with its assets
    checkpoint: Checkpoint | None  # None for a pretrained model


def retry_if_pruned(name: str, ranks: Ranks, load: Callable[[], T]) -> T:
    """Loads again if a live run prunes the chosen checkpoint. Several ranks could not agree on when to."""
    return store.retry_if_pruned(RunDir(absolute(name)), load) if ranks.world_size == 1 else load()


def open_model(name: str, overrides: Sequence[str], ranks: Ranks, must_beat_base: bool = False) -> ResolvedModel:
    path = absolute(name)
    if _is_pretrained(name, path) or (not path.exists() and _HUB in dict(map(parse_override, overrides))):
        checkpoint, job = None, _pretrained_job(name, overrides)
    else:
        checkpoint = ranks.on_main(lambda: find_model(path, show_warning, must_beat_base))
        name, job = str(checkpoint.path), _job_of(checkpoint, overrides, None if is_checkpoint(path) else RunDir(path))
    family = family_of(job)
    settable = [*_SETTABLE, *(f"model.{key}" for key in family.decoding_options), *[_PICKLE] * (checkpoint is None)]
    for key, _ in map(parse_override, overrides):
        if not any(matches(one, key) for one in settable):
            raise UserError(f"--set {key} has no effect on a trained model. You can set {format_list(settable, 12)}.")
    nothing = Corpus([], np.zeros(0))
    restore_assets(family, checkpoint.assets if checkpoint else ranks.on_main(lambda: family.fit(nothing, 0, {})), job)
    if "decode.beam" in dict(map(parse_override, overrides)) and decode_settings(job.decode, family).method == "greedy":
        raise UserError(ineffective_keys.BEAM_WITH_GREEDY)
    if ranks.is_main:
        given = [key for key, _ in map(parse_override, overrides)]
        if checkpoint and consent.REMOTE_CODE in consent.needs(flatten(JobSource(checkpoint.job_file).table)):
            given.remove(consent.REMOTE_CODE)  # the stored job demands it
        for warning in ineffective_keys.ineffective_override_warnings(
            job, family, given, is_pretrained=checkpoint is None
        ):
            show_warning(warning)
    if checkpoint is None and not family.bases:
        raise UserError(f"{name} has no weights, such as a model.pt.")
    return ResolvedModel(name, job, family, checkpoint)


def _is_pretrained(name: str, path: Path) -> bool:
    """A name that starts with a folder that is here, such as runs/typo, is taken for a path."""
    if path.exists():
        return has_model_config(path) and not (is_checkpoint(path) or RunDir(path).is_run())
    return "/" in name and not path.parent.exists() and isinstance(model_source(name, None), str)


def _pretrained_job(name: str, overrides: Sequence[str]) -> Job:
    source = model_source(name, None)
    family = family_for_pretrained(source, "MODEL", names_a_hub=_HUB in dict(map(parse_override, overrides)))
    model = {"family": family, "pretrained": str(source)}
    return resolve_job(placeholder_job({"train": "-/-"}, overrides, model))


def _job_of(checkpoint: Checkpoint, overrides: Sequence[str], named_run: RunDir | None) -> Job:
    """A run's result decodes as the run does now: a resume may have changed that since the checkpoint."""
    source = migrate(JobSource(checkpoint.job_file, overrides))
    if named_run is not None and named_run.job_file.is_file():
        source.table["decode"] = migrate(JobSource(named_run.job_file, overrides)).table["decode"]
    consent.require(source, source.overrides, consent.FOR_THE_MODEL, checkpoint.run.path if checkpoint.run else None)
    return resolve_job(source)


def load_model(
    family: Family,
    checkpoint: Checkpoint | None,
    base: Path | None,
    device: torch.device,
    precision: DecodingPrecision = _EXACT,
) -> nn.Module:
    """In half precision, a frozen base is held in half precision, as it was in training."""
    choose_kernels(device, precision.tf32)
    model = family.build()
    if checkpoint is None:
        if base is not None:
            raise UserError("--base has no effect: a pretrained model leaves out no tensors.")
        load_pretrained(model, family.pretrained_weights())
    else:
        load_weights(model, weights_with_base(checkpoint, base), checkpoint.path)
        if precision.half_type is not None and checkpoint.state.excluded:
            cast_to_half(model, set(checkpoint.state.excluded.keys), precision.half_type)
    return model.to(device).eval()

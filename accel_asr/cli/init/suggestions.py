"""Suggests the keys of a job that do not depend on the model: its sets, what to validate on, and its batches.

Each function returns `CommentedKeys`: a dict from a dotted key, such as `data.train`, to its value and the comment
that goes beside it in the job file. The keys for the model come from its family's `suggest`.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal

from accel_asr.cli.init.dataset_layout import DatasetLayout, set_name
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.engine import memory
from accel_asr.engine.devices import choose_device_type
from accel_asr.job.placeholder import device_setting
from accel_asr.models.suggestions import CommentedKeys

_HOLD_OUT_SHARE = 0.1
_MAX_HELD_OUT_ROWS = 3000
_MIN_HOLD_OUT_GROUPS = 3  # speakers or recordings. With fewer, holding one out would take too much of the data.
_ROWS_PER_SLICE = 5_000_000


def suggest_sets(layout: DatasetLayout, user_settings: Mapping[str, Any]) -> CommentedKeys:
    """Returns the keys that name the sets of the layout. `user_settings`, from --set, are merged into them later."""
    keys: CommentedKeys = {"data.train": (_train_value(layout), "")}
    if not layout.valid and len(layout.train_rows) > 0:
        keys |= _suggest_hold_out(layout.train_rows, user_settings)
    for key, manifests in (("data.valid", layout.valid), ("data.test", layout.test)):
        user_adds_sets = any(name.startswith(f"{key}.") for name in user_settings)  # as in --set data.test.noisy=PATH
        paths = list(manifests)
        if user_adds_sets:
            paths = [path for path in paths if path not in layout.user_manifests]
        named_sets = _name_sets(paths)
        if len(named_sets) == 1 and not user_adds_sets:
            keys[key] = (paths[0], "")
        elif named_sets:
            keys[key] = (named_sets, "")
    if layout.audio_roots.shared:
        keys["data.audio_root"] = (layout.audio_roots.shared, "where the manifests' relative paths start")
    return keys


def _train_value(layout: DatasetLayout) -> Any:
    """Returns the value of `data.train`: one path, or a list in which a manifest with its own audio root is a table."""
    roots = layout.audio_roots.per_manifest
    entries = [{"path": path, "audio_root": roots[path]} if path in roots else path for path in layout.train]
    return entries if roots or len(entries) > 1 else entries[0]


def _name_sets(paths: list[Path]) -> dict[str, Path]:
    """Returns the manifests by their short names. If a name is taken, the file's name or a number tells them apart."""
    named_sets: dict[str, Path] = {}
    for path in paths:
        numbered_names = (f"{set_name(path)}-{number}" for number in itertools.count(2))
        candidates = itertools.chain([set_name(path), path.name], numbered_names)
        free_name = next(name for name in candidates if name not in named_sets)
        named_sets[free_name] = path
    return named_sets


def _suggest_hold_out(rows: Rows, user_settings: Mapping[str, Any]) -> CommentedKeys:
    """Returns the keys that hold out a part of the training rows, for data that has no validation set."""
    keys: CommentedKeys = {}
    user_chose_validation = "data.valid" in user_settings or "data.hold_out" in user_settings
    if len(rows) > 1 and not user_chose_validation:
        share = min(_HOLD_OUT_SHARE, _MAX_HELD_OUT_ROWS / len(rows))
        rounded_share = float(f"{share:.1g}")  # to one significant digit
        keys["data.hold_out"] = (rounded_share, "the data has no validation set, so this share is kept back")
    elif not user_settings.get("data.hold_out"):
        return {}
    unit = _choose_hold_out_unit(rows)
    if unit != "utterance":
        keys["data.hold_out_by"] = (unit, f"no {unit} is on both sides")
    return keys


def _choose_hold_out_unit(rows: Rows) -> str:
    """Returns the value for `data.hold_out_by` that makes the validation set least like the training set."""
    recording_count = len(np.unique(rows.column("recording")))
    # Rows with a span are packed into a container such as a tar shard. They share a file without being one recording.
    is_packed = bool(rows[0].span)
    if rows.has_cues and not is_packed and recording_count > 1:
        return "recording"
    speakers = rows.column("speaker")  # 0 for a row that names none
    if speakers.all() and len(np.unique(speakers)) >= _MIN_HOLD_OUT_GROUPS:
        return "speaker"
    if not is_packed and _MIN_HOLD_OUT_GROUPS <= recording_count < len(rows):
        return "recording"
    return "utterance"


def suggest_slices(corpus: Corpus) -> CommentedKeys:
    """Returns `data.slices` for a corpus of so many rows that planning a whole epoch would take much memory."""
    if len(corpus) <= 2 * _ROWS_PER_SLICE:
        return {}
    return {"data.slices": (len(corpus) // _ROWS_PER_SLICE, "an epoch visits the corpus in parts, to save memory")}


def suggest_gpu_batches(overrides: Sequence[str]) -> CommentedKeys:
    """Returns `data.batch_seconds = "auto"` if the job will run on a GPU. The families' defaults suit a CPU."""
    device = device_setting(overrides)
    comment = "the first launch finds the largest micro-batch for the GPU"
    if device in ("auto", "cuda") and choose_device_type("auto") == "cuda":
        memory_size = decimal(memory.total_bytes(torch.device("cuda")))
        return {"data.batch_seconds": ("auto", f"{comment} ({torch.cuda.get_device_name()}, {memory_size})")}
    if device == "cuda":  # the job is meant for another machine
        return {"data.batch_seconds": ("auto", comment)}
    return {}

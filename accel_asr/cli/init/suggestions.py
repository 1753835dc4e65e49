"""Suggests the keys of a job that do not depend on the model: its sets, what to validate on, and its batches.

Each function returns `CommentedKeys`: a dict from a dotted key, such as `data.train`, to its value and the comment
that goes beside it in the job file. The keys for the model come from its family's `suggest`.
A row is one utterance of a manifest. `user_settings` holds the values of --set by dotted key, and the caller later
applies these values on top of the suggested keys. A family is a kind of model, such as Conformer or Whisper.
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
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.engine import memory
from accel_asr.engine.devices import choose_device_type
from accel_asr.job.placeholder import device_setting
from accel_asr.models.suggestions import CommentedKeys

# A rule of thumb: hold out a tenth of the rows, but at most about 3000, since each validation decodes them all.
_HOLD_OUT_SHARE = 0.1
_MAX_HELD_OUT_ROWS = 3000
# A group is all rows of one speaker or of one recording. With fewer groups, holding one out takes much of the data.
_MIN_HOLD_OUT_GROUPS = 3
_MIN_RECORDINGS_WITH_CUES = 2  # the fewest that training accepts: one to hold out, and one to train on
_ROWS_PER_SLICE = 5_000_000  # a rule of thumb. The memory for planning an epoch grows with the rows of a slice.


def suggest_sets(layout: DatasetLayout, user_settings: Mapping[str, Any]) -> CommentedKeys:
    """Returns the keys that name the training, validation and test manifests which were found in the data."""
    keys: CommentedKeys = {"data.train": (_train_value(layout), "")}
    if not layout.valid and len(layout.train_rows) > 0:
        keys |= _suggest_hold_out(layout.train_rows, user_settings)
    for key, manifests in (("data.valid", layout.valid), ("data.test", layout.test)):
        keys |= _suggest_scored_sets(key, list(manifests), layout.user_manifests, user_settings)
    if layout.audio_roots.shared:
        keys["data.audio_root"] = (layout.audio_roots.shared, "where the manifests' relative paths start")
    return keys


def _train_value(layout: DatasetLayout) -> Any:
    """Returns the value of `data.train`: one path, or a list.

    In the list, a manifest that needs its own folder for its relative audio paths is a dict with that `audio_root`.
    """
    roots = layout.audio_roots.per_manifest
    entries = [{"path": path, "audio_root": roots[path]} if path in roots else path for path in layout.train]
    return entries if roots or len(entries) > 1 else entries[0]


def _suggest_scored_sets(
    key: str, paths: list[Path], user_manifests: set[Path], user_settings: Mapping[str, Any]
) -> CommentedKeys:
    """Returns `key`, which is `data.valid` or `data.test`, with one path or with a dict of named paths.

    `user_manifests` are the paths that --set names. If there is no manifest to suggest, the result is empty.
    """
    user_adds_named_sets = any(name.startswith(f"{key}.") for name in user_settings)
    if user_adds_named_sets:
        # `--set data.test.noisy=PATH` later adds an entry to this value. So the value must be a dict even for one
        # manifest, and must omit PATH, which would otherwise be in it twice.
        paths = [path for path in paths if path not in user_manifests]
    elif len(paths) == 1:
        return {key: (paths[0], "")}
    return {key: (_name_sets(paths), "")} if paths else {}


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
    user_chose_validation = "data.valid" in user_settings or "data.hold_out" in user_settings
    suggests_share = len(rows) > 1 and not user_chose_validation  # if there is only one row, it is trained on
    user_gave_share = bool(user_settings.get("data.hold_out"))  # `--set data.hold_out=0` turns holding out off
    if not suggests_share and not user_gave_share:
        return {}  # nothing is held out, and a job refuses `hold_out_by` without `hold_out`

    keys: CommentedKeys = {}
    if suggests_share:
        share = min(_HOLD_OUT_SHARE, _MAX_HELD_OUT_ROWS / len(rows))
        rounded_share = float(f"{share:.1g}")  # to one significant digit
        keys["data.hold_out"] = (rounded_share, "the data has no validation set, so this share is kept back")
    unit = _choose_hold_out_unit(rows)
    if unit != "utterance":  # the default need not be written
        keys["data.hold_out_by"] = (unit, f"no {unit} is in both training and validation")
    return keys


def _choose_hold_out_unit(rows: Rows) -> str:
    """Returns the value for `data.hold_out_by` that makes the validation set least like the training set.

    The first of these rules that applies decides:
    1. Data with cues, which are timed lines of text such as subtitles, is split by recording. Its rows are segments of
       long recordings, and the segments of one recording must stay together even if the rows name speakers. So this
       rule needs only two recordings, where the next rules need three groups. One of the two is then held out whole.
    2. If every row names its speaker, and there are enough speakers, the data is split by speaker.
    3. If some rows share an audio file, and there are enough files, the data is split by recording.
    4. Otherwise single utterances are held out.
    """
    recording_count = len(np.unique(rows.column("recording")))  # this column holds a hash of the audio file's path
    # A span is a range of bytes in a container such as a tar shard. Such rows share a file without being one recording.
    is_packed = bool(rows[0].span) or rows.has_flag(Flag.IN_SHARD).any()
    if rows.has_cues and not is_packed and recording_count >= _MIN_RECORDINGS_WITH_CUES:
        return "recording"
    speakers = rows.column("speaker")  # a hash of each row's speaker, or 0 if the row names none
    if speakers.all() and len(np.unique(speakers)) >= _MIN_HOLD_OUT_GROUPS:
        return "speaker"
    rows_share_recordings = recording_count < len(rows)
    if not is_packed and rows_share_recordings and recording_count >= _MIN_HOLD_OUT_GROUPS:
        return "recording"
    return "utterance"


def suggest_slices(corpus: Corpus) -> CommentedKeys:
    """Returns `data.slices` for a corpus of so many rows that planning a whole epoch would take much memory.

    A slice is a fixed part of the corpus. Training shuffles and batches one slice at a time.
    """
    if len(corpus) <= 2 * _ROWS_PER_SLICE:  # slicing starts once there are enough rows for two full slices
        return {}
    return {"data.slices": (len(corpus) // _ROWS_PER_SLICE, "an epoch visits the corpus in parts, to save memory")}


def suggest_gpu_batches(overrides: Sequence[str]) -> CommentedKeys:
    """Returns `data.batch_seconds = "auto"` if the job will run on a GPU. The families' defaults suit a CPU."""
    device = device_setting(overrides)
    comment = "the first launch finds the largest micro-batch for the GPU"
    if device in ("auto", "cuda") and _can_use_cuda():
        memory_size = decimal(memory.total_bytes(torch.device("cuda")))
        return {"data.batch_seconds": ("auto", f"{comment} ({torch.cuda.get_device_name()}, {memory_size})")}
    if device == "cuda":  # there is no GPU to use here, so the job is meant for another machine
        return {"data.batch_seconds": ("auto", comment)}
    return {}


def _can_use_cuda() -> bool:
    """Returns whether torch sees a CUDA GPU on this machine, and the launcher does not ask for the CPU."""
    return choose_device_type("auto") == "cuda"

"""The keys that `init` suggests for some data, each with its comment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from accel_asr.cli.init.dataset_layout import DatasetLayout, set_name
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine import memory
from accel_asr.engine.devices import choose_device_type
from accel_asr.job.placeholder import device_setting
from accel_asr.models.suggestions import CommentedKeys

_SLICE_ROWS = 5_000_000


def set_keys(survey: DatasetLayout, given: Mapping[str, Any]) -> CommentedKeys:
    """For the sets that were found. `--set` adds its own later."""
    own_roots = survey.roots.own
    train = [{"path": path, "audio_root": own_roots[path]} if path in own_roots else path for path in survey.train]
    keys: CommentedKeys = {"data.train": (train if own_roots or len(train) > 1 else train[0], "")}
    if not survey.valid and len(survey.rows) > 1 and not {"data.valid", "data.hold_out"} & set(given):
        share, by = survey.hold_out()
        keys["data.hold_out"] = (share, "the data has no validation set, so this share is kept back")
        keys |= {"data.hold_out_by": (by, f"no {by} is on both sides")} if by != "utterance" else {}
    elif not survey.valid and given.get("data.hold_out") and (by := survey.hold_out()[1]) != "utterance":
        keys["data.hold_out_by"] = (by, f"no {by} is on both sides")
    for kind, sets in (("valid", survey.valid), ("test", survey.test)):
        gets_more = any(name.startswith(f"data.{kind}.") for name in given)
        named = dict[str, Path]()
        for path in sets:
            if not (gets_more and path in survey.chosen):
                named[path.name if set_name(path) in named else set_name(path)] = path
        if named:
            keys[f"data.{kind}"] = (named if gets_more or len(named) > 1 else next(iter(sets)), "")
    if survey.roots.shared:
        keys["data.audio_root"] = (survey.roots.shared, "where the manifests' relative paths start")
    return keys


def slice_keys(corpus: Corpus) -> CommentedKeys:
    if len(corpus) <= 2 * _SLICE_ROWS:
        return {}
    return {"data.slices": (len(corpus) // _SLICE_ROWS, "an epoch visits the corpus in parts, to save memory")}


def gpu_budget(overrides: Sequence[str]) -> CommentedKeys:
    """For a job that will take a GPU. The families' own budgets are sized for a CPU."""
    setting, comment = device_setting(overrides), "the first start finds the largest micro-batch for the GPU"
    if setting in ("auto", "cuda") and choose_device_type("auto") == "cuda":
        size = decimal(memory.total(torch.device("cuda")))
        return {"data.batch_seconds": ("auto", f"{comment} ({torch.cuda.get_device_name()}, {size})")}
    return {"data.batch_seconds": ("auto", comment)} if setting == "cuda" else {}

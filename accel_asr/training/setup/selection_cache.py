"""Caches which training rows a model can use, since checking every row of a large corpus takes minutes."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from accel_asr.data.index.rows import Rows
from accel_asr.data.sampling.selection import Selection
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.utils import disk
from accel_asr.utils.terminal import show_progress

# The keys of [data] that affect a selection.
_DATA_KEYS = {"min_seconds", "max_seconds", "hold_out", "hold_out_by", "hold_out_order", "allow_overlap"}
_NAME_DIGEST_LENGTH = 24


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def selection_folder(job: Job, family: Family, assets: Mapping[str, bytes], train: Rows, scored: Rows) -> Path:
    """Returns the folder for this selection, inside the index (the cache on disk) of the first training manifest.

    Its name is a digest of everything that the selection can depend on, including the family's source code and its
    `assets`, which are files such as the vocabulary.
    `scored` holds the validation and test rows, whose audio is kept out of training.
    """
    family_classes = [cls for cls in type(family).__mro__ if issubclass(cls, Family)]
    source_files = sorted({Path(inspect.getfile(cls)) for cls in family_classes})
    contents = [assets[name] for name in sorted(assets)] + [path.read_bytes() for path in source_files]
    dependencies = [
        [index.folder.name for index in (*train.indexes, *scored.indexes)],
        job.data.model_dump(include=_DATA_KEYS),
        job.model.model_dump(mode="json"),
        [hashlib.sha256(content).hexdigest() for content in contents],
    ]
    return train.indexes[0].folder / f"selection-{json_digest(dependencies)[:_NAME_DIGEST_LENGTH]}"


def load_or_select(folder: Path, train: Rows, select: Callable[[], Selection]) -> Selection:
    """Returns the selection that is cached in `folder`. If there is none, it calls `select` and caches the result."""
    with disk.lock(Path(f"{folder}.lock")):
        selection = Selection.load(folder, train)
        if selection is None:
            show_progress(f"Checking {len(train):,} utterances against the model. Later starts will not need to.")
            select().save(folder)
            selection = Selection.load(folder, train)  # a loaded selection stays on disk, and takes no memory
    assert selection is not None
    return selection

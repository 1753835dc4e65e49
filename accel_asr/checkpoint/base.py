"""Finds and verifies a checkpoint's base: the frozen tensors that `checkpoint.exclude` leaves out of it.

Those tensors never change, so a run stores them once, in its `base` folder. Tensors that a model hub has at a fixed
revision ("pinned" ones) are not stored at all. Each checkpoint records a digest of its base, to detect a wrong one.
"""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import Excluded
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource, flatten
from accel_asr.models.resolution import family_of, resolve_job
from accel_asr.models.weights.files import weight_files
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.models.weights.streaming import open_tensors, tensor_bytes
from accel_asr.models.weights.tensors import name_without_lora
from accel_asr.run_dir import consent
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.patterns import parts
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)


def tensor_digest(tensors: LazyTensors, names: Iterable[str]) -> str:
    """Returns a SHA-256 of the named tensors' names, types, shapes and values, whichever files hold them."""
    digest = hashlib.sha256()
    for name in sorted(names):
        tensor = tensors[name]
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()


def locate_base(checkpoint: Checkpoint, base_flag: Path | None) -> Path:
    """Returns the folder or file that holds the checkpoint's stored base, or raises if there is none.

    `base_flag` is `--base`, which may name a run, a folder of weights or one file. Without it, the base is looked for
    beside the checkpoint, and then where it was when the checkpoint was written.
    """
    excluded = checkpoint.state.excluded
    assert excluded is not None
    if base_flag is not None:
        candidates = [RunDir(base_flag).base, base_flag]
    else:
        # For a checkpoint that was copied out of its run, this looks for a folder named `base` next to it.
        run = checkpoint.run or RunDir(checkpoint.path.parent)
        candidates = [run.base, Path(excluded.base)]
    for candidate in candidates:
        if candidate.is_file() or weight_files(candidate):
            logger.debug("The base of %s is %s", checkpoint.path, candidate)
            return candidate
    searched = base_flag or " or ".join(map(str, dict.fromkeys(candidates)))
    raise UserError(
        f"{checkpoint.path} leaves out {_describe_excluded(excluded)}, and their base is not at {searched}. "
        "Point at it with --base PATH."
    )


def weights_with_base(checkpoint: Checkpoint, base: Path | None = None) -> LazyTensors:
    """Returns all of the model's weights, unread: the checkpoint's and its verified base's. `base` is `--base`."""
    excluded = checkpoint.state.excluded
    if excluded is None:
        if base is not None:
            raise UserError(f"--base has no effect: {checkpoint.path} leaves out no tensors.")
        return checkpoint.weights()
    if base is not None and not excluded.stored:
        raise UserError(
            f"--base has no effect: {checkpoint.path} takes {_describe_excluded(excluded)} from the hub's cache."
        )
    location = locate_base(checkpoint, base) if excluded.stored else None
    stored_tensors = _open_stored_tensors(location) if location else LazyTensors()
    pinned_tensors = _read_pinned_tensors(checkpoint, excluded.pinned) if excluded.pinned else LazyTensors()
    base_tensors = pinned_tensors | stored_tensors

    is_complete = all(name in base_tensors for name in excluded.keys)
    if not is_complete or tensor_digest(base_tensors, excluded.keys) != excluded.digest:
        subject = location or "The hub's model, as the cache holds it,"
        hint = "Point at the right one with --base PATH." if location else "Download it again."
        raise UserError(
            f"{subject} is not the base that {checkpoint.path} was trained on: "
            f"{_describe_excluded(excluded)} differ. {hint}"
        )
    return base_tensors.select(excluded.keys) | checkpoint.weights()


def _open_stored_tensors(location: Path) -> LazyTensors:
    return open_tensors([location] if location.is_file() else weight_files(location))


def _read_pinned_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> LazyTensors:
    """Returns those of the named tensors that the checkpoint's pretrained model has at its pinned hub revision."""
    source = JobSource(checkpoint.job_file)
    # The job (the run's settings) can name Python code of its own for the model, and `resolve_job` would run that code
    # without the user's consent. accel-asr never pins tensors for such a job, so only a forged checkpoint is refused.
    names_own_code = bool(consent.overrides(flatten(source.table), consent.FOR_THE_MODEL))
    if names_own_code:
        raise UserError(f"{checkpoint.path} has a base on a hub, which only a built-in family can have.")
    # The model family, such as Whisper, learns the hub revision from the checkpoint's assets (its small files).
    family = family_of(resolve_job(source))
    family.restore(checkpoint.assets)
    hub_tensors = LazyTensors.of(family.pretrained_weights(pinned_only=True))
    hub_names = {name: name_without_lora(name) for name in names}  # LoRA renames the layers that it wraps
    return hub_tensors.rename({name: hub_name for name, hub_name in hub_names.items() if hub_name in hub_tensors})


def _describe_excluded(excluded: Excluded) -> str:
    return f"the tensors of {format_list(parts(excluded.keys))} (from {excluded.origin})"

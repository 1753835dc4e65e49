"""`pack`, from its arguments to the shards."""

from collections.abc import Sequence
from pathlib import Path

from accel_asr.data import packing
from accel_asr.data.index import cache
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from accel_asr.job.placeholder import placeholder_job
from accel_asr.job.values import absolute
from accel_asr.models.registry import resolve_job
from accel_asr.run_dir import outputs
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_list

_SETTABLE = [
    f"data.{name}"
    for name in ("audio_root", "audio_column", "text_column", "encoding", "allow_pipes", "cache_dir", "max_left_out")
]


def pack(manifest: Path, target: Path, size: int, overrides: Sequence[str]) -> str:
    """Returns what was done, in words."""
    manifest = absolute(manifest)
    target = outputs.claim_folder(absolute(target)).path
    source = placeholder_job({"train": str(manifest)}, overrides)
    if unread := [name for name in source.overrides if name not in _SETTABLE]:
        raise UserError(f"--set {unread[0]} has no effect on packing. You can set {format_list(_SETTABLE, 10)}.")
    settings = resolve_job(source).data
    index = cache.open_index(
        manifest, ManifestOptions.of(settings), True, cache.cache_folder(settings.cache_dir), show_progress
    )
    faults = [fault for fault, _ in index.faults()]
    return packing.pack(Corpus.of(Rows([index])), faults, target, size, settings.max_left_out, show_progress)

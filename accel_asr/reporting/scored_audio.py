"""The audio behind a run's hypotheses, for the report.

It comes from the run's manifests. The hypotheses are not asked: they may be someone else's, and could name any file.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from accel_asr.data.index import cache
from accel_asr.data.index.building import hash_of
from accel_asr.data.index.manifest_index import isin_sorted
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.job.changes import relocated
from accel_asr.job.source import JobSource
from accel_asr.models.migration import migrate
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.terminal import show


def find_utterances(run: RunDir, event: str, name: str, keys: Collection[str]) -> list[Utterance]:
    """The rows with those keys in a validation or test set. There are none if its manifest cannot be read."""
    try:
        source = migrate(JobSource(run.job_file))
        settings = relocated(
            source.section("data", DataSection), Path(str(source.table.get("output_dir", run))), run.path
        )
        settings = settings.model_copy(update={"allow_pipes": False})
        sets = settings.valid if event == "valid" else settings.test
        if name in sets:
            manifests = [(sets[name], ManifestOptions.of(settings), False)]
        elif event == "valid" and settings.hold_out:
            manifests = [
                (one.path, ManifestOptions.of(settings, one.audio_root), settings.trust_duration)
                for one in settings.corpora
            ]
        else:
            return []
        folder = cache.cache_folder(settings.cache_dir if settings.cache_dir and settings.cache_dir.is_dir() else None)
        indexes = [cache.open_index(*manifest, folder, lambda text: show(text, error=True)) for manifest in manifests]
    except UserError:
        return []
    wanted = np.unique(np.array([hash_of(key) for key in keys], np.uint64))
    return [
        index.row(row)
        for index in indexes
        for row in np.flatnonzero(isin_sorted(index.columns["key"], wanted)).tolist()
    ]

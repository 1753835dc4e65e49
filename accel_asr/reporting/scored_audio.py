"""Finds the utterances behind a run's stored hypotheses, so that the HTML report can embed their audio.

The audio's paths come from the manifests in the run's job, never from the hypotheses. Those may be someone else's,
and could name any file of the user's.
"""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from accel_asr.data.index import cache
from accel_asr.data.index.hashes import hash_of, isin_sorted
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.job.changes import with_moved_paths
from accel_asr.job.source import JobSource
from accel_asr.models.migration import migrate
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.terminal import show_progress

logger = logging.getLogger(__name__)


def find_utterances(run: RunDir, event: str, set_name: str, keys: Collection[str]) -> list[Utterance]:
    """Returns the utterances with these keys in a "valid" or "test" set, or none if its manifest cannot be read."""
    try:
        indexes = _open_indexes(_read_data_settings(run), event, set_name)
    except UserError as error:
        logger.debug("The report has no audio for the %s set %s: %s", event, set_name, error)
        return []
    key_hashes = np.unique(np.array([hash_of(key) for key in keys], np.uint64))  # an index stores keys as hashes
    utterances = []
    for index in indexes:
        rows = np.flatnonzero(isin_sorted(index.columns["key"], key_hashes))
        utterances += [index.row(row) for row in rows.tolist()]
    return utterances


def _read_data_settings(run: RunDir) -> DataSection:
    """Returns the [data] section of the run's job, with its paths adjusted if the run has moved.

    Pipes are turned off, so that writing a report never runs a shell command from a manifest.
    """
    source = migrate(JobSource(run.job_file))
    original_run = Path(str(source.table.get("output_dir", run.path)))
    settings = with_moved_paths(source.section("data", DataSection), original_run, run.path)
    return settings.model_copy(update={"allow_pipes": False})


def _open_indexes(settings: DataSection, event: str, set_name: str) -> list[Index]:
    """Returns the index (the cached, parsed form) of each manifest that the set's utterances come from."""
    has_cache_dir = settings.cache_dir is not None and settings.cache_dir.is_dir()

    def open_index(manifest: Path, options: ManifestOptions, trust_duration: bool) -> Index:
        cache_folder = cache.cache_folder(settings.cache_dir if has_cache_dir else None)
        return cache.open_index(manifest, options, trust_duration, cache_folder, show_progress)

    manifests = settings.valid if event == "valid" else settings.test
    if set_name in manifests:
        return [open_index(manifests[set_name], ManifestOptions.of(settings), trust_duration=False)]
    if event == "valid" and settings.hold_out:  # the set is a part of the training data
        return [
            open_index(corpus.path, ManifestOptions.of(settings, corpus.audio_root), settings.trust_duration)
            for corpus in settings.corpora
        ]
    return []

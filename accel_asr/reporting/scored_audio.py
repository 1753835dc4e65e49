"""Finds the utterances that a run's stored hypotheses belong to, so that the HTML report can embed their audio.

The audio's paths come from the manifests in the run's job (its settings), never from the stored hypotheses. A run may
come from someone else, whose hypotheses could then name any file on this machine. An utterance's "key" is its ID, and a
manifest's "index" is its parsed form, which is built on first use and cached on the disk.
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
    # An index stores its keys as hashes. `np.unique` also sorts the wanted ones, as `isin_sorted` requires.
    key_hashes = np.unique(np.array([hash_of(key) for key in keys], np.uint64))
    utterances = []
    for index in indexes:
        rows = np.flatnonzero(isin_sorted(index.columns["key"], key_hashes))
        utterances += [index.row(row) for row in rows.tolist()]
    return utterances


def _read_data_settings(run: RunDir) -> DataSection:
    """Returns the [data] section of the run's job, with its paths adjusted if the run has moved.

    A manifest can give its audio as a shell command (a Kaldi-style pipe). That is turned off: a report never runs one.
    """
    source = migrate(JobSource(run.job_file))  # fills in the keys that a job of an earlier release lacks
    original_run = Path(str(source.table.get("output_dir", run.path)))
    settings = with_moved_paths(source.section("data", DataSection), original_run, run.path)
    return settings.model_copy(update={"allow_pipes": False})


def _open_indexes(settings: DataSection, event: str, set_name: str) -> list[Index]:
    """Returns the index of each manifest that the set's utterances come from."""
    # If the job's cache folder does not exist on this machine, the default one is used, and the job's is not created.
    has_cache_dir = settings.cache_dir is not None and settings.cache_dir.is_dir()

    def open_index(manifest: Path, options: ManifestOptions, trust_duration: bool) -> Index:
        cache_folder = cache.cache_folder(settings.cache_dir if has_cache_dir else None)
        return cache.open_index(manifest, options, trust_duration, cache_folder, show_progress)

    # `trust_duration` is part of an index's name in the cache. Passing the same values as training finds the indexes
    # that training built: False for validation and test sets, and the job's own setting for the training data.
    manifests = settings.valid if event == "valid" else settings.test
    if set_name in manifests:
        return [open_index(manifests[set_name], ManifestOptions.of(settings), trust_duration=False)]
    if event == "valid" and settings.hold_out:  # the set is a part of the training data
        return [
            open_index(corpus.path, ManifestOptions.of(settings, corpus.audio_root), settings.trust_duration)
            for corpus in settings.corpora
        ]
    return []

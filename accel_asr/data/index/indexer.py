"""Opens the indexes of a run's manifests on all ranks. An index is the parsed form of one manifest, in the cache."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from accel_asr.data.index import cache
from accel_asr.data.index.building import IndexSource
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_count


class Indexer:
    """Gives every rank the rows (utterances) of the training, validation and test manifests.

    The main rank finds or builds each index, and the other ranks open it. A machine that does not share the main rank's
    cache folder builds an equal index in its own. Opening an index is a collective operation, so all ranks must make
    the same calls in the same order.

    `used_before` has the names of the indexes that earlier launches of a resumed run used. Those are preferred, so that
    the run keeps its rows.
    """

    def __init__(self, ranks: Ranks, settings: DataSection, used_before: Collection[str] = ()) -> None:
        self.cache = cache.cache_folder(settings.cache_dir)
        self._ranks = ranks
        self._settings = settings
        self._used_before = used_before
        self._opened_names: list[str] = []

    @property
    def opened_names(self) -> list[str]:
        """The names of the indexes that any rank has opened so far. A run stores them, as the next `used_before`."""
        return list(self._opened_names)

    def training_rows(self) -> Rows:
        """Returns the rows of all manifests in `data.train`. Lines that gave no row are in each index's `faults`."""
        indexes = []
        for manifest in self._settings.corpora:
            options = ManifestOptions.of(self._settings, manifest.audio_root)
            indexes.append(self._open(IndexSource(manifest.path, options, self._settings.trust_duration)))
        return Rows(indexes)

    def scored_rows(self, path: Path, whole: bool = False) -> Rows:
        """Returns the rows of a validation or test manifest.

        A recording with subtitles is normally split into several rows. With `whole`, it is a single row.

        Raises `UserError` if any line is unusable, because an error rate on the remaining rows could not be compared
        with one on the full set.
        """
        index = self.measured_index(path, whole)
        for fault, _ in index.faults():  # raises at the first fault, if there is any
            count = format_count(index.about.faults, "utterance")
            raise UserError(f"{fault}\n{count} of {path} cannot be scored. `accel-asr check` names them all.")
        return Rows([index])

    def measured_index(self, path: Path, whole: bool = False, needs_text: bool = True) -> Index:
        """Returns the index of any manifest, with each row's length measured from its audio."""
        options = ManifestOptions.of(self._settings, whole=whole)
        if not needs_text:  # such rows are neither joined, nor searched for speech that their text lacks
            options = replace(options, needs_text=False, joining=Joining(which=False))
        return self._open(IndexSource(path, options, trust_duration=False))

    def _open(self, source: IndexSource) -> Index:
        name = self._ranks.on_main(lambda: self._find_or_build(source).folder.name)
        index = cache.open_existing(self.cache / name, source.options)
        if index is None:  # this machine has a cache folder of its own
            index = self._find_or_build(source)
        self._opened_names += self._ranks.all_gather(index.folder.name)
        return index

    def _find_or_build(self, source: IndexSource) -> Index:
        return cache.open_index_for_run(source, self.cache, show_progress, self._used_before)

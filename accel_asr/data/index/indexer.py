"""Opening the indexes of a job's manifests on all ranks."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from accel_asr.data.index import cache
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_count


class Indexer:
    """The main rank builds. A machine that does not see its cache builds the same in its own."""

    def __init__(self, ranks: Ranks, settings: DataSection, used_before: Collection[str] = ()) -> None:
        """`used_before` names the indexes that a resumed run has read its data through. Those are preferred."""
        self._ranks, self._settings, self._names = ranks, settings, list[str]()
        self.cache = cache.cache_folder(settings.cache_dir)
        self._used = used_before

    def _open(self, path: Path, options: ManifestOptions, trust: bool) -> Index:
        find = partial(cache.open_index, path, options, trust, self.cache, show_progress, self._used)
        name = self._ranks.on_main(lambda: find().folder.name)
        index = cache.existing(self.cache / name, options) or find()
        self._names += self._ranks.all_gather(index.folder.name)
        return index

    def training_rows(self) -> Rows:
        settings = self._settings
        options = [ManifestOptions.of(settings, one.audio_root) for one in settings.corpora]
        paths = [one.path for one in settings.corpora]
        return Rows([self._open(*one, settings.trust_duration) for one in zip(paths, options, strict=True)])

    def scored_rows(self, path: Path, whole: bool = False) -> Rows:
        """Nothing is left out of a set that is scored, or its scores would not compare."""
        index = self._open(path, ManifestOptions.of(self._settings, whole=whole), False)
        for fault, _ in index.faults():
            count = format_count(index.about.faults, "utterance")
            raise UserError(f"{fault}\n{count} of {path} cannot be scored. `accel-asr check` names them all.")
        return Rows([index])

    @property
    def opened_names(self) -> list[str]:
        """The names of the indexes that any rank has opened so far."""
        return list(self._names)

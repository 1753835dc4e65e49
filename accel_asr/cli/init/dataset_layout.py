"""What `init` finds out about some data: its sets, and what to validate on."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from accel_asr.data.index import cache
from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.manifests import splits
from accel_asr.data.manifests.audio_roots import AudioRoots
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils.terminal import show_progress

_HELD_SHARE, _MOST_HELD = 0.1, 3000
_FEWEST_GROUPS = 3


@dataclass
class DatasetLayout:
    train: dict[Path, Index] = field(default_factory=dict)
    valid: dict[Path, Index] = field(default_factory=dict)
    test: dict[Path, Index] = field(default_factory=dict)
    roots: AudioRoots = field(default_factory=AudioRoots)
    chosen: set[Path] = field(default_factory=set)  # the manifests that `--set` names
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: Path, settings: DataSection, given: Collection[str]) -> "DatasetLayout":
        """`given` are the keys of `--set`. The sets that they name take the place of those in the data."""
        survey, options = cls(), ManifestOptions.of(settings)
        sets = survey._find_sets(data, settings, given)
        own_roots = {corpus.path: corpus.audio_root for corpus in settings.corpora if corpus.audio_root}
        if settings.audio_root is None:
            rootless = [path for path in sets["train"] if path not in own_roots]
            survey.roots = AudioRoots.find(rootless, [*sets["valid"], *sets["test"]], options)
        for path in survey.chosen & survey.roots.own.keys():
            entry = f'{{ path = "{path}", audio_root = "{survey.roots.own[path]}" }}'
            raise UserError(f"The audio of {path} starts elsewhere than that of the other sets. Give it as {entry}.")
        own_roots |= survey.roots.own
        shared_root, folder = settings.audio_root or survey.roots.shared, cache.cache_folder(settings.cache_dir)
        for kind, paths in sets.items():
            for path in paths:
                rooted = replace(options, audio_root=own_roots.get(path, shared_root))
                if kind != "train" and path not in survey.chosen and not splits.first_rows(path, rooted):
                    survey.notes.append(f"{path} has no rows, so it is not used.")
                    continue
                trust = kind == "train" and settings.trust_duration
                getattr(survey, kind)[path] = cache.open_index(path, rooted, trust, folder, show_progress)
        survey._keep_apart()
        return survey

    def _find_sets(self, data: Path, settings: DataSection, given: Collection[str]) -> splits.Splits:
        found, self.notes = splits.find_splits(data, ManifestOptions.of(settings))
        if settings.hold_out:
            unused = found.pop("valid", [])
            self.notes += (f"{path} is not used, since data.hold_out takes its place." for path in unused)
        chosen = {"train": [], "valid": list(settings.valid.values()), "test": list(settings.test.values())}
        if "data.train" in given:
            chosen["train"] = [corpus.path for corpus in settings.corpora]
        self.chosen = {path for paths in chosen.values() for path in paths}
        return {
            kind: paths if f"data.{kind}" in given else [*found.get(kind, []), *paths] for kind, paths in chosen.items()
        }

    @property
    def rows(self) -> Rows:
        return Rows(list(self.train.values()))

    @property
    def scored_rows(self) -> Rows:
        return Rows([*self.valid.values(), *self.test.values()])

    def _keep_apart(self) -> None:
        """Corpora often come with a part of their training set for validation, and with that set both ways."""
        scored = [*self.valid.values(), *self.test.values()]
        candidates, self.train = sorted(self.train.items(), key=lambda one: (_shares(one[1], scored), -len(one[1]))), {}
        for path, index in candidates:
            if self.train and path not in self.chosen and _shares(index, [*self.train.values(), *scored]):
                self.notes.append(f"{path} shares audio with another set, so it is not used.")
            else:
                self.train[path] = index
        self.train = dict(sorted(self.train.items()))
        for path, index in list(self.valid.items()):
            is_most = len(self.rows.shared_with(Rows([index]))) > len(self.rows) / 2  # training would leave those out
            if is_most and path not in self.chosen:
                self.notes.append(f"{path} is most of the training data, so it is not used for validation.")
                del self.valid[path]

    def hold_out(self) -> tuple[float, str]:
        """The share, and what is held out whole."""
        rows = self.rows
        share = float(f"{min(_HELD_SHARE, _MOST_HELD / len(rows)):.1g}")
        if rows.has_cues and not rows[0].span and len(np.unique(rows.column("recording"))) > 1:
            return share, "recording"
        if (speakers := rows.column("speaker")).all() and _can_spare_one(speakers):
            return share, "speaker"
        recordings = rows.column("recording")
        if not rows[0].span and len(np.unique(recordings)) < len(rows) and _can_spare_one(recordings):
            return share, "recording"
        return share, "utterance"


def _shares(index: Index, others: list[Index]) -> bool:
    return bool(others) and len(Rows([index]).shared_with(Rows(others))) > 0


def _can_spare_one(groups: np.ndarray) -> bool:
    return len(np.unique(groups)) >= _FEWEST_GROUPS


def set_name(path: Path) -> str:
    return re.sub(r"[^\w-]+", "", path.name.partition(".")[0].replace("wav", "")).strip("_-") or "set"

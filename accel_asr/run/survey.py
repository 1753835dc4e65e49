"""What `init` finds out about some data: its sets, and what to validate on."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from accel_asr.data import cache, splits
from accel_asr.data.corpus import Rows
from accel_asr.data.formats.reading import Options
from accel_asr.data.index import Index
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.run.indexer import tell

_HELD_SHARE, _MOST_HELD = 0.1, 3000
_FEWEST_GROUPS = 3


@dataclass
class Survey:
    train: dict[Path, Index] = field(default_factory=dict)
    valid: dict[Path, Index] = field(default_factory=dict)
    test: dict[Path, Index] = field(default_factory=dict)
    audio_root: Path | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: Path, settings: DataSection) -> "Survey":
        found, notes = splits.find_splits(data, options := Options.of(settings))
        survey = cls(notes=notes)
        survey.audio_root = settings.audio_root or splits.find_audio_root(found["train"][0], options)
        options, folder = replace(options, audio_root=survey.audio_root), cache.cache_folder(settings.cache_dir)
        for kind, paths in found.items():
            for path in paths:
                if kind != "train" and not splits.first_rows(path, options):
                    survey.notes.append(f"{path} has no rows, so it is not used.")
                    continue
                trust = kind == "train" and settings.trust_duration
                getattr(survey, kind)[path] = index = cache.open_index(path, options, trust, folder, tell)
                for fault, _ in index.faults() if kind != "train" else ():
                    raise UserError(
                        f"{fault}\nMend the {kind} set first: `accel-asr check {path}` names every problem."
                    )
        survey._keep_apart()
        return survey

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
            if self.train and _shares(index, [*self.train.values(), *scored]):
                self.notes.append(f"{path} shares audio with another set, so it is not used.")
            else:
                self.train[path] = index
        self.train = dict(sorted(self.train.items()))
        for path, index in list(self.valid.items()):
            if len(self.rows.shared_with(Rows([index]))) > len(self.rows) / 2:  # training would leave those out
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

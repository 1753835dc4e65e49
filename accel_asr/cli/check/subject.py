"""Works out what `check` was asked to check: a job file, a manifest or a folder.

A manifest or a folder is wrapped in a minimal placeholder job, so that the rest of `check` only ever deals with a job.
A job holds all settings of a run, and a row is one utterance of a manifest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from accel_asr.data.manifests import splits
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.job import Job
from accel_asr.job.placeholder import placeholder_job
from accel_asr.job.source import JobSource
from accel_asr.job.values import absolute
from accel_asr.models.data_settings import data_settings
from accel_asr.models.resolution import resolve_job


@dataclass(frozen=True)
class CheckSubject:
    """The job whose data is checked, and which of its settings the rows are held to."""

    path: Path  # the command's argument: a job file, a manifest or a folder
    job: Job
    user_keys: list[str]  # the dotted keys that the user set, in the job file or with --set
    notes: list[str]  # on how a folder's files were sorted into sets
    applies_model: bool  # whether rows are checked against the job's model
    applies_limits: bool  # whether training rows are checked against data.min_seconds and data.max_seconds

    @property
    def scored_manifests(self) -> dict[str, Path]:
        """The validation and test manifests by the name of their set, such as "valid" or "test noisy"."""
        manifests = {}
        for split, named_sets in (("valid", self.job.data.valid), ("test", self.job.data.test)):
            for name, path in named_sets.items():
                # A set that the user gave no name, as in `valid = "dev.jsonl"`, is named after its split.
                manifests[split if name == split else f"{split} {name}"] = path
        return manifests

    @property
    def all_manifests(self) -> list[Path]:
        """The training manifests, and then the validation and test ones."""
        return [*(corpus.path for corpus in self.job.data.corpora), *self.scored_manifests.values()]


def open_subject(path: Path, overrides: Sequence[str]) -> CheckSubject:
    """Reads the job at `path`, or makes a placeholder job for the data there.

    Data without a job is checked against a model or against length limits only if --set names them.
    """
    if path.suffix.lower() == ".toml":
        source = JobSource(path, overrides)
        return CheckSubject(path, resolve_job(source), source.user_keys, [], applies_model=True, applies_limits=True)

    data_keys, notes = _find_sets(absolute(path), overrides)
    source = placeholder_job(data_keys, overrides)
    user_keys = list(source.overrides)
    return CheckSubject(
        path,
        resolve_job(source),
        user_keys,
        notes,
        applies_model=any(key.startswith("model.") for key in user_keys),
        applies_limits="data.min_seconds" in user_keys or "data.max_seconds" in user_keys,
    )


def _find_sets(data: Path, overrides: Sequence[str]) -> tuple[dict[str, object], list[str]]:
    """Returns the [data] keys that name the sets, and notes for the user. A folder is split as in `init`."""
    options = ManifestOptions.of(data_settings(data, overrides))
    if not data.is_dir():
        return {"train": [str(data)]}, []
    paths_by_split, notes = splits.find_splits(data, options)
    data_keys: dict[str, object] = {"train": [str(path) for path in paths_by_split.pop("train")]}
    for split, paths in paths_by_split.items():
        # The user did not name these manifests, so an empty one is skipped, as `init` skips it, and is not a fault.
        data_keys[split] = {path.name: str(path) for path in paths if splits.read_first_rows(path, options)}
    return data_keys, notes

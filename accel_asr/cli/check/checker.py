"""Runs the steps of `check` in order, and gathers what they find.

It reads the manifests into sets, looks for odd text, fits the model's family to the training set, checks each row
against the family, and with `--clean` writes the usable rows.

A row is one utterance of a manifest, and a fault is a problem with its file and line. A family is a kind of model,
such as Conformer or Whisper. Fitting it derives its assets, such as the vocabulary, from the data, and trains nothing.
Sets are named "train", "valid" and "test", or like "test noisy" if the job gives them names. A "scored" set is a
validation or a test set. The job is the TOML file of a run's settings, or a stand-in if only data is checked.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.cli.check.clean_manifests import CleanManifests
from accel_asr.cli.check.findings import WARNING_PREFIX, Findings
from accel_asr.cli.check.row_faults import RowChecker
from accel_asr.cli.check.sets import InspectedSets, inspect_sets
from accel_asr.cli.check.statistics import measure_set
from accel_asr.cli.check.subject import CheckSubject, open_subject
from accel_asr.data.augment.augmenter import Augmenter
from accel_asr.data.checks.observations import Observations
from accel_asr.data.checks.other_commands import suggest_commands
from accel_asr.data.checks.text import observe_text
from accel_asr.data.checks.unnamed_audio import unnamed_audio
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.utterance import Fault
from accel_asr.errors import UserError
from accel_asr.inference.text_warnings import wordless_set_warnings
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.key_rules import RunFacts
from accel_asr.models.resolution import family_of
from accel_asr.utils.terminal import show_progress

logger = logging.getLogger(__name__)


def check_data(path: Path, overrides: Sequence[str], decode_audio: bool, clean_path: Path | None = None) -> Findings:
    """Checks a job file, a manifest or a folder. If `clean_path` is given, the usable rows are written there."""
    subject = open_subject(path, overrides)
    job = subject.job
    clean_manifests = CleanManifests(clean_path, subject) if clean_path else None

    with ExitStack() as stack:
        sets = inspect_sets(subject, decode_audio, stack)
        findings = Findings(
            faults=list(sets.faults),
            notes=list(subject.notes),
            observations=_observe(subject, sets),
            uncovered_seconds=_uncovered_seconds(job, sets),
        )
        family = _fit_family(job, sets.by_name["train"].rows, findings) if subject.applies_model else None
        findings.faults += _check_augmentation(job, path, (family or Family).sample_rate)
        findings.warnings += ineffective_key_warnings(job, family, _run_facts(subject, sets))

        usable_sets = _check_rows(subject, sets, family, findings)
        # A manifest that is checked on its own need not be training data, so its path is shown in place of "train".
        for name, rows in usable_sets.items():
            is_lone_manifest = len(usable_sets) == 1 and not subject.applies_model
            findings.sets[str(path) if is_lone_manifest else name] = measure_set(rows)
        valid_sets = _sets_of_split("valid", usable_sets)
        test_sets = _sets_of_split("test", usable_sets)
        findings.warnings += wordless_set_warnings(job, valid_sets, test_sets)

        findings.notes += suggest_commands(Rows(sets.by_name["train"].rows.indexes), job.data)
        if clean_manifests:
            findings.notes += clean_manifests.write(usable_sets)
    if not subject.applies_model:
        findings.notes.append("This checks the files only. To check them against a model's limits too, check a job.")
    return findings


def _observe(subject: CheckSubject, sets: InspectedSets) -> Observations:
    """Returns what is odd about the data without being a fault, such as rare characters or unused audio files."""
    settings = subject.job.data
    all_rows = Rows(sets.indexes)
    observations = observe_text(Corpus.of(all_rows), settings.encoding)
    observations.copied_audio = sets.copies
    observations.unnamed_audio = unnamed_audio(all_rows, subject.all_manifests, ManifestOptions.of(settings))
    return observations


def _uncovered_seconds(job: Job, sets: InspectedSets) -> float:
    """Returns the seconds of speech, in all manifests, that no transcript covers."""
    seconds = 0.0
    for name, hashed_rows in sets.by_name.items():
        # A held-out set comes from the training manifests, which are counted already.
        is_held_out = name == "valid" and job.data.hold_out > 0
        if not is_held_out:
            seconds += hashed_rows.rows.uncovered_seconds
    return seconds


def _fit_family(job: Job, train_rows: Rows, findings: Findings) -> Family | None:
    """Returns the job's family, with its vocabulary and other assets fitted to the training rows as in a run.

    Returns None if no row has a usable length, or if fitting fails. A failure and any warnings go into `findings`.
    """
    family = family_of(job)
    seconds = train_rows.column("seconds")
    rows = train_rows.take(np.flatnonzero((seconds >= job.data.min_seconds) & (seconds <= job.data.max_seconds)))
    if len(rows) == 0:
        logger.debug("No training row is within the length limits, so rows are not checked against the model.")
        return None
    try:
        # Assets that come with the weights of `model.init_from` take precedence over newly fitted ones.
        inherited_assets: Mapping[str, bytes] = {}
        if job.model.init_from:
            # `None` stands for --base, which `check` does not have.
            inherited_assets = WarmStart(job.model, None, show_progress).kept_assets(family.asset_tensors)
        fitted_assets = family.fit(Corpus.of(rows), job.seed, inherited_assets)
        family.restore({**fitted_assets, **inherited_assets})
    except UserError as error:
        logger.debug("Fitting the family failed.", exc_info=True)
        # A fault needs a place, so this one is put on the first training manifest. Line 0 means the whole file.
        findings.faults.append(Fault(job.data.corpora[0].path, 0, f"the model cannot be fitted to it: {error}"))
        return None
    for note in family.notes():
        if note.startswith(WARNING_PREFIX):
            findings.warnings.append(note.removeprefix(WARNING_PREFIX))
    return family


def _check_augmentation(job: Job, job_file: Path, sample_rate: int) -> list[Fault]:
    """Returns the fault that would keep a run from opening its noises and rooms, if there is one."""
    try:
        Augmenter.of(job.augment, job.data, job.seed, sample_rate)
    except UserError as error:
        return [Fault(job_file, 0, str(error))]
    return []


def _run_facts(subject: CheckSubject, sets: InspectedSets) -> RunFacts | None:
    """Returns the facts about the data that show which keys of the job have no effect, or None if they are unknown."""
    if any(len(index) == 0 for index in sets.indexes):
        return None  # a manifest gave no rows, so nothing shows which keys its rows would need once it is fixed
    return RunFacts(subject.user_keys, [Rows(sets.indexes)])


def _check_rows(
    subject: CheckSubject, sets: InspectedSets, family: Family | None, findings: Findings
) -> dict[str, Rows]:
    """Adds the faults of single rows to `findings`, and returns the rows of each set that a run would use."""
    usable_sets = {}
    for name, hashed_rows in sets.by_name.items():
        rows = hashed_rows.rows
        is_training_set = name == "train"
        # The length limits, `data.min_seconds` and `data.max_seconds`, apply to training rows only.
        limits = subject.job.data if is_training_set and subject.applies_limits else None
        is_usable = np.ones(len(rows), bool)
        for row, fault, is_left_out in RowChecker(family, limits).find_faults(rows):
            findings.faults.append(fault)
            if is_training_set and is_left_out:  # a run never leaves rows out of a scored set
                is_usable[row] = False
        usable_sets[name] = rows.take(np.flatnonzero(is_usable))
    return usable_sets


def _sets_of_split(split: str, sets: Mapping[str, Rows]) -> dict[str, Corpus]:
    """Returns the "valid" or the "test" sets that have rows, under the names that the job gives them."""
    return {
        name.removeprefix(f"{split} "): Corpus.of(rows)
        for name, rows in sets.items()
        if name.startswith(split) and len(rows) > 0
    }

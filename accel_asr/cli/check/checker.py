"""`check`: every problem of a job's data, or of one manifest, in one pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.cli.check.clean_manifests import CleanManifests
from accel_asr.cli.check.findings import WARNING, Findings, statistics
from accel_asr.data.audio.lengths import is_misdeclared
from accel_asr.data.checks import audio as inspection
from accel_asr.data.checks.audio import HashedRows
from accel_asr.data.checks.observations import Tally
from accel_asr.data.checks.text import observe_text
from accel_asr.data.checks.unnamed_audio import unnamed_audio
from accel_asr.data.index import cache, overlap
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.index.manifest_index import Flag, Index
from accel_asr.data.index.untimed_rows import untimed_rows
from accel_asr.data.manifests import splits
from accel_asr.data.manifests.reading import PART_ROWS, ManifestOptions
from accel_asr.data.sampling.holdout import held_out
from accel_asr.data.sampling.selection import Problem, length_problem
from accel_asr.data.utterance import ALL_ZEROS, EMPTY_OVER_SPEECH, Fault, Utterance
from accel_asr.errors import UserError
from accel_asr.inference.text_warnings import wordless_set_warnings
from accel_asr.job import DataSection, Job
from accel_asr.job.placeholder import placeholder_job
from accel_asr.job.source import JobSource
from accel_asr.job.values import absolute
from accel_asr.models.data_settings import data_settings
from accel_asr.models.family import Family
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.key_rules import RunFacts
from accel_asr.models.registry import family_of, resolve_job
from accel_asr.utils.parallel import chunk_ranges, parallel_map
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_count

_FASTEST = 40  # characters a second. Fast speech has 25.
_SHARED, _REPEATED = "with audio that is also in the training data", "with the audio of another row"
_MISDECLARED, _WORDY = 'with a wrong "duration"', "with more text than their audio can hold"


def check(target: Path, overrides: Sequence[str], decode: bool, clean: Path | None = None) -> Findings:
    """With `clean`, the usable rows are written there."""
    if target.suffix.lower() == ".toml":
        source = JobSource(target, overrides)
        job, given, notes = resolve_job(source), source.given, list[str]()
        with_model = with_limits = True
    else:
        job, given, notes = _job_for(absolute(target), overrides)
        with_model, with_limits = (any(name.startswith(start) for name in given) for start in ("model.", "data.m"))
    scored = _scored_sets(job.data)
    manifests = [*(corpus.path for corpus in job.data.corpora), *scored.values()]
    scored_names = ["valid", *scored] if job.data.hold_out else list(scored)
    cleaning = CleanManifests(clean, scored_names, manifests) if clean else None
    findings = Findings(notes=notes)
    with ExitStack() as stack:
        checker = _Checker(job.data, decode, stack, findings)
        sets = checker.read_sets(scored, target)
        everything = Rows(checker.indexes)
        findings.observations = observe_text(Corpus.of(everything), job.data.encoding)
        findings.observations.copied_audio = checker.copies
        findings.observations.unnamed_audio = unnamed_audio(everything, manifests, ManifestOptions.of(job.data))

        family = _fitted(job, sets["train"].rows, findings) if with_model else None
        # A manifest that gave no row cannot tell which keys it needs.
        facts = RunFacts(given, [everything]) if all(map(len, checker.indexes)) else None
        findings.warnings += ineffective_key_warnings(job, family, facts)
        usable = {}
        for name, heard in sets.items():
            judge = _Judge(family, job.data if with_limits and name == "train" else None)
            usable[name] = heard.take(checker.judge(heard.rows, judge, is_scored=name != "train")).rows
            title = name if len(sets) > 1 or with_model else str(target)
            findings.sets[title] = statistics(usable[name])
            if name != "valid" or not job.data.hold_out:  # which shares the training set's manifests
                findings.uncovered_seconds += heard.rows.uncovered_seconds
        findings.warnings += wordless_set_warnings(job, *(_of_kind(kind, usable) for kind in ("valid", "test")))
        if cleaning:
            sound = {name: _without_problems(rows) for name, rows in usable.items()}
            findings.notes += cleaning.write(sound, job.data.encoding)
            if dropped := sum(map(len, usable.values())) - sum(map(len, sound.values())):
                findings.notes.append(
                    f"Not written: {format_count(dropped, 'utterance')} with a problem, which a run would still use."
                )
    if cleaning and job.data.hold_out:
        findings.notes.append("The held-out rows have their own file. Give it as data.valid, in place of hold_out.")
    if not with_model:
        findings.notes.append("Check a job to have the rows judged against its model and its limits too.")
    return findings


def _job_for(data: Path, overrides: Sequence[str]) -> tuple[Job, list[str], list[str]]:
    """A folder with splits is checked as `init` would use it."""
    options = ManifestOptions.of(data_settings(data, overrides))
    found, notes = splits.find_splits(data, options) if data.is_dir() else ({"train": [data]}, [])
    settings: dict[str, object] = {"train": list(map(str, found.pop("train")))}
    for kind, paths in found.items():
        settings[kind] = {path.name: str(path) for path in paths if splits.first_rows(path, options)}
    source = placeholder_job(settings, overrides)
    return resolve_job(source), list(source.overrides), notes


def _scored_sets(settings: DataSection) -> dict[str, Path]:
    sets = {}
    for kind, named in (("valid", settings.valid), ("test", settings.test)):
        for name, path in named.items():
            sets[kind if name == kind else f"{kind} {name}"] = path
    return sets


def _of_kind(kind: str, sets: Mapping[str, Rows]) -> dict[str, Corpus]:
    """Returns the validation or the test sets that have rows, under the names that the job gives them."""
    named = {title.removeprefix(f"{kind} "): rows for title, rows in sets.items() if title.startswith(kind)}
    return {name: Corpus.of(rows) for name, rows in named.items() if len(rows)}


def _without_problems(rows: Rows) -> Rows:
    """Training keeps a few rows that a check reports. A clean manifest must pass its own check."""
    keep = np.ones(len(rows), bool)
    for row, _, is_left_out in _Judge(None, None).all_faults(rows):
        keep[row] &= not is_left_out
    rows = rows.take(np.flatnonzero(keep))
    repeated = dict(inspection.repeated_audio(rows))
    # Where the same audio has several transcripts, the first is no likelier to be right than the others.
    disputed = [row for row, first in repeated.items() if rows[row].target != first.target]
    keep = ~np.isin(rows.column("audio"), rows.column("audio")[disputed])
    keep[list(repeated)] = False
    return rows.take(np.flatnonzero(keep))


def _fitted(job: Job, rows: Rows, findings: Findings) -> Family | None:
    family, seconds = family_of(job), rows.column("seconds")
    rows = rows.take(np.flatnonzero((seconds >= job.data.min_seconds) & (seconds <= job.data.max_seconds)))
    if not len(rows):
        return None
    try:
        kept = (
            WarmStart(job.model, None, show_progress).kept_assets(family.asset_tensors) if job.model.init_from else {}
        )
        family.restore({**family.fit(Corpus.of(rows), job.seed, kept), **kept})
    except UserError as error:
        findings.faults.append(Fault(job.data.corpora[0].path, 0, f"the model cannot be fitted to it: {error}"))
        return None
    findings.warnings += (note.removeprefix(WARNING) for note in family.notes() if note.startswith(WARNING))
    return family


@dataclass(frozen=True)
class _Judge:
    family: Family | None
    limits: DataSection | None

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        if self.limits and (problem := length_problem(self.limits, seconds)):
            return problem
        if self.family is None:
            return None if seconds else Problem("with no samples")
        try:
            return self.family.problem(utterance, seconds)
        except UserError as error:
            return Problem("that the model refuses", str(error).removeprefix(f"{utterance.place}: "))

    def faults(self, utterance: Utterance, seconds: float) -> Iterator[tuple[Fault, bool]]:
        """Each, and whether training would leave the row out for it."""
        if is_misdeclared(utterance, seconds):
            yield (
                utterance.fault(f'lasts {seconds:.2f} s, but its "duration" is {utterance.duration:g}.', _MISDECLARED),
                False,
            )
        if problem := self.problem(utterance, seconds):
            what = f"is an utterance {problem.reason}" + f": {problem.detail}" * bool(problem.detail)
            yield utterance.fault(what.removesuffix(".") + ".", problem.reason), True
        elif len(utterance.target) > _FASTEST * (seconds + 0.2):
            what = f"lasts {seconds:.2f} s, which is too short for its text of {len(utterance.target):,} characters."
            yield utterance.fault(what, _WORDY), self.family is None

    def all_faults(self, rows: Rows) -> Iterator[tuple[int, Fault, bool]]:
        with closing(parallel_map(partial(self.part, Corpus.of(rows)), chunk_ranges(len(rows), PART_ROWS))) as parts:
            for part in parts:
                yield from part

    def part(self, corpus: Corpus, rows: range) -> list[tuple[int, Fault, bool]]:
        return [(row, *one) for row in rows for one in self.faults(corpus.utterances[row], float(corpus.seconds[row]))]


@dataclass
class _Checker:
    settings: DataSection
    decode: bool
    stack: ExitStack
    findings: Findings
    usable: list[np.ndarray] = field(default_factory=list)  # for each manifest that was read, a mask of its rows
    indexes: list[Index] = field(default_factory=list)  # of those manifests
    copies: Tally = field(default_factory=Tally)

    def read_sets(self, scored: Mapping[str, Path], target: Path) -> dict[str, HashedRows]:
        """The readable rows of each set. "train" comes first, and is without the audio of the others."""
        settings, faults = self.settings, self.findings.faults
        corpora = [self.read(corpus.path, corpus.audio_root) for corpus in settings.corpora]
        train = HashedRows(Rows(list(self.indexes)), np.concatenate([corpus.sample_hashes for corpus in corpora]))
        sets = {"train": train.take(np.concatenate(self.usable))}
        for name, path in scored.items():
            sets[name] = self.read(path).take(self.usable[-1])
        for heard in sets.values():
            for row, first in inspection.copied_audio(heard):
                self.copies.add(heard.rows[row], f"the same samples as {first.place}")
            for row, first in inspection.repeated_audio(heard.rows):
                faults.append(heard.rows[row].fault(f"is the same audio as {first.place}.", _REPEATED))
        for name in scored:
            sets["train"] = self.keep_apart(sets["train"], sets[name])
        try:
            if settings.hold_out and len(sets["train"].rows):
                held = held_out(sets["train"].rows, settings.hold_out, settings.hold_out_by)
                sets["valid"] = sets["train"].take(held)
                sets["train"] = self.keep_apart(sets["train"].take(~held), sets["valid"])
        except UserError as error:
            faults.append(Fault(target, 0, str(error)))
        return sets

    def read(self, path: Path, own_root: Path | None = None) -> HashedRows:
        options, folder = ManifestOptions.of(self.settings, own_root), cache.cache_folder(self.settings.cache_dir)
        index = self.stack.enter_context(cache.scratch_index(path, options, folder, show_progress))
        self.indexes.append(index)
        rows, faults = Rows([index]), self.findings.faults
        faults += (fault for fault, _ in index.faults())
        if not len(index) and not index.about.faults:
            faults.append(Fault(path, 0, "the manifest has no utterances."))
        if self.decode and len(rows) > PART_ROWS:
            show_progress(f"Decoding the {len(rows):,} utterances of {path}. --quick reads their headers only.")
        heard, unusable = (
            inspection.decode_all(rows) if self.decode else (HashedRows(rows, np.zeros(len(rows), np.uint64)), {})
        )
        repeated = dict(index.repeated_keys())
        for row in np.flatnonzero(rows.column("flags") & Flag.EMPTY_OVER_SPEECH).tolist():
            unusable.setdefault(row, rows[row].fault("holds speech, but its transcript is empty.", EMPTY_OVER_SPEECH))
        all_zeros = rows.all_zeros
        if self.decode:  # which also finds those that indexing did not read
            has_text = rows.column("flags") & Flag.EMPTY == 0
            all_zeros = all_zeros | ((heard.sample_hashes == 0) & has_text & (rows.column("seconds") > 0))
        for row in np.flatnonzero(all_zeros).tolist():
            unusable.setdefault(row, rows[row].fault("has a transcript, but its samples are all zero.", ALL_ZEROS))
        unusable |= dict(untimed_rows(index))
        faults += index.uncovered_speech()
        faults += [*unusable.values(), *repeated.values()]
        self.usable.append(rows.column("flags") & Flag.CUES_SKIP_SPEECH == 0)
        self.usable[-1][[*unusable, *repeated]] = False
        return heard

    def keep_apart(self, train: HashedRows, scored: HashedRows) -> HashedRows:
        """Names each scored row whose audio is in the training data, and returns what training keeps."""
        for one, twin in inspection.shared_audio(train, scored):
            self.findings.faults.append(one.fault(f"shares its audio with the training row {twin.place}.", _SHARED))
        if self.settings.allow_overlap:
            return train
        sounds_the_same = (train.sample_hashes != 0) & np.isin(train.sample_hashes, scored.sample_hashes)
        return train.take((overlap.shared_audio(train.rows, scored.rows).twins == overlap.NONE) & ~sounds_the_same)

    def judge(self, rows: Rows, judge: _Judge, is_scored: bool) -> np.ndarray:
        """Returns a mask of the usable rows. A set that is scored keeps them all."""
        keep = np.ones(len(rows), bool)
        for row, fault, is_left_out in judge.all_faults(rows):
            self.findings.faults.append(fault)
            keep[row] &= is_scored or not is_left_out
        return keep

"""Makes the checks that `train` makes before its first step, for a job that `init` is about to write.

That way, a job that could not train is never written.

A row is one utterance, an index is the parsed and cached form of a manifest, and a "scored" set is a validation or a
test set. A family is a kind of model. Fitting it derives its assets, such as the vocabulary, from the training rows.
"""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.cli.check.findings import WARNING_PREFIX
from accel_asr.data.augment.augmenter import Augmenter
from accel_asr.data.index import cache, overlap
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.left_out import LeftOut
from accel_asr.data.sampling.selection import Selection
from accel_asr.data.utterance import EMPTY_OVER_SPEECH, LABEL_HINT, NO_TEXT, Fault
from accel_asr.errors import UserError
from accel_asr.job import DataSection, Job
from accel_asr.job.source import JobSource
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.key_rules import RunFacts
from accel_asr.models.resolution import family_of, resolve_job, restore_assets
from accel_asr.reporting.trackers import check_trackers
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.resume.start_plan import plan_train
from accel_asr.training.setup.model import build_and_freeze, build_new_model
from accel_asr.utils.terminal import show_progress

logger = logging.getLogger(__name__)

# Larger pretrained weights are not loaded, since `init` often runs on a smaller machine than the training does.
_MAX_LOADED_WEIGHT_BYTES = 2e9
_MAX_DECODED_ROWS = 20  # in each set, at most this many rows are decoded to test that its audio is readable


@dataclass(frozen=True)
class PreflightResult:
    """What the checks found out about a job that can train."""

    job: Job
    facts: RunFacts  # the keys that the job file sets, and the rows of all its manifests
    selection: Selection  # the training rows that a run would use, and those that it would leave out
    family: Family | None  # fitted to the training rows, or None if its pretrained model is not available yet
    notes: list[str]
    assets: Mapping[str, bytes] = field(default_factory=dict)  # those that `family` has loaded

    def format_notes(self) -> list[str]:
        """Returns the lines to print below the job: the rows to be left out, the notes, and keys with no effect."""
        lines = [f"To be left out: {line}" for line in self.selection.left_out.lines()]
        lines += self.notes
        for warning in ineffective_key_warnings(self.job, self.family, self.facts):
            lines.append(f"{WARNING_PREFIX}{warning}")
        return lines


def run_preflight(source: JobSource) -> PreflightResult:
    """Raises `UserError` if the job could not train. It downloads no weights, and leaves no run behind."""
    job = resolve_job(source)
    check_trackers(job.log.trackers)
    _check_output_dir(job, source)
    family = family_of(job)
    settings = job.data

    train_rows = Rows(_open_train_indexes(settings))
    scored_indexes = [
        _open_scored_index(path, settings) for path in (*settings.valid.values(), *settings.test.values())
    ]
    scored_sets = [Rows([index]) for index in scored_indexes]
    facts = RunFacts(source.user_keys, [train_rows, *scored_sets])
    # `selection.rows` are the rows to train on, `selection.held` those that `data.hold_out` keeps for validation, and
    # `selection.left_out` counts the unusable ones. The model's own checks narrow the selection further below.
    selection = Selection.before_model_checks(train_rows, Rows(scored_indexes), settings)
    _refuse_too_many_left_out(selection, settings)
    for rows in (selection.rows, *scored_sets):
        _refuse_undecodable_set(rows)
    Augmenter.of(job.augment, settings, job.seed, family.sample_rate)  # raises for unusable noises and rooms
    cache_folder = cache.cache_folder(settings.cache_dir)

    # The pretrained model may be unavailable here, as on a machine that is offline. The job then has to pass only the
    # checks that need no model, such as Whisper's limit on the length of the audio.
    if isinstance(family, BuiltinFamily) and (unavailable_reason := family.why_unavailable()):
        if row_check := family.row_check_without_model():
            selection = selection.filtered_by_model(row_check, cache_folder)
            _refuse_too_many_left_out(selection, settings)
        note = f"The rows were not checked against the model. {unavailable_reason}"
        return PreflightResult(job, facts, selection, family=None, notes=[note])

    # Assets that come with the weights of `model.init_from` take precedence over newly fitted ones.
    warm_start = WarmStart(job.model, None, show_progress) if job.model.init_from else None  # None: no --base
    inherited_assets: Mapping[str, bytes] = warm_start.kept_assets(family.asset_tensors) if warm_start else {}
    assets = {**family.fit(selection.train, job.seed, inherited_assets), **inherited_assets}
    restore_assets(family, assets, job)
    # `family.check` raises for rows that the model would misread. `family.problem` only has a training row left out.
    for rows in (selection.rows, selection.held, *scored_sets):
        family.check(Corpus.of(rows))
    selection = selection.filtered_by_model(family.problem, cache_folder)
    _refuse_too_many_left_out(selection, settings)
    _check_model(job, family, warm_start)
    return PreflightResult(job, facts, selection, family, notes=[], assets=assets)


def _check_output_dir(job: Job, source: JobSource) -> None:
    """Refuses an `output_dir` that `train` would refuse, or in which the run would overwrite the job file."""
    reserved_names = [path.name for path in RunDir(job.output_dir).reserved_paths]
    if source.path.name in reserved_names and source.folder.resolve() == job.output_dir.resolve():
        raise UserError(f"A run writes its own {source.path.name} into {job.output_dir}. Choose another output_dir.")
    # The plan is made only for the errors that it raises. Making it creates and locks the folder, and closing the
    # stack undoes both.
    with ExitStack() as stack:
        plan_train(job, source.user_keys, job.train.device, stack)


def _open_index(path: Path, settings: DataSection, audio_root: Path | None, trust_duration: bool) -> Index:
    options = ManifestOptions.of(settings, audio_root)
    return cache.open_index(path, options, trust_duration, cache.cache_folder(settings.cache_dir), show_progress)


def _open_train_indexes(settings: DataSection) -> list[Index]:
    return [
        _open_index(corpus.path, settings, corpus.audio_root, settings.trust_duration) for corpus in settings.corpora
    ]


def _open_scored_index(path: Path, settings: DataSection) -> Index:
    """Returns the index of a validation or test manifest, and refuses one that has any faulty row."""
    index = _open_index(path, settings, audio_root=None, trust_duration=False)
    for fault, _ in index.faults():  # only the first fault is reported
        raise UserError(
            f"{fault}\nNo row is left out of a set that is scored, so fix it first. "
            f"`accel-asr check {path}` names every problem, and its --clean writes the usable rows."
        )
    return index


def _refuse_too_many_left_out(selection: Selection, settings: DataSection) -> None:
    """Raises the error that `train` would for too few usable rows, with advice added."""
    try:
        selection.left_out.refuse_too_many(len(selection.rows), settings.max_left_out)
    except UserError as error:
        raise UserError(f"{error}\n{_advice(selection.left_out)}") from None


def _advice(left_out: LeftOut) -> str:
    """Returns what to do about the most common reason for leaving rows out."""
    if not left_out.counts:  # no row was left out, so the hold-out must have taken them all
        return "All of it is held out for validation. Set data.hold_out = 0, or add data."
    most_common_reason = max(left_out.counts, key=lambda reason: left_out.counts[reason])
    if most_common_reason.startswith("longer than"):  # the rows exceed data.max_seconds, or the model's own limit
        return (
            "Cut long recordings into utterances with `accel-asr align MODEL DATA -o aligned.jsonl`. If you have the "
            'times, give each utterance a row with "start" and "end", or put a .srt or .vtt file beside the recording.'
        )
    if most_common_reason in (NO_TEXT, EMPTY_OVER_SPEECH):
        return LABEL_HINT
    return "Fix those rows, or change the keys that are named above."


def _refuse_undecodable_set(rows: Rows) -> None:
    """Refuses a set if none of a few evenly spaced rows can be decoded.

    Indexing reads little more than the headers, so it misses damaged audio. A run can skip a few damaged files, but
    cannot work with a set in which all are damaged.
    """
    corpus = Corpus.of(rows)
    faults = []
    stride = len(rows) // _MAX_DECODED_ROWS + 1  # the + 1 keeps it above 0, and the count within the limit
    for row in range(0, len(rows), stride):
        hash_or_fault = overlap.hash_samples(rows[row], float(corpus.seconds[row]))  # this decodes the audio
        if not isinstance(hash_or_fault, Fault):
            return
        faults.append(hash_or_fault)
    if faults:
        raise UserError(f"{faults[0]}\nNo audio of that set could be decoded. `accel-asr check` names every problem.")


def _check_model(job: Job, family: Family, warm_start: WarmStart | None) -> None:
    """Builds the model and applies `model.freeze`, to raise their errors. Weights are loaded only if that is cheap."""
    if _has_small_local_weights(family):
        build_new_model(job, family, warm_start)
    else:
        logger.debug("The pretrained weights are large or not local, so the model is checked without them.")
        build_and_freeze(job, family)


def _has_small_local_weights(family: Family) -> bool:
    """Returns whether all of the family's pretrained models, if it has any, are in local folders and small enough."""
    sources = family.pretrained_sources if isinstance(family, BuiltinFamily) else []
    total_bytes = 0
    for source in sources:
        if not isinstance(source, Path):  # a hub id
            return False
        total_bytes += sum(file.stat().st_size for file in source.glob("*") if file.is_file())
    return total_bytes <= _MAX_LOADED_WEIGHT_BYTES

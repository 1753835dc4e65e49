"""The checks that `train` makes before its first step, for a job that `init` is about to write."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.cli.check.findings import WARNING_PREFIX
from accel_asr.data.index import cache, overlap
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.data.sampling.selection import LeftOut, Selection
from accel_asr.data.utterance import Fault
from accel_asr.errors import UserError
from accel_asr.job import DataSection, Job
from accel_asr.job.source import JobSource
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.key_rules import RunFacts
from accel_asr.models.registry import family_of, resolve_job, restore_assets
from accel_asr.models.weights import tensors
from accel_asr.reporting.trackers import check_trackers
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.resume.start_plan import open_job
from accel_asr.training.setup.model import build_model
from accel_asr.utils.terminal import show_progress

_MOST_LOADED_BYTES = 2e9  # of weights. `init` often runs on a smaller machine than the training does.
_MOST_DECODED_ROWS = 20  # of each set
_CUT_THEM = (
    'Cut long recordings into utterances: give each a row with "start" and "end", '
    "or put a .srt or .vtt file beside the recording."
)


@dataclass(frozen=True)
class Preflight:
    job: Job
    given: list[str]  # the keys that its file has
    selection: Selection  # the rows that would be trained on
    family: Family | None  # fitted to them. None where its pretrained model is not at hand.
    notes: list[str]
    sets: list[Rows]  # all rows of the training manifests, and of each scored one


def preflight(source: JobSource) -> Preflight:
    """Raises `UserError` if the job could not train. It downloads no weights, and leaves no run behind."""
    job = resolve_job(source)
    check_trackers(job.log.trackers)
    _check_output_dir(job, source)
    settings, family = job.data, family_of(job)
    train = [_index(corpus.path, settings, corpus.audio_root, settings.trust_duration) for corpus in settings.corpora]
    scored = [_scored_index(path, settings) for path in (*settings.valid.values(), *settings.test.values())]
    selection = Selection.before_model_checks(Rows(train), Rows(scored), settings)
    _refuse_too_few(selection, settings)
    sets = [Rows(train), *(Rows([index]) for index in scored)]
    for rows in (selection.rows, *sets[1:]):
        _refuse_undecodable(rows)
    scratch = cache.cache_folder(settings.cache_dir)

    if isinstance(family, BuiltinFamily) and (why := family.why_unavailable()):
        if row_check := family.row_check_without_model():
            selection = selection.filtered_by_model(row_check, scratch)
            _refuse_too_few(selection, settings)
        notes = [f"The rows were not checked against the model. {why}"]
        return Preflight(job, source.given, selection, None, notes, sets)

    warm = WarmStart(job.model, None, show_progress) if job.model.init_from else None
    kept: Mapping[str, bytes] = warm.kept_assets(family.asset_tensors) if warm else {}
    restore_assets(family, {**family.fit(selection.train, job.seed, kept), **kept}, job)
    for rows in (selection.rows, selection.held, *sets[1:]):
        family.check(Corpus.of(rows))
    selection = selection.filtered_by_model(family.problem, scratch)
    _refuse_too_few(selection, settings)
    if _has_small_local_weights(family):
        build_model(job, family, warm, None, ())
    else:
        tensors.freeze(family.build(), job.model.freeze)
    return Preflight(job, source.given, selection, family, [], sets)


def notes_on(checked: Preflight) -> list[str]:
    left_out = (f"To be left out: {line}" for line in checked.selection.left_out.lines())
    warnings = ineffective_key_warnings(checked.job, checked.family, RunFacts(checked.given, checked.sets))
    return [*left_out, *checked.notes, *(f"{WARNING_PREFIX}{warning}" for warning in warnings)]


def _check_output_dir(job: Job, source: JobSource) -> None:
    reserved_names = [path.name for path in RunDir(job.output_dir).reserved_paths]
    if source.path.name in reserved_names and source.folder.resolve() == job.output_dir.resolve():
        raise UserError(f"A run writes its own {source.path.name} into {job.output_dir}. Choose another output_dir.")
    with ExitStack() as stack:
        open_job(job, source, job.train.device, stack)


def _index(path: Path, settings: DataSection, own_root: Path | None, trust: bool) -> Index:
    return cache.open_index(
        path, ManifestOptions.of(settings, own_root), trust, cache.cache_folder(settings.cache_dir), show_progress
    )


def _scored_index(path: Path, settings: DataSection) -> Index:
    index = _index(path, settings, None, False)
    for fault, _ in index.faults():
        raise UserError(
            f"{fault}\nNo row is left out of a set that is scored, so mend it first. "
            f"`accel-asr check {path}` names every problem, and its --clean writes the usable rows."
        )
    return index


def _refuse_too_few(selection: Selection, settings: DataSection) -> None:
    try:
        selection.left_out.refuse_too_many(len(selection.rows), settings.max_left_out)
    except UserError as error:
        raise UserError(f"{error}\n{_advice(selection.left_out)}") from None


def _refuse_undecodable(rows: Rows) -> None:
    """Indexing reads little more than headers. A run skips a few damaged files, but not a set that has no other."""
    corpus, faults = Corpus.of(rows), []
    for row in range(0, len(rows), len(rows) // _MOST_DECODED_ROWS + 1):
        if not isinstance(found := overlap.hash_samples(rows[row], float(corpus.seconds[row])), Fault):
            return
        faults.append(found)
    if faults:
        raise UserError(f"{faults[0]}\nNo audio of that set could be decoded. `accel-asr check` names every problem.")


def _advice(left_out: LeftOut) -> str:
    commonest = max(left_out.counts, key=left_out.counts.__getitem__, default="")
    if commonest.startswith("longer than"):
        return _CUT_THEM
    if not commonest:
        return "All of it is held out for validation. Set data.hold_out = 0, or add data."
    return "Mend those rows, or change the keys that are named above."


def _has_small_local_weights(family: Family) -> bool:
    size = 0
    for name in family.pretrained_sources if isinstance(family, BuiltinFamily) else []:
        if not isinstance(name, Path):
            return False
        size += sum(file.stat().st_size for file in name.glob("*") if file.is_file())
    return size <= _MOST_LOADED_BYTES

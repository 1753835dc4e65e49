"""`init`: a short job that fits some data."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from accel_asr.cli.init import suggestions, translation
from accel_asr.cli.init.dataset_layout import DatasetLayout, set_name
from accel_asr.cli.init.job_file import JobTarget, to_text
from accel_asr.cli.init.preflight import Preflight, notes_on, preflight
from accel_asr.data.index.corpus import Corpus
from accel_asr.errors import UserError
from accel_asr.job.source import JobSource
from accel_asr.job.values import absolute, match_keyword, model_source
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.data_settings import data_settings
from accel_asr.models.family import Family
from accel_asr.models.family_table import FAMILIES, family_for_pretrained, import_family, is_class_reference
from accel_asr.models.registry import DEFAULT_FAMILY, find_code_dir
from accel_asr.models.suggestions import CommentedKeys, InitContext, refuse_missing_model
from accel_asr.reporting.terminal import format_corpus_size
from accel_asr.run_dir import outputs
from accel_asr.run_dir.layout import RunDir
from accel_asr.utils.text import format_list

_TINY_ROWS = 100


def write_job(data: Path, family: str | None, pretrained: str | None, path: Path, overrides: Sequence[str]) -> str:
    """Returns what was done, in words."""
    output = outputs.claim_file(path)
    data, target = absolute(data), JobTarget(absolute(path), overrides)
    keys: CommentedKeys = {
        "output_dir": (_free_run(set_name(data) if path.stem == "job" else path.stem, target.folder), "")
    }
    try:
        if translation.can_translate(data):
            text, notes = translation.translate(data, family, pretrained, keys, target)
        else:
            text, notes = _fitted(data, family, pretrained, keys, target)
    except UserError as error:
        raise UserError(f"{error}\nNo job was written. `init` takes any key of a job as --set KEY=VALUE.") from None
    output.write(text.encode())
    quoted = shlex.quote(str(path))
    next_steps = ["Next:", f"  accel-asr check {quoted}", f"  accelerate launch -m accel_asr train {quoted}"]
    return "\n".join([f"Wrote {path}:", "", text, *notes, *next_steps])


def _free_run(name: str, folder: Path) -> str:
    """`train` refuses a folder that holds the run of another job."""
    names = itertools.chain([f"runs/{name}"], (f"runs/{name}-{number}" for number in itertools.count(2)))
    return next(run for run in names if not RunDir(folder / run).taken_names())


def _fitted(
    data: Path, family: str | None, pretrained: str | None, keys: CommentedKeys, target: JobTarget
) -> tuple[str, list[str]]:
    """The job for some data, and notes on it."""
    given = target.given
    pretrained = given.get("model.pretrained", pretrained)
    family = str(match_keyword(given.get("model.family", ""), FAMILIES)) or _family(family, pretrained)
    refuse_missing_model(pretrained)
    family_class = _import_family(family, target)
    survey = DatasetLayout.of(data, data_settings(data, target.overrides), given)
    corpus = Corpus.of(survey.rows)
    context = InitContext(corpus, survey.scored_rows.representative_rows(), survey.rows.has_cues, pretrained, given)
    keys = keys | suggestions.set_keys(survey, given)
    if family != DEFAULT_FAMILY:
        keys["model.family"] = (family, "")
    keys |= family_class.suggest(context) | suggestions.slice_keys(corpus) | suggestions.gpu_budget(target.overrides)

    placeholders = family_class.placeholder_keys(context) if issubclass(family_class, BuiltinFamily) else {}
    keys, checked = _trainable(keys | placeholders, survey, target)
    keys = {name: entry for name, entry in keys.items() if name not in placeholders}
    notes = [*survey.notes, *notes_on(checked)]
    if uncovered := survey.rows.uncovered_seconds:
        notes.append(
            f"No text covers {uncovered:,.1f} s of the speech, so it is not trained on. `check` gives the places."
        )
    if issubclass(family_class, BuiltinFamily):
        late = family_class.suggest_after_checks(context, checked.family, checked.job.seed)
        keys |= late.keys
        notes += late.notes
    heading = f"{format_corpus_size(len(corpus), float(corpus.seconds.sum()))}. Relative paths start at this file."
    return target.text(keys, [heading]), notes


def _import_family(family: str, target: JobTarget) -> type[Family]:
    """Imports the family as the job will: a user's class comes from `model.code_dir`, or else the job's folder."""
    source = JobSource(target.path, target.overrides, text=to_text({"model.family": (family, "")}, [], target.folder))
    place = "--set: model.family" if "model.family" in target.given else "--family"
    return import_family(family, find_code_dir(source), place)


def _trainable(keys: CommentedKeys, survey: DatasetLayout, target: JobTarget) -> tuple[CommentedKeys, Preflight]:
    """A tiny corpus goes without its hold-out if that would take the rows that can be trained on."""
    try:
        return keys, preflight(target.source(keys))
    except UserError as error:
        if "data.hold_out" not in keys or len(survey.rows) > _TINY_ROWS:
            raise
        keys = {name: entry for name, entry in keys.items() if not name.startswith("data.hold_out")}
        try:
            checked = preflight(target.source(keys))
        except UserError:
            raise error from None
    note = "Too few utterances are usable to hold any out, so the job has no validation."
    return keys, replace(checked, notes=[note, *checked.notes])


def _family(family: str | None, pretrained: str | None) -> str:
    if family is None and pretrained is not None:
        return family_for_pretrained(model_source(pretrained, None), "--pretrained")
    family = family or DEFAULT_FAMILY
    if is_class_reference(family):
        return family
    family = family.lower()
    if family not in FAMILIES:
        raise UserError(f'--family is one of {format_list(FAMILIES)}, or like "my.module:MyFamily", not "{family}".')
    if pretrained is not None and not FAMILIES[family].is_pretrained:
        raise UserError(f"--pretrained has no effect on the {family}, which trains from scratch.")
    return family

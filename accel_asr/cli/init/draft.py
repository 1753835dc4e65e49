"""`init`: a short job that fits some data."""

import itertools
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accel_asr.cli.check.findings import WARNING
from accel_asr.cli.init import suggestions
from accel_asr.cli.init.dataset_layout import DatasetLayout, set_name
from accel_asr.cli.init.job_file import Keys, spelled, to_text, with_overrides
from accel_asr.cli.init.preflight import Preflight, preflight
from accel_asr.data.index.corpus import Corpus
from accel_asr.errors import UserError, import_extra
from accel_asr.job import Job
from accel_asr.job.source import JobSource, parse_override
from accel_asr.job.values import absolute, match_keyword, model_source
from accel_asr.models.ineffective_keys import Start, ineffective_key_warnings
from accel_asr.models.registry import FAMILIES, family_for, family_of, resolve_job
from accel_asr.reporting.terminal import format_corpus_size
from accel_asr.run_dir import outputs
from accel_asr.run_dir.folder import RUN_FILES
from accel_asr.run_dir.stored_job import data_settings
from accel_asr.utils.text import format_list

_FEW_HOURS = 5
_TINY_ROWS = 100
_FUNASR_FILES = ("config.yaml", "model.pt")


@dataclass(frozen=True)
class _Target:
    """The job file to write, and what `--set` puts into it."""

    path: Path
    overrides: Sequence[str]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def given(self) -> dict[str, Any]:
        return dict(map(parse_override, self.overrides))

    def text(self, keys: Keys, heading: Sequence[str] = ()) -> str:
        return to_text(with_overrides(keys, self.overrides, self.path), heading, self.folder)

    def source(self, keys: Keys) -> JobSource:
        return JobSource(self.path, text=self.text(keys))


def write_job(data: Path, family: str | None, pretrained: str | None, path: Path, overrides: Sequence[str]) -> str:
    """Returns what was done, in words."""
    output = outputs.claim_file(path)
    data, target = absolute(data), _Target(absolute(path), overrides)
    keys: Keys = {"output_dir": (_free_run(set_name(data) if path.stem == "job" else path.stem, target.folder), "")}
    try:
        if data.suffix.lower() in (".yaml", ".yml") or all((data / name).is_file() for name in _FUNASR_FILES):
            if (family or "funasr").lower() != "funasr":
                raise UserError(f"{data} is FunASR's, so --family can only be funasr.")
            text, notes = _translated(data, pretrained, keys, target)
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
    return next(run for run in names if not any(os.path.lexists(folder / run / file) for file in RUN_FILES))


def _fitted(
    data: Path, family: str | None, pretrained: str | None, keys: Keys, target: _Target
) -> tuple[str, list[str]]:
    """The job for some data, and notes on it."""
    given = target.given
    pretrained = given.get("model.pretrained", pretrained)
    family = str(match_keyword(given.get("model.family", ""), FAMILIES)) or _family(family, pretrained)
    for name in filter(None, (pretrained, given.get("model.llm"))):
        # Written as a relative path, it would pass for a hub's id.
        if isinstance(folder := model_source(str(name), None), Path) and not folder.exists():
            raise UserError(f"The pretrained model {folder} does not exist.")
    survey = DatasetLayout.of(data, data_settings(data, target.overrides), given)
    corpus = Corpus.of(survey.rows)
    keys = keys | suggestions.set_keys(survey, given) | suggestions.data_keys(survey, corpus, family)
    keys |= suggestions.model_keys(family, pretrained, corpus)
    if survey.rows.has_cues and family == "whisper":
        keys["model.window"] = ("full", "these windows are long, so trimming them saves little")
        keys["data.batch_seconds"] = (60, "")
    keys |= suggestions.gpu_budget(target.overrides)
    keys, notes = _checked_whisper(keys, survey, target) if family == "whisper" else _checked(keys, survey, target)
    notes = [*survey.notes, *notes]
    if uncovered := survey.rows.uncovered_seconds:
        notes.append(
            f"No text covers {uncovered:,.1f} s of the speech, so it is not trained on. `check` gives the places."
        )
    if family == "conformer" and corpus.seconds.sum() < 3600 * _FEW_HOURS:
        notes.append("This is little speech to learn from scratch. --family whisper fine-tunes a pretrained model.")
    heading = f"{format_corpus_size(len(corpus), float(corpus.seconds.sum()))}. Relative paths start at this file."
    return target.text(keys, [heading]), notes


def _checked(keys: Keys, survey: DatasetLayout, target: _Target) -> tuple[Keys, list[str]]:
    keys, checked = _trainable(keys, survey, target)
    return keys, _notes_on(checked)


def _checked_whisper(keys: Keys, survey: DatasetLayout, target: _Target) -> tuple[Keys, list[str]]:
    """Whisper listens last, since that may download its weights."""
    import_extra("transformers", "pretrained")
    from accel_asr.models.whisper.suggestions import heard_language_keys, named_language_keys

    train = Corpus.of(survey.rows).sample()
    keys = keys | named_language_keys(train, list(survey.scored_rows.representative_rows()), target.given)
    unmarked = [utterance for utterance in train if not utterance.language]
    if not unmarked or "model.language" in {*keys, *target.given}:
        return _checked(keys, survey, target)
    keys, checked = _trainable(keys | {"model.language": ("en", "")}, survey, target)  # any will do for the checks
    del keys["model.language"]
    heard, notes = heard_language_keys(checked, unmarked)
    return keys | heard, [*_notes_on(checked), *notes]


def _trainable(keys: Keys, survey: DatasetLayout, target: _Target) -> tuple[Keys, Preflight]:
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


def _notes_on(checked: Preflight) -> list[str]:
    left_out = (f"To be left out: {line}" for line in checked.selection.left_out.lines())
    job, family = checked.job, checked.family
    start = Start(checked.given, checked.sets, is_fitted=family is not None)
    warnings = (f"{WARNING}{warning}" for warning in ineffective_key_warnings(job, family or family_of(job), start))
    return [*left_out, *checked.notes, *warnings]


def _translated(config: Path, pretrained: str | None, keys: Keys, target: _Target) -> tuple[str, list[str]]:
    """The job for a FunASR config, and notes on it."""
    import_extra("omegaconf", "funasr")
    from accel_asr.cli.init.funasr_config import Translation

    made, folder = Translation.of(config, model_source(pretrained, None) if pretrained else None), target.folder
    keys = {**keys, "data.train": ("train.jsonl", ""), **made.keys}
    if not keys.keys() & {"data.batch_seconds", "data.batch_size"}:
        keys |= suggestions.gpu_budget(target.overrides)
    heading = [f"Translated from FunASR's {spelled(made.path, folder)}. Relative paths start at this file."]
    heading += ["These options have no equivalent:"] if made.left else []
    heading += [f"  {line}" for line in made.without_equivalent]
    try:
        resolve_job(JobSource(target.path, text=to_text(keys, heading, folder)))
    except UserError as error:
        raise UserError(f"{made.path} makes no sound job: {str(error).partition(': ')[2]}") from None
    source = target.source(keys)
    # A config is often translated on another machine than the one that holds its data.
    if "data.train" not in {*made.keys, *target.given}:
        notes = ["The config names no training data: set data.train, and data.valid, in the job."]
    elif missing := _missing_inputs(resolve_job(source)):
        notes = [f"The job cannot train until these exist, or it names others: {format_list(missing)}."]
    else:
        notes = _notes_on(preflight(source))
    return target.text(keys, heading), notes


def _missing_inputs(job: Job) -> list[Path]:
    paths = [*(corpus.path for corpus in job.data.corpora), *job.data.valid.values(), job.model.init_from]
    return [path for path in paths if path and not path.exists()]


def _family(family: str | None, pretrained: str | None) -> str:
    if family is None and pretrained is not None:
        return family_for(model_source(pretrained, None), "--pretrained")
    family = (family or "conformer").lower()
    if family not in FAMILIES:
        raise UserError(f'--family is one of {format_list(FAMILIES)}, not "{family}".')
    if family == "conformer" and pretrained is not None:
        raise UserError("--pretrained has no effect on the conformer, which trains from scratch.")
    return family

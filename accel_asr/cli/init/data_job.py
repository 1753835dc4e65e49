"""Drafts the job that `init` writes for a manifest or a corpus's folder.

It finds the sets in the data, asks the model's family which keys suit them, and checks that the job could train.
Keys are collected as `CommentedKeys`: a dict from a dotted key, such as `optim.lr`, to its value and its comment.
A family is a kind of model, such as Conformer or Whisper. The checks are those of `train`, and are called preflight.
"""

import logging
from dataclasses import replace

from accel_asr.cli.init import suggestions
from accel_asr.cli.init.dataset_layout import find_layout
from accel_asr.cli.init.family_choice import choose_family, import_chosen_family
from accel_asr.cli.init.memory_plan import plan_memory
from accel_asr.cli.init.preflight import PreflightResult, run_preflight
from accel_asr.cli.init.request import InitRequest, JobDraft
from accel_asr.data.checks.other_commands import suggest_commands
from accel_asr.data.index.corpus import Corpus
from accel_asr.errors import UserError
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.data_settings import data_settings
from accel_asr.models.resolution import DEFAULT_FAMILY
from accel_asr.models.suggestions import CommentedKeys, InitContext, refuse_missing_model
from accel_asr.reporting.formatting import format_corpus_size

logger = logging.getLogger(__name__)

_MAX_TINY_CORPUS_ROWS = 100  # a rule of thumb: only up to this size is a failed job retried without a hold-out


def draft_data_job(request: InitRequest, output_dir: str) -> JobDraft:
    """Returns a job that trains on the request's data. Raises `UserError` if that job could not train."""
    user_settings = request.user_settings
    pretrained = user_settings.get("model.pretrained", request.pretrained)
    family_name = choose_family(request, pretrained)
    refuse_missing_model(pretrained)  # in the job file, a mistyped path could pass for a hub id
    family_class = import_chosen_family(family_name, request, pretrained)

    layout = find_layout(request.data, data_settings(request.data, request.overrides), user_settings)
    train_rows = layout.train_rows
    corpus = Corpus.of(train_rows)
    # "Scored" rows are those of the validation and test sets. These few have every character and language among them.
    scored_examples = layout.scored_rows.representative_rows()
    context = InitContext(corpus, scored_examples, train_rows.has_cues, pretrained, user_settings)

    keys: CommentedKeys = {"output_dir": (output_dir, "")}
    keys |= suggestions.suggest_sets(layout, user_settings)
    if family_name != DEFAULT_FAMILY:
        keys["model.family"] = (family_name, "")
    keys |= family_class.suggest(context)
    keys |= suggestions.suggest_slices(corpus)
    keys |= suggestions.suggest_gpu_batches(request.overrides)

    # Some keys are slow to work out, as when a model must be downloaded to detect the language. A built-in family
    # gives placeholders for them, and works them out only once the job has passed its checks.
    placeholders = family_class.placeholder_keys(context) if issubclass(family_class, BuiltinFamily) else {}
    keys, preflight = _check_job(keys | placeholders, len(train_rows), request)
    memory_plan = plan_memory(keys, preflight, request)
    keys = {name: entry for name, entry in keys.items() if name not in placeholders} | memory_plan.keys

    notes = [*layout.notes, *preflight.format_notes(), *memory_plan.notes]
    if train_rows.uncovered_seconds:
        notes.append(
            f"No text covers {train_rows.uncovered_seconds:,.1f} s of the speech, so it is not trained on. "
            "`check` gives the places."
        )
    notes += suggest_commands(train_rows, preflight.job.data)
    if issubclass(family_class, BuiltinFamily):
        late_suggestions = family_class.suggest_after_checks(context, preflight.family, preflight.job.seed)
        keys |= late_suggestions.keys
        notes += late_suggestions.notes

    heading = f"{format_corpus_size(len(corpus), float(corpus.seconds.sum()))}. Relative paths start at this file."
    return JobDraft(request.job_text(keys, [heading]), notes)


def _check_job(keys: CommentedKeys, row_count: int, request: InitRequest) -> tuple[CommentedKeys, PreflightResult]:
    """Checks that the job could train, and returns the keys that passed with the result of the checks.

    In a tiny corpus, the held-out set may take the only usable rows. The job is then tried again without one.
    """
    try:
        return keys, run_preflight(request.job_source(keys))
    except UserError as first_error:
        if "data.hold_out" not in keys or row_count > _MAX_TINY_CORPUS_ROWS:
            raise
        logger.debug("Trying the job without data.hold_out, since it failed with: %s", first_error)
        keys = {name: entry for name, entry in keys.items() if name not in ("data.hold_out", "data.hold_out_by")}
        try:
            preflight = run_preflight(request.job_source(keys))
        except UserError:
            raise first_error from None
    note = "Too few utterances are usable to hold any out, so the job has no validation."
    return keys, replace(preflight, notes=[note, *preflight.notes])

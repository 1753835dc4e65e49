"""Validates a job against the keys of its model family, and creates that family.

A job is the TOML file that configures a run, and a family is the code for one kind of model. The family adds keys and
defaults to the job's schema, so a job is resolved here and not in `job/`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import create_model

from accel_asr import scoring
from accel_asr.errors import UserError
from accel_asr.job import DecodeSection, Job, ModelSection
from accel_asr.job.changes import replace_keys
from accel_asr.job.source import JobSource
from accel_asr.job.values import job_path, match_keyword
from accel_asr.models.biasing.options import biasing_keys, without_biasing
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.models.registry import FAMILIES, import_family, user_classes
from accel_asr.utils.text import format_list

DEFAULT_FAMILY: str = ModelSection.model_fields["family"].default

_DEFAULT_BATCH_SECONDS = 60.0  # of audio per micro-batch, for a family that has no default of its own
_MAX_LISTED_CHOICES = 12


def resolve_job(source: JobSource) -> Job:
    """Returns the validated job, with its family's keys and defaults. This imports any code that the job names."""
    model = source.table["model"]
    if "family" in model:
        model = {**model, "family": match_keyword(model["family"], FAMILIES)}
        source = source.with_section("model", model)
    code_dir = find_code_dir(source)
    place = f"{source.place('model.family')}: model.family"
    family_class = import_family(model.get("family", DEFAULT_FAMILY), code_dir, place, "pretrained" in model)

    defaults = {"data.batch_seconds": _DEFAULT_BATCH_SECONDS, **model_defaults(family_class, model)}
    job = source.validate(_job_schema(family_class), defaults)
    if code_dir is not None:  # the job may have left it unset, and the run must find the code again
        job = replace_keys(job, "model", code_dir=code_dir)
    # The result is not needed. If the text normaliser needs a package that is not installed, this call fails at once
    # and not at the first validation.
    scoring.normalize("", job.decode.normalize)
    return _validate_choices(job, family_class(job.model, job.augment), source.place)


def find_code_dir(source: JobSource) -> Path | None:
    """Returns the folder that the user's classes are imported from, or None if the job names no such class."""
    model = source.table["model"]
    if not user_classes(model):
        if "code_dir" in model:
            raise UserError(
                f"{source.place('model.code_dir')}: model.code_dir has no effect: the job names no code of yours."
            )
        return None
    try:
        return job_path(model.get("code_dir", "."), source.folder)
    except ValueError as error:
        raise UserError(f"{source.place('model.code_dir')}: model.code_dir {error}.") from None


def model_defaults(family_class: type[Family], model: Mapping[str, object]) -> dict[str, object]:
    """Returns the job's defaults that depend on its [model] section, by dotted key."""
    # A run that starts from a checkpoint (`model.init_from`) validates it before training, as a run that starts from a
    # pretrained model does. The trained model can then be compared with the one that it started from.
    return {"train.valid_at_start": "init_from" in model, **family_class.defaults(model)}


def _job_schema(family_class: type[Family]) -> type[Job]:
    """Returns a subclass of `Job` that has the family's [model], [augment] and [decode] sections."""
    return create_model(
        "Job",
        __base__=Job,
        model=(family_class.Options, ...),
        augment=(family_class.Augment, ...),
        decode=(family_class.Decode, ...),
    )


def _validate_choices(job: Job, family: Family, place_of: Callable[[str], str]) -> Job:
    """Checks that the family has the job's metric and decoding methods.

    Returns the job with those values spelled as the family spells them.
    `place_of` says where a dotted key was set, for the error message.
    """
    choices_by_key = {
        "checkpoint.metric": ["auto", *scoring.RATES, "loss", *family.metrics],
        "decode.method": ["auto", *family.methods],
        "decode.valid_method": ["auto", *family.methods],
    }
    for dotted_key, choices in choices_by_key.items():
        section, key = dotted_key.split(".")
        value = getattr(getattr(job, section), key)
        choice = match_keyword(value, choices)
        if choice not in choices:
            listed = format_list(choices, _MAX_LISTED_CHOICES)
            raise UserError(f'{place_of(dotted_key)}: {dotted_key} is "{value}", but this model has only {listed}.')
        job = replace_keys(job, section, **{key: choice})
    return job


def family_of(job: Job) -> Family:
    """Creates the job's family. It has no assets, such as a vocabulary, until they are restored."""
    has_pretrained = hasattr(job.model, "pretrained")
    family_class = import_family(job.model.family, job.model.code_dir, "model.family", has_pretrained)
    return family_class(job.model, job.augment)


def restore_assets(family: Family, assets: Mapping[str, bytes], job: Job) -> None:
    """Loads the family's assets, which are files such as its vocabulary, and checks the job again.

    Some families learn only from their assets which metrics and decoding methods the model has.
    """
    family.restore(assets)
    _validate_choices(job, family, lambda _: "The job")
    family.check_decoding(job.decode)
    if biasing_keys(job.decode) and isinstance(family, BuiltinFamily):
        _check_biasing(decode_settings(job.decode, family), family)


def _check_biasing(settings: DecodeSection, family: BuiltinFamily) -> None:
    key = f"decode.{biasing_keys(settings)[0]}"
    if not family.biased_methods:
        raise UserError(f"{key} needs a CTC head, and this model has none.")
    if settings.method not in family.biased_methods:
        raise UserError(
            f'{key} has no effect with decode.method = "{settings.method}". Set that to "{family.biased_methods[0]}".'
        )
    family.check_biasing(settings)


def decode_settings(settings: DecodeSection, family: Family, validating: bool = False) -> DecodeSection:
    """Returns the [decode] settings with `method` set to the one that will run, in validation or outside it.

    Validation has no hotwords and no language model, so its scores stay comparable when those files change.
    """
    if validating:
        settings = without_biasing(settings)
    method = settings.valid_method if validating else settings.method
    if method == "auto":
        method = family.methods[0]
        if biasing_keys(settings) and isinstance(family, BuiltinFamily) and family.biased_methods:
            method = family.biased_methods[0]
    return settings.model_copy(update={"method": method})

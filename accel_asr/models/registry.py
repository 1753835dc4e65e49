"""Finding a job's family, and validating the job against that family's keys."""

import importlib
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import create_model

from accel_asr import scoring
from accel_asr.errors import UserError, import_extra
from accel_asr.job import DecodeSection, Job
from accel_asr.job.changes import updated
from accel_asr.job.consent import user_classes
from accel_asr.job.source import JobSource
from accel_asr.job.values import job_path, match_keyword
from accel_asr.models.family import Family
from accel_asr.utils.text import format_list

FAMILIES = {
    "conformer": "accel_asr.models.conformer.family:ConformerFamily",
    "whisper": "accel_asr.models.whisper.family:WhisperFamily",
    "ctc": "accel_asr.models.ctc.family:CtcFamily",
    "speech-llm": "accel_asr.models.speech_llm.family:SpeechLlmFamily",
    "funasr": "accel_asr.models.funasr.family:FunasrFamily",
}

_EXTRAS = dict.fromkeys(["whisper", "ctc", "speech-llm"], ("transformers", "pretrained"))
_EXTRAS["funasr"] = ("omegaconf", "funasr")  # which comes with it, and is quick to import
_DEFAULTS = {"data.batch_seconds": 60.0}
_REFERENCE = re.compile(r"(\w+(?:\.\w+)*):(\w+)")

T = TypeVar("T")


def import_class(reference: str, base: type[T], code_dir: Path | None, place: str) -> type[T]:
    found = _REFERENCE.fullmatch(reference)
    if not found:
        raise UserError(f'{place} should look like "my.module:My{base.__name__}", not "{reference}".')
    if code_dir is not None and str(code_dir) not in sys.path:
        sys.path.append(str(code_dir))
        importlib.invalidate_caches()
    try:
        module = importlib.import_module(found[1])
    except ModuleNotFoundError as error:
        raise UserError(
            f'{place}: there is no module "{error.name}" in {code_dir} or on Python\'s path. '
            "If the code is elsewhere, add --set model.code_dir=FOLDER."
        ) from None
    member = getattr(module, found[2], None)
    if not (isinstance(member, type) and issubclass(member, base)):
        raise UserError(f'{place}: {module.__file__} has no subclass of {base.__name__} named "{found[2]}".')
    return member


def _family_class(name: object, code_dir: Path | None, place: str) -> type[Family]:
    if not isinstance(name, str) or (name not in FAMILIES and ":" not in name):
        raise UserError(
            f'{place} should be one of {format_list(FAMILIES)}, or like "my.module:MyFamily", not "{name}".'
        )
    if name in _EXTRAS:
        import_extra(*_EXTRAS[name])
    return import_class(FAMILIES.get(name, name), Family, code_dir, place)  # type: ignore[type-abstract]


def schema_of(family: type[Family]) -> type[Job]:
    sections = {"model": family.Options, "augment": family.Augment, "decode": family.Decode}
    return create_model("Job", __base__=Job, **{name: (kind, ...) for name, kind in sections.items()})  # type: ignore[call-overload]


def resolve_job(source: JobSource) -> Job:
    """The validated job, with its family's keys and defaults."""
    model, code_dir = source.table["model"], None
    if "family" in model:
        model["family"] = match_keyword(model["family"], FAMILIES)
    if user_classes(model):
        try:
            code_dir = job_path(model.get("code_dir", "."), source.folder)
        except ValueError as error:
            raise UserError(f"{source.place('model.code_dir')}: model.code_dir {error}.") from None
    elif "code_dir" in model:
        raise UserError(
            f"{source.place('model.code_dir')}: model.code_dir has no effect: the job names no code of yours."
        )
    family = _family_class(model.get("family", "conformer"), code_dir, f"{source.place('model.family')}: model.family")
    # A warm start has a base to beat, as a pretrained model does.
    defaults = {**_DEFAULTS, "train.valid_at_start": "init_from" in model, **family.defaults(model)}
    job = source.validate(schema_of(family), defaults)
    job = updated(job, "model", code_dir=code_dir) if code_dir else job
    scoring.normalize("", job.decode.normalize)  # a missing extra shows now, not at the first validation
    return _with_offered_choices(job, family(job.model, job.augment), source.place)


def _with_offered_choices(job: Job, family: Family, place: Callable[[str], str]) -> Job:
    offers = {
        "checkpoint.metric": (job.checkpoint.metric, ["auto", *scoring.RATES, "loss", *family.metrics]),
        "decode.method": (job.decode.method, ["auto", *family.methods]),
        "decode.valid_method": (job.decode.valid_method, ["auto", *family.methods]),
    }
    for name, (value, offered) in offers.items():
        if (choice := match_keyword(value, offered)) not in offered:
            raise UserError(f'{place(name)}: {name} is "{value}", but this model has only {format_list(offered, 12)}.')
        section, key = name.split(".")
        job = updated(job, section, **{key: choice})
    return job


def restore_assets(family: Family, assets: Mapping[str, bytes], job: Job) -> None:
    """Only its assets tell some families which scores and decoders the model has."""
    family.restore(assets)
    _with_offered_choices(job, family, lambda _: "The job")
    family.check_decoding(job.decode)


def family_for(source: Path | str, setting: str) -> str:
    """The family that takes a pretrained model."""
    if isinstance(source, Path) and (source.is_file() or (source / "config.yaml").is_file()):
        return "funasr"
    import_extra("transformers", "pretrained")
    from accel_asr.models.pretrained.source import model_type

    return "whisper" if model_type(source, setting) == "whisper" else "ctc"


def family_of(job: Job) -> Family:
    return _family_class(job.model.family, job.model.code_dir, "model.family")(job.model, job.augment)


def decode_settings(settings: DecodeSection, family: Family, validating: bool = False) -> DecodeSection:
    """The settings with `method` set to the one that will run."""
    method = settings.valid_method if validating else settings.method
    return settings.model_copy(update={"method": family.methods[0] if method == "auto" else method})

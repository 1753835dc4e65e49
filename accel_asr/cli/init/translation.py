"""Drafts the job that `init` writes for a FunASR training config, or for the folder of a FunASR model.

An "option" is a setting of the config, and a "key" is a setting of the job. The package `funasr_config` translates
options into keys. That package needs the optional `funasr` dependencies, so it is imported only when it is used.
"""

from pathlib import Path

from accel_asr.cli.init.job_file import format_job, format_path
from accel_asr.cli.init.preflight import run_preflight
from accel_asr.cli.init.request import InitRequest, JobDraft
from accel_asr.cli.init.suggestions import suggest_gpu_batches
from accel_asr.errors import UserError, import_extra
from accel_asr.job import Job
from accel_asr.job.source import JobSource
from accel_asr.job.values import model_source
from accel_asr.models.resolution import resolve_job
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.utils.text import format_list

_MODEL_FOLDER_FILES = ("config.yaml", "model.pt")


def can_translate(path: Path) -> bool:
    """Returns whether the path is a FunASR config or the folder of a FunASR model, as opposed to data."""
    return path.suffix.lower() in (".yaml", ".yml") or all((path / name).is_file() for name in _MODEL_FOLDER_FILES)


def draft_translated_job(request: InitRequest, output_dir: str) -> JobDraft:
    """Returns the job for the request's config. Its heading lists every option that has no equivalent in a job."""
    if request.family and request.family.lower() != "funasr":
        raise UserError(f"{request.data} is FunASR's, so --family can only be funasr.")
    import_extra("omegaconf", "funasr")  # if it is not installed, this tells the user how to install it
    from accel_asr.cli.init.funasr_config import translate_config

    # With `None`, a relative path starts at the current folder.
    pretrained = model_source(request.pretrained, None) if request.pretrained else None
    translation = translate_config(request.data, pretrained)
    # A job needs `data.train`, so "train.jsonl" stands in if the config names no training data.
    keys: CommentedKeys = {"output_dir": (output_dir, ""), "data.train": ("train.jsonl", ""), **translation.keys}
    if "data.batch_seconds" not in keys and "data.batch_size" not in keys:
        keys |= suggest_gpu_batches(request.overrides)

    config_name = format_path(translation.config_path, request.job_folder)
    heading = [f"Translated from FunASR's {config_name}. Relative paths start at this file."]
    if translation.untranslated:
        heading.append("These options have no equivalent:")
        heading += [f"  {line}" for line in translation.untranslated]

    # The keys are first validated without --set, so that an error in them is reported as the config's.
    try:
        resolve_job(JobSource(request.job_path, text=format_job(keys, heading, request.job_folder)))
    except UserError as error:
        cause = str(error).partition(": ")[2]  # drops "job.toml:9: ", since that file was never written
        raise UserError(f"{translation.config_path} does not translate to a valid job: {cause}") from None

    has_training_data = "data.train" in translation.keys or "data.train" in request.user_settings
    notes = _check_if_possible(request.job_source(keys), has_training_data)
    return JobDraft(request.job_text(keys, heading), notes)


def _check_if_possible(source: JobSource, has_training_data: bool) -> list[str]:
    """Checks that the job could train if its inputs are here, and returns notes for the user.

    Missing inputs are not an error, since a config is often translated on another machine than the data is on.
    """
    if not has_training_data:
        return ["The config names no training data: set data.train, and data.valid, in the job."]
    if missing_inputs := _missing_inputs(resolve_job(source)):
        return [f"The job cannot train until these exist, or it names others: {format_list(missing_inputs)}."]
    return run_preflight(source).format_notes()


def _missing_inputs(job: Job) -> list[Path]:
    """Returns the manifests and initial weights that do not exist. A config names no test set, so none is checked."""
    paths = [*(corpus.path for corpus in job.data.corpora), *job.data.valid.values(), job.model.init_from]
    return [path for path in paths if path and not path.exists()]

"""The job that `init` writes for a FunASR config. `funasr_config.py` translates the keys, and needs an extra."""

from pathlib import Path

from accel_asr.cli.init import suggestions
from accel_asr.cli.init.job_file import JobTarget, spelled, to_text
from accel_asr.cli.init.preflight import notes_on, preflight
from accel_asr.errors import UserError, import_extra
from accel_asr.job import Job
from accel_asr.job.source import JobSource
from accel_asr.job.values import model_source
from accel_asr.models.registry import resolve_job
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.utils.text import format_list

_FUNASR_FILES = ("config.yaml", "model.pt")


def can_translate(path: Path) -> bool:
    """Returns whether the path is a FunASR config or the folder of a FunASR model, as opposed to data."""
    return path.suffix.lower() in (".yaml", ".yml") or all((path / name).is_file() for name in _FUNASR_FILES)


def translate(
    config: Path, family: str | None, pretrained: str | None, keys: CommentedKeys, target: JobTarget
) -> tuple[str, list[str]]:
    """The job for a FunASR config, and notes on it."""
    if (family or "funasr").lower() != "funasr":
        raise UserError(f"{config} is FunASR's, so --family can only be funasr.")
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
        notes = notes_on(preflight(source))
    return target.text(keys, heading), notes


def _missing_inputs(job: Job) -> list[Path]:
    paths = [*(corpus.path for corpus in job.data.corpora), *job.data.valid.values(), job.model.init_from]
    return [path for path in paths if path and not path.exists()]

"""Writes the job file of `init`: names the run's folder, drafts the job for data or for a config, and reports it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from accel_asr.cli.init import translation
from accel_asr.cli.init.data_job import draft_data_job
from accel_asr.cli.init.dataset_layout import set_name
from accel_asr.cli.init.request import InitRequest
from accel_asr.errors import UserError
from accel_asr.job.values import absolute
from accel_asr.run_dir import outputs
from accel_asr.run_dir.layout import RunDir


def write_job(data: Path, family: str | None, pretrained: str | None, path: Path, overrides: Sequence[str]) -> str:
    """Writes a job for `data` to the new file `path`. Returns the text to print: the job, notes, and what to run next.

    `family`, `pretrained` and `overrides` are the values of --family, --pretrained and --set.
    """
    output = outputs.claim_file(path)
    request = InitRequest(absolute(data), family, pretrained, absolute(path), overrides)
    # A job that has the default file name would give a run called "job", so that run is named after the data.
    run_name = set_name(request.data) if path.stem == "job" else path.stem
    output_dir = _free_output_dir(run_name, request.job_folder)
    try:
        if translation.can_translate(request.data):
            draft = translation.draft_translated_job(request, output_dir)
        else:
            draft = draft_data_job(request, output_dir)
    except UserError as error:
        raise UserError(f"{error}\nNo job was written. `init` takes any key of a job as --set KEY=VALUE.") from None
    output.write(draft.text.encode())

    quoted_path = shlex.quote(str(path))
    next_steps = [
        "Next:",
        f"  accel-asr check {quoted_path}",
        f"  accel-asr train {quoted_path}",
        f"On several GPUs, train with: accelerate launch -m accel_asr train {quoted_path}",
    ]
    return "\n".join([f"Wrote {path}:", "", draft.text, *draft.notes, *next_steps])


def _free_output_dir(name: str, job_folder: Path) -> str:
    """Returns the first of runs/NAME, runs/NAME-2, ... that holds no run, since `train` refuses another job's run."""
    output_dir = f"runs/{name}"
    number = 1
    while RunDir(job_folder / output_dir).taken_names():
        number += 1
        output_dir = f"runs/{name}-{number}"
    return output_dir

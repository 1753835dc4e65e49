"""Decides which model family the job of `init` trains, from --set, --family and --pretrained.

A family is a kind of model: a built-in one such as "whisper", or the user's own class as "my.module:MyFamily".
"""

import logging

from accel_asr.cli.init.job_file import format_job
from accel_asr.cli.init.request import InitRequest
from accel_asr.errors import RunError, UserError
from accel_asr.job.source import JobSource
from accel_asr.job.values import match_keyword, model_source
from accel_asr.models.family import Family
from accel_asr.models.registry import FAMILIES, family_for_pretrained, find_row, import_family, is_class_reference
from accel_asr.models.resolution import DEFAULT_FAMILY, find_code_dir
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)


def choose_family(request: InitRequest, pretrained: str | None) -> str:
    """Returns the value for `model.family`.

    `--set model.family` comes first, then --family, then the family that takes the pretrained model, then the default.
    """
    # `match_keyword` turns "Whisper" into "whisper", and leaves the name of a user's class as it is.
    overridden_family = str(match_keyword(request.user_settings.get("model.family", ""), FAMILIES))
    if overridden_family:
        return overridden_family
    if request.family is None and pretrained is not None:
        # With `None`, a relative path starts at the current folder. "--pretrained" names the option in any error.
        return family_for_pretrained(model_source(pretrained, None), "--pretrained")

    family = request.family or DEFAULT_FAMILY
    if is_class_reference(family):
        return family
    family = family.lower()
    if family not in FAMILIES:
        raise UserError(f'--family is one of {format_list(FAMILIES)}, or like "my.module:MyFamily", not "{family}".')
    if pretrained is not None and not FAMILIES[family].is_pretrained:
        raise UserError(f"--pretrained has no effect on the {family}, which trains from scratch.")
    return family


def import_chosen_family(family: str, request: InitRequest, pretrained: str | None) -> type[Family]:
    """Imports the family as the job will: a user's class comes from `model.code_dir`, or else the job's folder."""
    # A job with only this key, and --set on top, is enough for `find_code_dir` to find the folder.
    text = format_job({"model.family": (family, "")}, [], request.job_folder)
    source = JobSource(request.job_path, request.overrides, text=text)
    place = "--set: model.family" if "model.family" in request.user_settings else "--family"  # starts any error
    return import_family(family, find_code_dir(source), place, _names_whole_model(family, request, pretrained))


def _names_whole_model(family: str, request: InitRequest, pretrained: str | None) -> bool:
    """Returns whether the job will have the key `model.pretrained`.

    A family that can join several models takes --pretrained for one of them, unless its config shows a whole model.
    """
    row = find_row(family)
    if pretrained is None or row is None or row.one_model_class_path is None:
        return pretrained is not None
    if "model.pretrained" in request.user_settings:
        return True
    try:
        return family_for_pretrained(model_source(pretrained, None), "--pretrained") == family
    except RunError as error:  # the job's checks report a model that cannot be read
        logger.debug("%s is taken for a part of the model: %s", pretrained, error)
        return False

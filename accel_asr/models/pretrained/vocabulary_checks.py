"""The checks of `model.vocabulary` that CTC models and transducers share."""

import json
from collections.abc import Sequence

from accel_asr.data.sampling.problems import Problem
from accel_asr.errors import UserError
from accel_asr.utils.text import format_list


def check_inherited_vocabulary(setting: str, layers: Sequence[str]) -> None:
    """Raises `UserError` if `model.vocabulary` asks to change a vocabulary that comes with `model.init_from`.

    `layers` are those whose shape depends on the vocabulary.
    """
    if setting in ("extend", "new"):
        raise UserError(
            "The vocabulary comes along with model.init_from. For another, add model.init_exclude = "
            f"{json.dumps(layers)}; or export that model, and give the export as model.pretrained."
        )


def unknown_characters_problem(setting: str, characters: Sequence[str]) -> Problem | None:
    """Returns the problem of a row with these characters, which the vocabulary lacks. It is None if there are none."""
    if not characters:
        return None
    # Unless `model.vocabulary` is "keep", the vocabulary covers the data that it was made from. So this row is from
    # other data, such as a validation set or rows that were added before a resume.
    hint = "see model.vocabulary, model.text_case" if setting == "keep" else "which was fixed when the run began"
    detail = format_list(f'"{character}"' for character in characters)
    return Problem(f"with characters outside the vocabulary ({hint})", detail, has_loss=True)

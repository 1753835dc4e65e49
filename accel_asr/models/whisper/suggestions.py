"""The language keys that `init` writes for Whisper: from the rows, or from what the base model hears."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from accel_asr.cli.init.job_file import Keys
from accel_asr.cli.init.preflight import Preflight
from accel_asr.data.utterance import Utterance
from accel_asr.errors import RunError, UserError
from accel_asr.models.whisper.family import WhisperFamily
from accel_asr.models.whisper.language_detection import disagreement, votes_in_words
from accel_asr.models.whisper.languages import is_a_language, readings, whisper_has
from accel_asr.utils.terminal import show_progress

_SPARE_CODES = ("sw", "ha", "yo", "so", "mg", "sn", "ln", "haw", "mi", "su")
_NOT_HEARD = (
    "The job has no model.language, since Whisper could not be loaded to listen to the clips. "
    "Add it, or `train` will listen when it starts."
)


def named_language_keys(train: Sequence[Utterance], scored: Sequence[Utterance], given: Mapping[str, Any]) -> Keys:
    """For the languages that the rows or `--set` name. Rows without one take that of at least half of the rows."""
    counts = Counter(utterance.language for utterance in train)
    languages = [language for language, _ in counts.most_common() if language]
    keys = Keys()
    if languages and None not in counts and len(languages) == 1:
        keys["model.language"] = (languages[0], "")
    elif languages and None in counts and 2 * counts[languages[0]] >= len(train):
        keys["model.language"] = (languages[0], "for the rows that name no language")
    others = [given.get("model.language"), *(utterance.language for utterance in scored)]
    languages = list(dict.fromkeys([*languages, *(str(language) for language in others if language)]))
    if any(key.startswith("model.borrow_language") for key in given):
        return keys
    if unknown := [language for language in languages if not whisper_has(language)]:
        if misspelt := [language for language in unknown if not is_a_language(language)]:
            raise UserError(
                f'"{misspelt[0]}" is not known as a language. Give its code, such as "de", '
                "or name the token that it takes over in model.borrow_language."
            )
        taken = {name for language in languages for name in readings(language)}
        spare = (code for code in _SPARE_CODES if code not in taken)
        keys["model.borrow_language"] = (
            {language: next(spare, "en") for language in unknown},
            "Whisper lacks it, so it takes another's token; a related one is best",
        )
    return keys


def heard_language_keys(checked: Preflight, train: Sequence[Utterance]) -> tuple[Keys, list[str]]:
    """For rows that name no language, with notes. Raises `UserError` if the clips disagree."""
    family = checked.family
    if not isinstance(family, WhisperFamily):
        return {}, [_NOT_HEARD]
    if not family.labels.multilingual:
        return {}, []
    show_progress("Whisper listens to some clips for their language. --set model.language=CODE skips this.")
    try:
        votes = family.language_votes(train, checked.job.seed)
    except RunError as error:
        return {}, [_NOT_HEARD, str(error)]
    if len(votes) > 1:
        raise UserError(disagreement(votes))
    return {"model.language": (next(iter(votes)), f"Whisper heard {votes_in_words(votes)}")}, []

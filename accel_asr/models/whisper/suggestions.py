"""The keys that `accel-asr init` suggests for Whisper when it writes a job, the TOML file that configures a run.

Most of the work is the language. It comes from the manifest's rows where they name one. Otherwise the pretrained
model detects it from some clips.
"""

from collections import Counter

from accel_asr.data.manifests.tree import SUBTITLE_SUFFIXES
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.suggestions import CommentedKeys, InitContext, suggest_fine_tuning, typical_epochs
from accel_asr.models.whisper.languages import candidate_names, is_language, whisper_has_language

DEFAULT_MODEL = "openai/whisper-small"

# Languages that Whisper saw little of. A language that Whisper lacks takes over the token of one of these.
_SPARE_CODES = ("sw", "ha", "yo", "so", "mg", "sn", "ln", "haw", "mi", "su")

_DECODER_LR_SCALE = 0.3
# With these, the decoder may be frozen, or have a new language to learn, or have a rate that the user chose.
_KEYS_THAT_RULE_OUT_THE_SCALE = ("model.freeze", "model.lora", "model.borrow_language", "optim.lr")
_FEW_EPOCHS = 3
_MIN_HOURS_FOR_FEW_EPOCHS = 1


def suggest_keys(context: InitContext) -> CommentedKeys:
    """Returns all the keys that can be suggested without loading the model."""
    keys = suggest_fine_tuning(context, "model.pretrained", DEFAULT_MODEL)
    # Cues are timed lines of a transcript, such as subtitles. They are joined into utterances of up to 30 s.
    if context.has_cues:
        # Subtitles cover all the speech, so the gaps between them can be trained on as silence. A table of timed rows
        # may list only some of the speech, so its gaps cannot.
        is_subtitled = str(context.corpus.utterances[0].manifest).lower().endswith(SUBTITLE_SUFFIXES)
        keys["data.gap_share"] = (float(is_subtitled), "of the long gaps between cues, learnt as no speech")
        keys["model.window"] = ("full", "these windows are long, so trimming them saves little")
        keys["data.batch_seconds"] = (60, "")  # two windows of 30 s, where the full window's default would be eight
    borrowed_languages = _suggest_borrowed_languages(context)
    if not borrowed_languages:
        keys |= _suggest_gentle_tuning(context)
    return keys | _suggest_language(context) | borrowed_languages


def _suggest_gentle_tuning(context: InitContext) -> CommentedKeys:
    """Suggests the keys that make Whisper forget less, if it already knows the language. See docs/forgetting.md."""
    keys: CommentedKeys = {}
    if context.hours >= _MIN_HOURS_FOR_FEW_EPOCHS:
        keys["train.epochs"] = (min(typical_epochs(context).fine_tuning, _FEW_EPOCHS), "")
    if not any(key.startswith(_KEYS_THAT_RULE_OUT_THE_SCALE) for key in context.settings):
        keys["optim.lr_scale"] = ({"decoder": _DECODER_LR_SCALE}, "a slower decoder forgets less")
    return keys


def utterances_to_detect(context: InitContext) -> list[Utterance]:
    """Returns the training rows whose language the model must detect. There are none if the job names a language."""
    if "model.language" in context.settings or _suggest_language(context):
        return []
    return [utterance for utterance in context.sample if not utterance.language]


def _training_languages(context: InitContext) -> list[str]:
    """Returns the languages that the training rows name, the most common first."""
    counts = Counter(utterance.language for utterance in context.sample)
    return [language for language, _ in counts.most_common() if language]


def _suggest_language(context: InitContext) -> CommentedKeys:
    """Suggests `model.language`, which is the language of the rows that name none.

    If every row names a language, it is suggested only if they all agree. Otherwise the most common language is
    suggested if at least half of all the rows name it.
    """
    languages = _training_languages(context)
    if not languages:
        return {}
    row_languages = [utterance.language for utterance in context.sample]
    if None not in row_languages:
        return {"model.language": (languages[0], "")} if len(languages) == 1 else {}
    if 2 * row_languages.count(languages[0]) >= len(row_languages):
        return {"model.language": (languages[0], "for the rows that name no language")}
    return {}


def _suggest_borrowed_languages(context: InitContext) -> CommentedKeys:
    """Suggests `model.borrow_language`, which gives a token to each language of the job that Whisper lacks."""
    if any(key.startswith("model.borrow_language") for key in context.settings):  # the user has chosen the tokens
        return {}
    named = [
        *_training_languages(context),
        context.settings.get("model.language"),
        *(utterance.language for utterance in context.scored_utterances),
    ]
    languages = list(dict.fromkeys(str(language) for language in named if language))
    lacking = [language for language in languages if not whisper_has_language(language)]
    if not lacking:
        return {}
    for language in lacking:  # a misspelt name must not be given a token as if it were a new language
        if not is_language(language):
            raise UserError(
                f'"{language}" is not known as a language. Give its code, such as "de", '
                "or name the token that it takes over in model.borrow_language."
            )
    names_in_use = {name for language in languages for name in candidate_names(language)}
    free_codes = (code for code in _SPARE_CODES if code not in names_in_use)
    borrowed = {language: next(free_codes, "en") for language in lacking}  # "en" once the spare codes run out
    comment = "Whisper lacks it, so it takes another's token; a related one is best"
    return {"model.borrow_language": (borrowed, comment)}

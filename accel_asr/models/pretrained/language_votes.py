"""Settles the language of training data that names none.

The pretrained model detects the language of a few clips, and each clip is one vote. The votes map a language's code to
its count, and the most common comes first. `model_name` is what messages call that model, such as "Whisper".
"""

import logging
from collections.abc import Callable, Mapping, Sequence

from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance
from accel_asr.errors import RunError, UserError
from accel_asr.models.builtin import LateSuggestions
from accel_asr.models.suggestions import CommentedKeys
from accel_asr.utils.seeding import Stream, generator
from accel_asr.utils.terminal import show_progress

logger = logging.getLogger(__name__)

# A model often mistakes the language of a clip that has only a word or two. So more clips are loaded than will vote,
# and the longest are chosen. All clips of at least `_LONG_ENOUGH_SECONDS` count as equally long, so the choice among
# them stays random. The numbers are rules of thumb: each vote costs one pass of the encoder.
_LOADED_CLIPS = 48
_VOTING_CLIPS = 12
_LONG_ENOUGH_SECONDS = 3
_MIN_CLEAR_VOTES = 8


def choose_clips(utterances: Sequence[Utterance], sample_rate: int, seed: int) -> list[audio_io.Wave]:
    """Returns the waves that vote. Utterances with an empty transcript have no speech, so they are a last resort."""
    candidates = [utterance for utterance in utterances if utterance.target] or utterances
    waves = []
    for row in generator(seed, Stream.FIT).permutation(len(candidates))[:_LOADED_CLIPS]:
        try:
            waves.append(audio_io.load(candidates[row], sample_rate))
        except audio_io.AudioError as error:  # training reports such a file when it reaches it
            logger.debug("An unreadable clip does not vote on the language: %s", error)
    if not waves:
        raise UserError("No audio could be read to tell its language by. Set model.language.")
    waves.sort(key=lambda wave: min(len(wave), _LONG_ENOUGH_SECONDS * sample_rate), reverse=True)
    return waves[:_VOTING_CLIPS]


def find_majority(votes: Mapping[str, int], model_name: str) -> str:
    """Returns the language with more than half of the votes. Raises `UserError` if there is none."""
    winner = max(votes, key=votes.__getitem__)
    if 2 * votes[winner] <= sum(votes.values()):
        raise UserError(_describe_disagreement(votes, model_name))
    return winner


def warn_of_minority(votes: Mapping[str, int], model_name: str) -> list[str]:
    """Returns a note for the summary of a run whose language won only some of the votes, and else no note."""
    if len(votes) <= 1:
        return []
    return [f"Warning: Every row is trained as {next(iter(votes))}. {_describe_disagreement(votes, model_name)}"]


def suggest_language(vote: Callable[[], Mapping[str, int]] | None, model_name: str) -> LateSuggestions:
    """Returns `model.language` for `init`. `vote` gives the votes, and is None if the model is unavailable.

    The clips must all agree, but for a few strays. This is stricter than `train`, which accepts a majority but warns of
    it. Once the job names a language, `train` detects nothing, and so could not warn.
    """
    not_detected = (
        f"The job has no model.language, since {model_name} could not be loaded to listen to the clips. "
        "Add it, or `train` will listen when it starts."
    )
    if vote is None:
        return LateSuggestions({}, [not_detected])
    show_progress(f"{model_name} listens to some clips for their language. --set model.language=CODE skips this.")
    try:
        votes = vote()
    except RunError as error:
        logger.debug("The language could not be detected.", exc_info=True)
        return LateSuggestions({}, [not_detected, str(error)])
    winner, *others = votes
    # A strong accent makes the model hear all sorts of languages, once each. A second language gets several votes.
    are_others_strays = votes[winner] >= _MIN_CLEAR_VOTES and all(votes[language] == 1 for language in others)
    if others and not are_others_strays:
        raise UserError(_describe_disagreement(votes, model_name))
    keys: CommentedKeys = {"model.language": (winner, format_votes(votes, model_name))}
    if not others:
        return LateSuggestions(keys, [])
    warning = (
        f"Warning: Every row is trained as {winner}, though {format_votes(votes, model_name)}. "
        'An accent can cause that. If some rows are in another language, give each row its "language".'
    )
    return LateSuggestions(keys, [warning])


def format_votes(votes: Mapping[str, int], model_name: str) -> str:
    """Returns a phrase such as "Whisper heard en in 4 and zh in 2 of 6 clips"."""
    *others, last = (f"{code} in {count}" for code, count in votes.items())
    counts = f"{', '.join(others)} and {last}" if others else last
    return f"{model_name} heard {counts} of {sum(votes.values())} clips"


def _describe_disagreement(votes: Mapping[str, int], model_name: str) -> str:
    """Returns the message for votes that name several languages, with the ways to settle the question."""
    return (
        f"The clips disagree on their language: {format_votes(votes, model_name)}. "
        f"If they are all in one language, name it, as in --set model.language={next(iter(votes))}. "
        'If they are in several, give each row its "language".'
    )

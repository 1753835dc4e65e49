"""Lets a pretrained Whisper detect the language of training data that names none.

Whisper detects the language of a few clips, and each clip is one vote. The votes map a language's code to its count.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.whisper.encoder import EncoderWindow
from accel_asr.models.whisper.network import Network
from accel_asr.models.whisper.vocabulary import Vocabulary
from accel_asr.utils.seeding import Stream, generator

logger = logging.getLogger(__name__)

# Whisper often mistakes the language of a clip that has only a word or two. So more clips are loaded than will vote,
# and the longest are chosen. All clips of at least `_LONG_ENOUGH_SECONDS` count as equally long, so the choice among
# them stays random. The numbers are rules of thumb: each vote costs one pass of the encoder over a full 30 s.
_LOADED_CLIPS = 48
_VOTING_CLIPS = 12
_LONG_ENOUGH_SECONDS = 3


@torch.no_grad()
def vote_on_language(
    network: Network, vocabulary: Vocabulary, window: EncoderWindow, utterances: Sequence[Utterance], seed: int
) -> dict[str, int]:
    """Returns the votes of a random sample of the utterances. The language with the most votes comes first."""
    votes = Counter[str]()
    for wave in _choose_clips(utterances, window.sample_rate, seed):
        encoded = network.encode(**window.pad([wave], window.full_frames))
        votes.update(detect_languages(network, vocabulary, encoded, list(vocabulary.language_tokens)))
    logger.debug("The votes on the language are %s.", dict(votes))
    return dict(votes.most_common())


def detect_languages(
    network: Network, vocabulary: Vocabulary, encoded: torch.Tensor, codes: Sequence[str]
) -> list[str]:
    """Returns the likeliest of the given language codes for each row of the encoder's output."""
    tokens = [vocabulary.language_tokens[code] for code in codes]
    probabilities = network.language_probabilities(encoded, vocabulary.start, tokens)
    return [codes[best] for best in probabilities.argmax(-1).tolist()]


def format_votes(votes: Mapping[str, int]) -> str:
    """Returns a phrase such as "en in 4 and zh in 2 of 6 clips"."""
    *others, last = (f"{code} in {count}" for code, count in votes.items())
    counts = f"{', '.join(others)} and {last}" if others else last
    return f"{counts} of {sum(votes.values())} clips"


def describe_disagreement(votes: Mapping[str, int]) -> str:
    """Returns the message for votes that name several languages, with the ways to settle the question."""
    return (
        f"The clips disagree on their language: Whisper heard {format_votes(votes)}. "
        f"If they are all in one language, name it, as in --set model.language={next(iter(votes))}. "
        'If they are in several, give each row its "language".'
    )


def _choose_clips(utterances: Sequence[Utterance], sample_rate: int, seed: int) -> list[audio_io.Wave]:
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

"""Letting a pretrained Whisper tell the language of a job that names none."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from accel_asr.data.audio import audio_io
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.whisper.encoding import Windows
from accel_asr.models.whisper.labels import Labels
from accel_asr.models.whisper.network import Network
from accel_asr.utils.seeding import Stream, generator

_VOTERS, _CANDIDATES = 12, 48  # clips
_ENOUGH_SECONDS = 3  # Whisper often mistakes the language of a word or two


@torch.no_grad()
def language_votes(
    network: Network, labels: Labels, windows: Windows, rate: int, utterances: Sequence[Utterance], seed: int
) -> dict[str, int]:
    """How many of some clips Whisper hears in each language. The language with the most comes first."""
    waves = []
    for row in generator(seed, Stream.FIT).permutation(len(utterances))[:_CANDIDATES]:
        with contextlib.suppress(audio_io.AudioError):  # training names such a file when it reaches it
            waves.append(audio_io.load(utterances[row], rate))
    if not waves:
        raise UserError("No audio could be read to tell its language by. Set model.language.")
    waves.sort(key=lambda wave: min(len(wave), _ENOUGH_SECONDS * rate), reverse=True)
    codes, tokens = list(labels.languages), list(labels.languages.values())
    votes = Counter[str]()
    for wave in waves[:_VOTERS]:
        encoded = network.encode(**windows.pad([wave], windows.full))
        votes[codes[int(network.language_odds(encoded, labels.start, tokens)[0].argmax())]] += 1
    return dict(votes.most_common())


def format_votes(votes: Mapping[str, int]) -> str:
    """As in "en in 4 and zh in 2 of 6 clips"."""
    *others, last = (f"{code} in {count}" for code, count in votes.items())
    shares = f"{', '.join(others)} and {last}" if others else last
    return f"{shares} of {sum(votes.values())} clips"


def describe_disagreement(votes: Mapping[str, int]) -> str:
    """The votes, and the ways to settle them."""
    return (
        f"The clips disagree on their language: Whisper heard {format_votes(votes)}. "
        f"If they are all in one language, name it, as in --set model.language={next(iter(votes))}. "
        'If they are in several, give each row its "language".'
    )

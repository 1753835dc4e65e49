"""Letting a pretrained Whisper tell the language of a job that names none."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import torch

from accel_asr.data import audio
from accel_asr.data.manifest import Utterance
from accel_asr.errors import UserError
from accel_asr.models.whisper.encoding import Windows
from accel_asr.models.whisper.labels import Labels
from accel_asr.models.whisper.network import Network
from accel_asr.seeding import Stream, generator

_LISTENED = 6  # utterances


@torch.no_grad()
def heard_language(
    network: Network, labels: Labels, windows: Windows, rate: int, utterances: Sequence[Utterance], seed: int
) -> tuple[str, str]:
    """Its code, and how sure that is, in words."""
    odds = []
    for row in generator(seed, Stream.FIT).permutation(len(utterances))[:_LISTENED]:
        with contextlib.suppress(audio.AudioError):  # training names such a file when it reaches it
            encoded = network.encode(**windows.pad([audio.load(utterances[row], rate)], windows.full))
            odds.append(network.language_odds(encoded, labels.start, list(labels.languages.values()))[0])
    if not odds:
        raise UserError("No audio could be read to tell its language by. Set model.language.")
    best = int(torch.stack(odds).sum(0).argmax())
    return list(labels.languages)[best], f"{Counter(int(one.argmax()) for one in odds)[best]} of {len(odds)} clips"

"""Lets Whisper detect the language of its input, and vote on that of training data that names none."""

import logging
from collections import Counter
from collections.abc import Sequence

import torch

from accel_asr.data.utterance import Utterance
from accel_asr.models.pretrained.language_votes import choose_clips
from accel_asr.models.whisper.encoder import EncoderWindow
from accel_asr.models.whisper.network import Network
from accel_asr.models.whisper.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MODEL_NAME = "Whisper"  # in messages about the votes


@torch.no_grad()
def vote_on_language(
    network: Network, vocabulary: Vocabulary, window: EncoderWindow, utterances: Sequence[Utterance], seed: int
) -> dict[str, int]:
    """Returns the votes of a random sample of the utterances. The language with the most votes comes first."""
    votes = Counter[str]()
    for wave in choose_clips(utterances, window.sample_rate, seed):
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

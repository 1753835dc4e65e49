"""Detects the spoken language with an encoder-decoder model, which was trained to predict its own prompt too.

The decoder reads the prompt up to the spoken language's token, and the probabilities of the next token give the guess.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from accel_asr.data.sampling.batches import Inputs
from accel_asr.models.seq2seq.network import Network

_MIN_PROBABILITY = 0.5  # a guess counts only if it is likelier than all the other languages together


class Guess(NamedTuple):
    code: str
    probability: float


@dataclass(frozen=True)
class LanguageDetector:
    """Chooses among the languages in `language_tokens`."""

    prefix: list[int]  # the prompt's tokens before that of the spoken language
    language_tokens: Mapping[str, int]  # by the language's code
    fallback: str  # for audio that gives no clear guess, as a single word often does

    def guess(self, network: Network, encoded: Any) -> list[Guess]:
        """Returns the likeliest language of each row of the encoder's output."""
        codes = list(self.language_tokens)
        logits = network.next_token_logits(encoded, self.prefix)[:, list(self.language_tokens.values())]
        best = logits.float().softmax(-1).max(-1)
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [Guess(codes[index], probability) for index, probability in pairs]

    def detect(self, network: Network, encoded: Any) -> list[str]:
        """Returns the language to prompt each row with."""
        guesses = self.guess(network, encoded)
        return [code if probability > _MIN_PROBABILITY else self.fallback for code, probability in guesses]

    @torch.no_grad()
    def vote(self, network: Network, clips: Iterable[Inputs]) -> dict[str, int]:
        """Returns the votes of the clips with a clear guess. If there is none, the clip with the best guess decides."""
        guesses = [guess for clip in clips for guess in self.guess(network, network.encode(clip))]
        clear = [guess for guess in guesses if guess.probability > _MIN_PROBABILITY]
        voters = clear or [max(guesses, key=lambda guess: guess.probability)]
        return dict(Counter(guess.code for guess in voters).most_common())

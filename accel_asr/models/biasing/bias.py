"""`Bias`, which tells a beam search what each token adds to the score of a hypothesis."""

import functools
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from accel_asr.models.biasing.hotwords import Hotword, HotwordScorer, check_spelling, count_letters, read_hotwords
from accel_asr.models.biasing.ngram import NgramScorer
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.biasing.spelling import TokenTexts, find_alphabet, fold, fold_words

BiasState = tuple[Hashable, ...]  # each scorer's state

_MAX_CACHED_STEPS = 200_000
_MIN_TRIED_TOKENS = 32
# The values of "auto", by whether each token is a letter. To change a word, such a model must give way on every wrong
# letter, and a model with subwords only once or twice. They were chosen on validation data, with wav2vec2 and Parakeet.
_HOTWORD_WEIGHTS = {True: 2.5, False: 1.25}
_LM_WEIGHTS = {True: 0.75, False: 0.15}


class Scorer(Protocol):
    """Scores a folded text piece by piece. Its score is the sum of what `advance` and then `finish` return."""

    max_lead: float  # about the most by which an unfinished word or hotword can be scored too high or too low

    @property
    def start(self) -> Hashable: ...
    def advance(self, state: Any, text: str) -> tuple[Hashable, float]: ...
    def finish(self, state: Any) -> float: ...
    def lead(self, state: Any) -> float: ...
    def max_gain(self, text: str) -> float: ...


class Bias:
    """Sums the scorers for the tokens of one model. Without any scorer, each token adds 0."""

    def __init__(self, token_texts: TokenTexts, scorers: Sequence[Scorer] = ()) -> None:
        self.token_texts = token_texts
        self.start: BiasState = tuple(scorer.start for scorer in scorers)
        self.max_lead = sum(scorer.max_lead for scorer in scorers)
        self._scorers = scorers
        self._folded = [fold(text) for text in token_texts]
        # By token. A search need not try a token that would stay out of its beam even with this gain.
        self.max_gains = [sum(scorer.max_gain(text) for scorer in scorers) for text in self._folded]
        self.lead = functools.lru_cache(_MAX_CACHED_STEPS)(self._lead)
        self.advance = functools.lru_cache(_MAX_CACHED_STEPS)(self._advance)

    def count_tokens_to_try(self, beam: int) -> int:
        """Returns how many of the likeliest tokens a search should try. With a scorer, an unlikely one may win."""
        return max(beam, _MIN_TRIED_TOKENS) if self._scorers else beam

    def _advance(self, state: BiasState, token: int) -> tuple[BiasState, float]:
        """Returns the state after the token, and what the token adds to the log-probability."""
        steps = [scorer.advance(part, self._folded[token]) for scorer, part in zip(self._scorers, state, strict=True)]
        return tuple(part for part, _ in steps), sum(gain for _, gain in steps)

    def _lead(self, state: BiasState) -> float:
        """Returns how much of the score so far is for a hotword that has only begun.

        Hypotheses that wait inside a hotword can fill a beam. So a search also keeps the best one without this lead.
        """
        return sum(scorer.lead(part) for scorer, part in zip(self._scorers, state, strict=True))

    def finish(self, state: BiasState) -> float:
        """Returns what the end of the text adds."""
        return sum(scorer.finish(part) for scorer, part in zip(self._scorers, state, strict=True))


def load_bias(settings: BiasSection, token_texts: TokenTexts) -> Bias:
    """Returns the bias that the settings ask for. A process reads each file once, unless it changes."""
    hotwords = tuple(settings.hotwords) if isinstance(settings.hotwords, list) else settings.hotwords
    weights = (settings.hotword_weight, settings.lm_weight, settings.word_bonus)
    return _build_bias(token_texts, hotwords, settings.lm, *weights, file_stamps(settings))


def file_stamps(settings: Any) -> tuple[int, ...]:
    """Returns numbers that change whenever a file that [decode] names does."""
    files = [value for _, value in settings if isinstance(value, Path) and value.is_file()]
    return tuple(number for file in files for number in (file.stat().st_mtime_ns, file.stat().st_size))


# The cache is not in the family, since that is copied to each loader worker. A run needs two entries: one for
# validation, which has no bias, and one for its test sets.
@functools.lru_cache(2)
def _build_bias(
    token_texts: TokenTexts,
    hotword_source: Path | tuple[str, ...] | None,
    lm: Path | None,
    hotword_weight: float | Literal["auto"],
    lm_weight: float | Literal["auto"],
    word_bonus: float,
    stamps: tuple[int, ...],
) -> Bias:
    writes_letters = all(count_letters(text) <= 1 for text in token_texts)
    if hotword_weight == "auto":
        hotword_weight = _HOTWORD_WEIGHTS[writes_letters]
    if lm_weight == "auto":
        lm_weight = _LM_WEIGHTS[writes_letters]
    alphabet = find_alphabet(token_texts)
    scorers: list[Scorer] = []
    hotwords: list[Hotword] = []
    if hotword_source is not None:
        hotwords = read_hotwords(hotword_source)
        check_spelling(hotwords, alphabet)
        scorers.append(HotwordScorer(hotwords, hotword_weight))
    if lm is not None:
        extra_words = [word for hotword in hotwords for word in fold_words(hotword.text)] if hotword_weight else []
        scorers.append(NgramScorer(lm, lm_weight, word_bonus, alphabet, extra_words))
    return Bias(token_texts, scorers)

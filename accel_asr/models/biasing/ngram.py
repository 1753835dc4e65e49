"""Scores a growing text with an n-gram model of words."""

import bisect
import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accel_asr.errors import UserError
from accel_asr.models.biasing.hotwords import count_letters
from accel_asr.models.biasing.ngram_file import END, UNKNOWN, open_ngram_file
from accel_asr.models.biasing.spelling import fold_words
from accel_asr.scoring.unspaced import is_unspaced
from accel_asr.utils.text import format_list

_LN_10 = math.log(10)  # KenLM's logarithms have the base 10
_NEVER = -90 * _LN_10  # toolkits write -99 for a word that cannot occur, and KenLM gives a missing <unk> -100
# An unknown word has the probability of <unk>, times that of a random spelling. Without the second factor, the search
# would run many words together into one unknown word.
_LETTER_LOG_PROB = -math.log(30)
_MAX_CACHED_BEGINNINGS = 100_000
_TYPICAL_MAX_GAIN = 5.0  # how far the context may raise a word's log-probability above its unigram's


class NgramState(NamedTuple):
    """What the scorer remembers of a text."""

    context: Any  # a `kenlm.State`, which stands for the last whole words
    beginning: str  # the letters of the word that is being written


class NgramScorer:
    """Adds `weight` times the log-probability of a folded text, and `word_bonus` for each of its words.

    A word that has only begun is scored as the likeliest word that begins so, until it is complete. Hypotheses in
    mid-word can then be compared with those that have just paid for a word.
    """

    def __init__(
        self, path: Path, weight: float, word_bonus: float, alphabet: frozenset[str], extra_words: Iterable[str]
    ) -> None:
        """The `extra_words` that the file lacks, such as hotwords, are scored like its rarest word."""
        self._model, self._new_context, file_words = open_ngram_file(path)
        self._weight = weight
        self._word_bonus = word_bonus
        self.max_lead = weight * _TYPICAL_MAX_GAIN
        self.start = NgramState(self._new_context(), "")
        self._model.BeginSentenceWrite(self.start.context)

        no_context = self._new_context()
        self._model.NullContextWrite(no_context)
        unigrams = {word: self._score_word(no_context, word)[1] for word in file_words}
        # Maps a folded word to the file's. Of "The" and "the", the likelier is written last, and so stays.
        by_folded = _fold_file_words(sorted(unigrams, key=unigrams.__getitem__), alphabet, path)
        self._file_words = {folded: word for folded, word in by_folded.items() if unigrams[word] > _NEVER}
        log_probs = {folded: unigrams[word] for folded, word in self._file_words.items()}
        self._rarest_log_prob = min(log_probs.values(), default=_NEVER)
        self._has_unknown = self._score_word(no_context, UNKNOWN)[1] > _NEVER
        self._unknown_log_prob = self._score_unknown(no_context)[1]
        self._extra_words = set(extra_words) - set(log_probs)
        log_probs |= dict.fromkeys(self._extra_words, self._rarest_log_prob)
        self._sorted_words = sorted(log_probs)
        self._sorted_log_probs = np.array([log_probs[word] for word in self._sorted_words])
        self._estimate = functools.lru_cache(_MAX_CACHED_BEGINNINGS)(self._estimate_word)

    def advance(self, state: NgramState, text: str) -> tuple[NgramState, float]:
        """Returns the state after more folded text, and what that text adds to the score."""
        context = state.context
        gain = -self._estimate(state.beginning)
        *words, beginning = (state.beginning + text).split(" ")
        for word in filter(None, words):
            if word in self._file_words:
                context, log_prob = self._score_word(context, self._file_words[word])
            else:
                context, log_prob = self._score_unknown(context)
                log_prob += _LETTER_LOG_PROB * count_letters(word)
                if word in self._extra_words:
                    log_prob = max(log_prob, self._rarest_log_prob)
            gain += self._weight * log_prob + self._word_bonus
        return NgramState(context, beginning), gain + self._estimate(beginning)

    def finish(self, state: NgramState) -> float:
        """Returns what the end of the text adds."""
        state, gain = self.advance(state, " ")
        return gain + self._weight * self._score_word(state.context, END)[1]

    def lead(self, state: NgramState) -> float:
        return 0.0  # the estimate for a word that has begun is a cost

    def max_gain(self, text: str) -> float:
        """Returns about the most that this text can add."""
        return self.max_lead + max(self._word_bonus, 0)

    def _score_word(self, context: Any, word: str) -> tuple[Any, float]:
        """Returns the context after one of the file's words, and the natural logarithm of its probability."""
        new_context = self._new_context()
        return new_context, _LN_10 * self._model.BaseScore(context, word, new_context)

    def _score_unknown(self, context: Any) -> tuple[Any, float]:
        """Scores <unk>. In a file without it, the rarest word stands in, or no other word could ever be written."""
        new_context, log_prob = self._score_word(context, UNKNOWN)
        return new_context, log_prob if self._has_unknown else self._rarest_log_prob

    def _estimate_word(self, beginning: str) -> float:
        """Returns the score of the likeliest word that begins so, without any context."""
        if not beginning:
            return 0.0
        first = bisect.bisect_left(self._sorted_words, beginning)
        stop = bisect.bisect_left(self._sorted_words, beginning + chr(0x10FFFF))
        as_unknown = self._unknown_log_prob + _LETTER_LOG_PROB * count_letters(beginning)
        return self._weight * float(self._sorted_log_probs[first:stop].max(initial=as_unknown)) + self._word_bonus


def _fold_file_words(file_words: list[str], alphabet: frozenset[str], path: Path) -> dict[str, str]:
    """Maps each word that the acoustic model can write to its spelling in the file. Most words must be such words."""
    by_folded = {}
    unusable = []
    for word in file_words:
        folded = fold_words(word)
        if len(folded) == 1 and alphabet.issuperset(folded[0]):
            by_folded[folded[0]] = word
        else:
            unusable.append(word)
    if not file_words:
        raise UserError(f"{path}: decode.lm has no words.")
    if 2 * len(unusable) > len(file_words):
        examples = format_list(f'"{word}"' for word in reversed(unusable))
        advice = "Build it from text in the model's own letters."
        if len(unusable[-1]) > 1 and is_unspaced(unusable[-1]) and alphabet.issuperset(unusable[-1]):
            advice = "In a script without spaces, build it from text with a space after each character."
        raise UserError(
            f"{path}: the acoustic model cannot spell {len(unusable):,} of the {len(file_words):,} words of decode.lm: "
            f"{examples}. {advice}"
        )
    return by_folded

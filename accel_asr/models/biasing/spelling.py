"""Turns a model's tokens, the hotwords and a language model's words into text that can be compared.

Such text is *folded*: it has no capitals, and a space in place of each punctuation mark. In a script without spaces,
such as Chinese, each character stands between two spaces, and so is a word of its own.
"""

import functools
import unicodedata
from collections.abc import Callable, Iterable

from accel_asr.scoring.normalization import APOSTROPHE_VARIANT, INVISIBLE_CHARACTER
from accel_asr.scoring.unspaced import UNSPACED_CHARACTER

_PUNCTUATION_THAT_IS_SPELLING = "'#%&@"  # as in "don't", "C#" and "AT&T"

TokenTexts = tuple[str, ...]  # what each token adds to a text, such as " the", "ing" or " ". The blank's is empty.


def fold(text: str) -> str:
    """Folds each character on its own, so that a text folds the same whole or token by token."""
    return "".join(map(_fold_character, text))


def fold_words(text: str) -> list[str]:
    """Returns the folded words of a whole text."""
    return fold(unicodedata.normalize("NFC", text)).split()


@functools.cache
def _fold_character(character: str) -> str:
    character = INVISIBLE_CHARACTER.sub("", APOSTROPHE_VARIANT.sub("'", character))
    if character in _PUNCTUATION_THAT_IS_SPELLING:  # so is the empty string
        return character
    if character.isspace() or unicodedata.category(character).startswith("P"):
        return " "
    if UNSPACED_CHARACTER.match(character):
        return f" {character} "
    # The capital "I" may stand for the Turkic "ı", so the four letters are one here.
    return "i" if character in "İı" else character.casefold()


def find_alphabet(token_texts: Iterable[str]) -> frozenset[str]:
    """Returns the folded characters that the tokens can write, with the space."""
    return frozenset(fold("".join(token_texts)) + " ")


def read_token_texts(detokenize: Callable[[list[int]], str], token_count: int) -> TokenTexts:
    """Finds out what each token adds to a text, whichever way its tokenizer marks the ends of words.

    A tokenizer strips the spaces around a text. So each token is decoded between two copies of an anchor, which is a
    token that makes no space on either side of it.
    """
    for anchor in range(token_count):
        anchor_text = detokenize([anchor])
        if anchor_text.isalnum() and detokenize([anchor, anchor]) == 2 * anchor_text:
            texts = (detokenize([anchor, token, anchor]) for token in range(token_count))
            return tuple(text.removeprefix(anchor_text).removesuffix(anchor_text) for text in texts)
    words = (detokenize([token]) for token in range(token_count))  # without an anchor, each token is a whole word
    return tuple(word and f" {word}" for word in words)

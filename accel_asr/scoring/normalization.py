"""Normalises references and hypotheses before they are scored, so that text that only looks different is no error.

`normalizer` is the setting `decode.normalize`. All its three values remove tags such as "[noise]" and "<|0.00|>":

- "none" otherwise only composes the characters (NFC) and collapses white space.
- "basic" also folds case and drops punctuation. It keeps combining marks, which are the vowels of many scripts.
- "english" applies Whisper's English normaliser, which also unifies numbers, contractions and spellings.

An unspaced script is one that puts no spaces between words, like Chinese. Removing a tag or a comma from such text must
not leave a space behind, because the character error rate would count it. A change here that can alter an error rate
needs a new `rates.VERSION`.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

from accel_asr.errors import import_extra
from accel_asr.scoring.unspaced import UNSPACED, is_wide

# The patterns without a leading underscore are public because `version_1.py` searches texts for them.

# Tags.
_SPECIAL_TOKEN = re.compile(r"<\|[^|<>]*\|>")  # like <|en|>
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # like <unk> or [noise], but not [two words]
# One or more tags between two characters of an unspaced script, as in "你好[noise]世界".
TAGS_IN_UNSPACED_TEXT = re.compile(f"(?<=[{UNSPACED}])(?:{_SPECIAL_TOKEN.pattern}|{_TAG.pattern})++(?=[{UNSPACED}])")

# Punctuation. It is wide if it takes the width of a Han character, and otherwise narrow, as all of ASCII's is. Narrow
# punctuation first becomes a placeholder, which is later dropped inside unspaced text, and turned into a space anywhere
# else. The placeholder is safe to use, because any "\0" of the text itself is removed earlier, as invisible.
_PLACEHOLDER = "\0"
# This matches what the ", " of "你好, 世界" has become.
_PLACEHOLDER_IN_UNSPACED_TEXT = re.compile(f"(?<=[{UNSPACED}]){_PLACEHOLDER}+ ?(?=[{UNSPACED}])")
# Wide punctuation, like the Chinese comma, leaves no space behind. The exception is between two words of a script with
# spaces, as in "yes、no", which would otherwise become one word.
_WIDE_PUNCTUATION = "[\u3001-\u3004\u3008-\u3020\u30fb\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff60]"
WIDE_PUNCTUATION_BETWEEN_WORDS = re.compile(f"(?<=[^\\W{UNSPACED}]){_WIDE_PUNCTUATION}+(?=[^\\W{UNSPACED}])")
# Armenian writes its question, exclamation and stress marks inside a word. Arabic's tatweel only lengthens a word.
PUNCTUATION_INSIDE_WORD = re.compile("[\u055b\u055c\u055e\u0640]")

# What people type for an apostrophe: accents, modifier letters, quotation marks, primes, the geresh and the saltillo.
APOSTROPHE_VARIANT = re.compile(
    "[`\u00b4\u02b9\u02bb-\u02bd\u02c8\u0384\u055a\u05f3\u1fbd\u1fbf\u2018\u2019\u201b\u2032\u2035\ua78b\ua78c"
    "\uff07\uff40]"
)
AFRIKAANS_APOSTROPHE_N = "\u0149"  # one character for "'n"
# An apostrophe is kept only inside a word, as in "don't". At the edge of a word, or beside a character of an unspaced
# script, it counts as a quotation mark.
_APOSTROPHE_AT_WORD_EDGE = re.compile(r"(?<!\S)'+|'+(?!\S)")
_APOSTROPHE_IN_UNSPACED_TEXT = re.compile(f"(?<=[{UNSPACED}])'+|'+(?=[{UNSPACED}])")

# The control characters that are not white space, and the characters that Unicode calls "default ignorable", such as
# the soft hyphen and the zero-width space. The joiners are left out, since they have a rule of their own below.
INVISIBLE_CHARACTER = re.compile(
    "[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u200b\u200e\u200f\u202a-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff]"
)
# The joiners are the zero-width joiner and non-joiner, and Mongolian's variation selectors. They are part of the
# spelling between two letters of a cursive script, such as Arabic, and after a letter of an Indic script. Anywhere else
# they are stray: they only affect ligatures and emoji.
_JOINERS = "\u180b-\u180f\u200c\u200d"
_CURSIVE = (
    "\u0620-\u065f\u066e-\u06d3\u06d5-\u06ff\u0710-\u07f5\u0840-\u08ff\u1820-\u18aa\ufb50-\ufdfb\ufe70-\ufefc"
    "\U0001e900-\U0001e94b"
)
_INDIC = "\u0900-\u0963\u0970-\u0df3\u1000-\u103f\u1780-\u17d3"
JOINER = re.compile(f"[{_JOINERS}]")
# This matches a joiner that follows neither kind of letter, or that follows a cursive letter but precedes none.
_STRAY_JOINER = re.compile(
    f"(?<![{_CURSIVE}{_INDIC}])[{_JOINERS}]|(?<![{_INDIC}])[{_JOINERS}](?![{_CURSIVE}{_JOINERS}])"
)

# Case. In the Turkic languages, the capital of the dotless "ı" is "I", and the capital of "i" is "İ".
_TURKIC_LANGUAGES = {
    "tr",
    "tur",
    "turkish",
    "türkçe",
    "turkce",
    "az",
    "aze",
    "azj",
    "azerbaijani",
    "azeri",
    "crh",  # Crimean Tatar
    "gag",  # Gagauz
}
COMBINING_DOT_ABOVE = "\u0307"
GREEK_CAPITAL = re.compile("[\u0391-\u03ab]")
_GREEK_WORD_IN_CAPITALS = re.compile(r"\b[\u0391-\u03ab]+\b")
_SIGMA_AT_WORD_END = re.compile(r"(?<=\w)σ\b")
_WORD = re.compile(r"\w+")


def normalize(text: str, normalizer: str, language: str | None = None) -> str:
    """Returns one text normalised by itself. For a reference and its hypothesis, use `normalize_pair`."""
    normalized, _ = normalize_pair(text, "", normalizer, language)
    return normalized


def normalize_pair(reference: str, hypothesis: str, normalizer: str, language: str | None = None) -> tuple[str, str]:
    """Returns the normalised reference and hypothesis.

    They are normalised together because a capital can have two lower-case forms: "I" is "i" or the Turkic "ı", and a
    Greek capital may have lost an accent. One text may show which form the other means. `language` is a code or a name,
    and matters only for the Turkic "I".
    """
    texts = [_remove_tags(reference), _remove_tags(hypothesis)]
    if normalizer != "none":
        texts = [_unify_characters(text) for text in texts]
        # These two steps need the capitals, so they come before the case is folded.
        texts = _lower_turkic_i(texts, language)
        texts = _match_greek_capitals(texts)
        apply_rules = _load_english_normalizer() if normalizer == "english" else _remove_punctuation
        texts = [_fold_case(apply_rules(text)) for text in texts]
    reference, hypothesis = (" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)
    return reference, hypothesis


def has_words(references: Iterable[str], normalizer: str) -> bool:
    """Returns whether any reference has a word left after normalising. Without one, there is no error rate."""
    return any(normalize(reference, normalizer) for reference in references)


def is_turkic(language: str | None) -> bool:
    """Returns whether a language has the dotless i. It takes forms like "tr", "tr-TR", "<|tr|>" and "Turkish"."""
    if not language:
        return False
    subtags = re.findall(r"[^\W_]+", _fold_case(language))
    return bool(subtags) and subtags[0] in _TURKIC_LANGUAGES


def _remove_tags(text: str) -> str:
    """Replaces each tag with a space, or with nothing between two characters of an unspaced script."""
    text = TAGS_IN_UNSPACED_TEXT.sub("", text)
    text = _SPECIAL_TOKEN.sub(" ", text)
    return _TAG.sub(" ", text)


def _unify_characters(text: str) -> str:
    """Returns the text composed (NFC), with only the ASCII apostrophe, and without invisible characters."""
    text = INVISIBLE_CHARACTER.sub("", text)
    text = PUNCTUATION_INSIDE_WORD.sub("", text)
    if JOINER.search(text):  # this search is much faster than the substitution
        text = _STRAY_JOINER.sub("", text)
    text = unicodedata.normalize("NFC", text).replace(AFRIKAANS_APOSTROPHE_N, "'n")
    return APOSTROPHE_VARIANT.sub("'", text)


def _lower_turkic_i(texts: list[str], language: str | None) -> list[str]:
    """Turns "I" into the dotless "ı" in both texts, if the language or the letters of either show they are Turkic."""
    reference, hypothesis = texts
    both = reference + hypothesis
    if "I" not in both:
        return texts
    if is_turkic(language):
        return [reference.replace("I", "ı"), hypothesis.replace("I", "ı")]
    if "ı" in both or "İ" in both:
        return [_lower_i_in_turkic_words(reference, hypothesis), _lower_i_in_turkic_words(hypothesis, reference)]
    return texts


def _lower_i_in_turkic_words(text: str, other_text: str) -> str:
    """Turns "I" into the dotless "ı", except in the words that seem to be English.

    Turkic letters may come from a single Turkish name in an English sentence. So an ASCII word keeps its "I" if the
    other text spells that word with "i", and never with "ı".
    """
    other_words = set(_WORD.findall(other_text.replace("I", "ı").lower()))

    def convert_word(match: re.Match[str]) -> str:
        word = match[0]
        dotless_word = word.replace("I", "ı")
        seems_english = word.isascii() and word.lower() in other_words and dotless_word.lower() not in other_words
        return word if seems_english else dotless_word

    return _WORD.sub(convert_word, text)


def _match_greek_capitals(texts: list[str]) -> list[str]:
    """Removes the accents of a Greek word from both texts, if either text has that word in capitals.

    Greek is written without accents in capitals, so the missing accent must not count as an error.
    """
    words_in_capitals = set()
    for text in texts:
        if not GREEK_CAPITAL.search(text):
            continue
        for word in _GREEK_WORD_IN_CAPITALS.findall(text):
            # A one-letter word is also a capital at the start of an ordinary sentence, where its accent would be
            # written. So a missing accent is excused only if the whole text is in capitals.
            if len(word) > 1 or text.isupper():
                words_in_capitals.add(_to_unaccented_capitals(word))
    if not words_in_capitals:
        return texts

    def convert_word(match: re.Match[str]) -> str:
        unaccented = _to_unaccented_capitals(match[0])
        return unaccented if unaccented in words_in_capitals else match[0]

    return [_WORD.sub(convert_word, text) for text in texts]


def _to_unaccented_capitals(word: str) -> str:
    decomposed = unicodedata.normalize("NFD", word)
    return "".join(filter(str.isalnum, decomposed)).upper()


def _fold_case(text: str) -> str:
    """Returns the text in lower case, by Unicode's case folding with two corrections.

    Folding turns "İ" into "i" plus a combining dot. That dot is dropped, so that the letter equals a plain "i". Folding
    also turns the Greek final "ς" into "σ". The "ς" is restored, because people read the normalised text in reports.
    """
    text = text.casefold().replace("i" + COMBINING_DOT_ABOVE, "i")
    return _SIGMA_AT_WORD_END.sub("ς", text) if "σ" in text else text


def _remove_punctuation(text: str) -> str:
    """Applies the rules of "basic": drops punctuation and symbols, and folds variants such as full-width letters."""
    text = WIDE_PUNCTUATION_BETWEEN_WORDS.sub(" ", text)
    text = "".join(map(_replace_if_punctuation, text))
    if not text.isascii():  # ASCII holds no unspaced script, so it can skip these searches
        text = _APOSTROPHE_IN_UNSPACED_TEXT.sub(_PLACEHOLDER, text)
        text = _PLACEHOLDER_IN_UNSPACED_TEXT.sub("", text)
    text = unicodedata.normalize("NFKC", text.replace(_PLACEHOLDER, " "))
    return _APOSTROPHE_AT_WORD_EDGE.sub("", text)


@functools.cache
def _replace_if_punctuation(character: str) -> str:
    """Returns nothing for wide punctuation or symbols, the placeholder for narrow ones, and else the character."""
    is_punctuation_or_symbol = unicodedata.category(character).startswith(("P", "S"))
    if character == "'" or not is_punctuation_or_symbol:
        return character
    return "" if is_wide(character) else _PLACEHOLDER


@functools.cache
def _load_english_normalizer() -> Callable[[str], str]:
    return import_extra("whisper_normalizer.english", "pretrained").EnglishTextNormalizer()

"""Text normalisation, and word, character and mixed error rates."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from rapidfuzz.distance import Levenshtein

from accel_asr.errors import import_extra

# Checkpoints record it. Raise it with any change that can give the same weights another error rate, and add
# that change to `run/older_scoring.py`.
VERSION = 2

_SPECIAL_TOKEN = re.compile(r"<\|[^|<>]*\|>")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_LOOSE_APOSTROPHE = re.compile(r"(?<!\S)'+|'+(?!\S)")
# The scripts that put no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U000323af"
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_MIXED_UNIT = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_MARK = "\0"  # where punctuation stood; no manifest holds it
_MARK_IN_UNSPACED_TEXT = re.compile(f"(?<=[{_UNSPACED}]){_MARK}+ ?(?=[{_UNSPACED}])")
_TAGS_IN_UNSPACED_TEXT = re.compile(f"(?<=[{_UNSPACED}])(?:{_SPECIAL_TOKEN.pattern}|{_TAG.pattern})++(?=[{_UNSPACED}])")
# Wide punctuation leaves no space behind, except between two words of a script that has spaces.
_WIDE_MARK = "[\u3001-\u3004\u3008-\u3020\u30fb\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff60]"
_WIDE_MARKS_BETWEEN_WORDS = re.compile(f"(?<=[^\\W{_UNSPACED}]){_WIDE_MARK}+(?=[^\\W{_UNSPACED}])")
_QUOTE_IN_UNSPACED_TEXT = re.compile(f"(?<=[{_UNSPACED}])'+|'+(?=[{_UNSPACED}])")

# What is typed for an apostrophe: accents, modifier letters, quotation marks, primes, the geresh and the saltillo.
_APOSTROPHE = re.compile(
    "[`\u00b4\u02b9\u02bb-\u02bd\u02c8\u0384\u055a\u05f3\u1fbd\u1fbf\u2018\u2019\u201b\u2032\u2035\ua78b\ua78c"
    "\uff07\uff40]"
)
# Control characters that are no white space, and Unicode's default ignorable code points without the joiners.
_INVISIBLE = re.compile(
    "[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u200b\u200e\u200f\u202a-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff]"
)
# Armenian writes its question, exclamation and stress marks inside a word. Arabic's tatweel only stretches one.
_MARK_INSIDE_A_WORD = re.compile("[\u055b\u055c\u055e\u0640]")
# ZWNJ, ZWJ and Mongolian's selectors are part of the spelling between two letters of a cursive script, such as
# Arabic, and after a letter of an Indic one. Elsewhere they only affect ligatures and emoji.
_JOINERS = "\u180b-\u180f\u200c\u200d"
_CURSIVE = (
    "\u0620-\u065f\u066e-\u06d3\u06d5-\u06ff\u0710-\u07f5\u0840-\u08ff\u1820-\u18aa\ufb50-\ufdfb\ufe70-\ufefc"
    "\U0001e900-\U0001e94b"
)
_INDIC = "\u0900-\u0963\u0970-\u0df3\u1000-\u103f\u1780-\u17d3"
_JOINER = re.compile(f"[{_JOINERS}]")
_STRAY_JOINER = re.compile(
    f"(?<![{_CURSIVE}{_INDIC}])[{_JOINERS}]|(?<![{_INDIC}])[{_JOINERS}](?![{_CURSIVE}{_JOINERS}])"
)

# The languages in which the capital of "ı" is "I", and that of "i" is "İ".
_TURKIC = {"tr", "tur", "turkish", "türkçe", "turkce", "az", "aze", "azj", "azerbaijani", "azeri", "crh", "gag"}
_WORD = re.compile(r"\w+")
_GREEK_CAPITAL = re.compile("[\u0391-\u03ab]")
_GREEK_CAPITALS = re.compile(r"\b[\u0391-\u03ab]+\b")
_FINAL_SIGMA = re.compile(r"(?<=\w)\u03c3\b")

UNITS: dict[str, Callable[[str], Sequence[str]]] = {"wer": str.split, "cer": str, "mer": _MIXED_UNIT.findall}
RATES = tuple(UNITS)


def normalize(text: str, normalizer: str, language: str | None = None) -> str:
    return normalize_pair(text, "", normalizer, language)[0]


def normalize_pair(reference: str, hypothesis: str, normalizer: str, language: str | None = None) -> tuple[str, str]:
    """Normalises the two texts together, since one can tell what a capital letter of the other stands for.

    `basic` folds case and drops punctuation. Combining marks stay: in many scripts they are the vowels.
    """
    texts = [_without_tags(reference), _without_tags(hypothesis)]
    if normalizer != "none":
        texts = [_plain_characters(text) for text in texts]
        texts = _lower_turkic_i(texts, language)
        texts = _match_greek_capitals(texts)
        rules = _english() if normalizer == "english" else _basic
        texts = [_fold_case(rules(text)) for text in texts]
    reference, hypothesis = (" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)
    return reference, hypothesis


def _without_tags(text: str) -> str:
    return _TAG.sub(" ", _SPECIAL_TOKEN.sub(" ", _TAGS_IN_UNSPACED_TEXT.sub("", text)))


def _plain_characters(text: str) -> str:
    """Returns composed text with one kind of apostrophe and no invisible characters."""
    text = _MARK_INSIDE_A_WORD.sub("", _INVISIBLE.sub("", text))
    if _JOINER.search(text):
        text = _STRAY_JOINER.sub("", text)
    text = unicodedata.normalize("NFC", text).replace("\u0149", "'n")  # Afrikaans has one character for the two
    return _APOSTROPHE.sub("'", text)


def _is_turkic(language: str | None) -> bool:
    """Takes a code or a name, such as "tr", "tr-TR", "tur_Latn", "<|tr|>" or "Turkish"."""
    if not language:
        return False
    names = re.findall(r"[^\W_]+", _fold_case(language))
    return bool(names) and names[0] in _TURKIC


def _lower_turkic_i(texts: list[str], language: str | None) -> list[str]:
    """Turns "I" into a dotless i, if the language or the letters of either text show that it is one."""
    reference, hypothesis = texts
    both = reference + hypothesis
    if "I" in both and _is_turkic(language):
        return [reference.replace("I", "ı"), hypothesis.replace("I", "ı")]
    if "I" in both and ("ı" in both or "İ" in both):
        return [_lower_i_in_turkic_words(reference, hypothesis), _lower_i_in_turkic_words(hypothesis, reference)]
    return texts


def _lower_i_in_turkic_words(text: str, other: str) -> str:
    """English can hold a Turkish name. So an ASCII word keeps its "I" if the other text spells it with "i"."""
    other_words = set(_WORD.findall(other.replace("I", "ı").lower()))

    def lowered(match: re.Match[str]) -> str:
        word = match[0]
        dotless = word.replace("I", "ı")
        may_be_english = word.isascii() and word.lower() in other_words
        return word if may_be_english and dotless.lower() not in other_words else dotless

    return _WORD.sub(lowered, text)


def _match_greek_capitals(texts: list[str]) -> list[str]:
    """Greek has no accents in capitals. A word that either text has in capitals loses its accents in both."""
    capitals: set[str] = set()
    for text in filter(_GREEK_CAPITAL.search, texts):
        # A single capital may only start a sentence, and would then have kept its accent.
        words = [word for word in _GREEK_CAPITALS.findall(text) if len(word) > 1 or text.isupper()]
        capitals.update(map(_unaccented_capitals, words))
    if not capitals:
        return texts

    def matched(match: re.Match[str]) -> str:
        unaccented = _unaccented_capitals(match[0])
        return unaccented if unaccented in capitals else match[0]

    return [_WORD.sub(matched, text) for text in texts]


def _unaccented_capitals(word: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFD", word))).upper()


def _fold_case(text: str) -> str:
    """Unicode folds "İ" to "i" and a second dot, which is dropped. The final sigma is put back, for the reader."""
    text = text.casefold().replace("i\u0307", "i")
    return _FINAL_SIGMA.sub("\u03c2", text) if "\u03c3" in text else text


def _basic(text: str) -> str:
    text = "".join(map(_without_punctuation, _WIDE_MARKS_BETWEEN_WORDS.sub(" ", text)))
    if not text.isascii():
        text = _MARK_IN_UNSPACED_TEXT.sub("", _QUOTE_IN_UNSPACED_TEXT.sub(_MARK, text))
    return _LOOSE_APOSTROPHE.sub("", unicodedata.normalize("NFKC", text.replace(_MARK, " ")))


@functools.cache
def _english() -> Callable[[str], str]:
    return import_extra("whisper_normalizer.english", "pretrained").EnglishTextNormalizer()


@functools.cache
def _without_punctuation(character: str) -> str:
    if character == "'" or unicodedata.category(character)[0] not in "PS":
        return character
    # Scripts without spaces must not gain one where a comma stood: it would count as a character.
    return "" if unicodedata.east_asian_width(character) in ("W", "F") else _MARK


def has_words(references: Iterable[str], normalizer: str) -> bool:
    """Whether any word is left after normalising. Without one there is no error rate."""
    return any(normalize(reference, normalizer) for reference in references)


def differs_from_version_1(text: str, languages: Iterable[str | None], normalizer: str) -> bool:
    """Whether version 1 could have normalised this text, or another of its characters, in another way."""
    if _TAGS_IN_UNSPACED_TEXT.search(text) or (normalizer == "basic" and _WIDE_MARKS_BETWEEN_WORDS.search(text)):
        return True
    if normalizer == "none":
        return False
    alphabet = "".join(set(text))
    if "I" in alphabet and ("ı" in alphabet or any(map(_is_turkic, languages))):
        return True
    if normalizer == "basic":
        alphabet = alphabet.replace("’", "'")  # version 1 knew this one
    if "'" in alphabet and _UNSPACED_CHARACTER.search(alphabet):
        return True
    patterns = _APOSTROPHE, _INVISIBLE, _MARK_INSIDE_A_WORD, _JOINER, _GREEK_CAPITAL
    if any(pattern.search(alphabet) for pattern in patterns):
        return True
    if any(character in alphabet for character in "İσ\u0307\u0149"):
        return True
    # `english` lowered the text before NFKC, which makes capitals of signs such as "℃".
    letters = unicodedata.normalize("NFKC", " ".join(alphabet).lower())
    return letters.casefold() != (letters if normalizer == "english" else letters.lower())


def errors_of(
    reference: str, hypothesis: str, normalizer: str, language: str | None = None
) -> dict[str, tuple[int, int]]:
    """For each rate, the errors and the reference's length."""
    ours, theirs = normalize_pair(reference, hypothesis, normalizer, language)
    return {rate: (Levenshtein.distance(units(ours), units(theirs)), len(units(ours))) for rate, units in UNITS.items()}


def error_rates(
    pairs: Iterable[tuple[str, str]], normalizer: str, languages: Iterable[str | None] = ()
) -> dict[str, float | None]:
    """In percent, over (reference, hypothesis) pairs. The rates are None if no reference has a word.

    CER counts spaces, as jiwer does. The mixed rate counts characters in scripts without spaces, and words in others.
    """
    errors, lengths = Counter[str](), Counter[str]()
    for pair, language in zip(pairs, itertools.chain(languages, itertools.repeat(None)), strict=False):
        for rate, (count, length) in errors_of(*pair, normalizer, language).items():
            errors[rate] += count
            lengths[rate] += length
    return {rate: 100 * errors[rate] / lengths[rate] if lengths[rate] else None for rate in RATES}


def is_unspaced(text: str) -> bool:
    """Whether most of it is in a script without spaces, taking such a character for as much as a word."""
    return 2 * len(_UNSPACED_CHARACTER.findall(text)) > len(_MIXED_UNIT.findall(text))


def _needs_no_space(character: str) -> bool:
    is_wide_mark = unicodedata.category(character)[0] == "P" and unicodedata.east_asian_width(character) in ("W", "F")
    return is_wide_mark or is_unspaced(character)


def join(texts: Iterable[str]) -> str:
    """With a space at each seam, unless the script has none."""
    whole = ""
    for text in filter(None, texts):
        seamless = not whole or all(map(_needs_no_space, (whole[-1], text[0])))
        whole += text if seamless else f" {text}"
    return whole

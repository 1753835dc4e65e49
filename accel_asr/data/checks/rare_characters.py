"""Finds the characters that are probably in a corpus's transcripts by mistake.

The count of a single character cannot tell: most letters are rare in a tiny corpus, and most Chinese characters are
rare in any. So a character is also counted with its script, such as Latin or Cyrillic, and with its group. The groups
are "a to z", "A to Z", common punctuation, and the remaining letters of each script. Any other symbol is its own group.
"""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

# All of these limits are rules of thumb. They only decide what `accel-asr check` points out, and leave no row out.
# A share is a fraction of all characters of the corpus, unless its name says otherwise. A row is one transcript.
_SMALL_SHARE = 0.05
# A group is rare if it has less than _SMALL_SHARE, and occurs in few rows: at most 3, or at most 0.5% of all rows.
_FEW_ROWS = 3
_FEW_ROWS_SHARE = 0.005
# A script is rare if it has less than 1%. In a tiny corpus a single stray letter exceeds that, so a script is also rare
# if it has less than _SMALL_SHARE and its letters occur fewer than 5 times in all.
_RARE_SCRIPT_SHARE = 0.01
_FEW_LETTERS = 5
# A single character is rare if it has less than this share, and is not in everyday use.
_RARE_CHARACTER_SHARE = 1 / 20_000

_COMMON_PUNCTUATION = ".,?!:;'\"-，。？！、：；"
# These are invisible, but are part of the spelling in Persian and in the scripts of India.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
# One text may mix these, so they count as the single script "CJK".
_EAST_ASIAN_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HANGUL")
# The national encodings of China, Taiwan, Japan and Korea hold the characters that are in everyday use there.
_EAST_ASIAN_ENCODINGS = ("gb2312", "big5", "shift_jis", "euc_kr")


@dataclass
class CharacterCounts:
    """Counts the characters of transcripts, and tells which of them are rare."""

    rows: int = 0
    occurrences: Counter[str] = field(default_factory=Counter)  # how often each character occurs
    rows_by_group: Counter[str] = field(default_factory=Counter)  # how many transcripts have a character of each group

    def add(self, text: str) -> None:
        """Counts one transcript."""
        self.rows += 1
        self.occurrences.update(text)
        self.rows_by_group.update({_find_group(character) for character in set(text)})

    def merge(self, other: "CharacterCounts") -> None:
        self.rows += other.rows
        self.occurrences.update(other.occurrences)
        self.rows_by_group.update(other.rows_by_group)

    def rare(self) -> set[str]:
        """Returns the characters that are probably mistakes. It omits digits, which are reported separately."""
        total = self.occurrences.total()
        occurrences_by_group: Counter[str] = Counter()
        occurrences_by_script: Counter[str | None] = Counter()
        for character, count in self.occurrences.items():
            occurrences_by_group[_find_group(character)] += count
            occurrences_by_script[_find_script(character)] += count
        # In a tiny corpus, a group that is in over half of the rows is not rare.
        few_rows = min(max(_FEW_ROWS, _FEW_ROWS_SHARE * self.rows), self.rows / 2)
        rare_script_limit = max(_RARE_SCRIPT_SHARE * total, min(_FEW_LETTERS, _SMALL_SHARE * total))

        def is_rare(character: str) -> bool:
            if character == " " or character.isdecimal():
                return False
            if _is_never_spoken(character):
                return True
            if character == "'":  # an apostrophe is normal spelling, unless the corpus nearly always uses the curly one
                return self.occurrences["'"] < _SMALL_SHARE * self.occurrences["’"]
            script = _find_script(character)
            if script and occurrences_by_script[script] < rare_script_limit:
                return True
            group = _find_group(character)
            if self.rows_by_group[group] <= few_rows and occurrences_by_group[group] < _SMALL_SHARE * total:
                return True
            return self.occurrences[character] < _RARE_CHARACTER_SHARE * total and not _is_in_everyday_use(character)

        return {character for character in self.occurrences if is_rare(character)}


def format_character(character: str) -> str:
    """Returns the code point and the Unicode name of a character, which may be invisible or look like another."""
    return f"U+{ord(character):04X} {unicodedata.name(character, 'with no name')}"


@cache
def _find_script(character: str) -> str | None:
    """Returns the script of a letter or a combining mark, such as "LATIN". Returns None for any other character."""
    is_letter_or_mark = unicodedata.category(character).startswith(("L", "M"))
    if not is_letter_or_mark and character != "〇":  # Unicode lists the Chinese zero as a number
        return None
    script = unicodedata.name(character, "UNNAMED").partition(" ")[0]  # a letter's name starts with its script
    return "CJK" if script in _EAST_ASIAN_SCRIPTS else script


@cache
def _find_group(character: str) -> str:
    """Returns the name of the group that a character is counted with. The module's docstring lists the groups."""
    if character in _COMMON_PUNCTUATION:
        return "punctuation"
    if character.isascii() and character.isalpha():
        return "A to Z" if character.isupper() else "a to z"
    return _find_script(character) or character


def _is_never_spoken(character: str) -> bool:
    """Returns whether it is a control or formatting character, or the mark that a failed decoding leaves."""
    if character == "\N{REPLACEMENT CHARACTER}":
        return True
    # Unicode's categories "C..." are the control, formatting, private-use, surrogate and unassigned code points.
    return unicodedata.category(character).startswith("C") and character not in _JOINERS


def _is_in_everyday_use(character: str) -> bool:
    """Returns whether a character is ordinary however seldom it occurs, as "q" and most Chinese characters are."""
    if character.isascii():
        return character.isalpha() or character in _COMMON_PUNCTUATION
    if _find_script(character) != "CJK":
        return False
    # With "ignore", a character that the encoding lacks gives no bytes.
    return any(character.encode(encoding, "ignore") for encoding in _EAST_ASIAN_ENCODINGS)

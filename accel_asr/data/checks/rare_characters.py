"""Which characters of a corpus are probably there by mistake.

Counts alone cannot tell: most letters are rare in a tiny corpus, and most Chinese characters are rare in any.
So a character is judged with its group, such as "Cyrillic letters" or "accented Latin letters".
"""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

_FEW_ROWS, _FEW_ROWS_SHARE = 3, 0.005
_SMALL_SHARE = 0.05  # of all characters
_FEW_LETTERS, _FOREIGN_SCRIPT_SHARE = 5, 0.01
_TINY_SHARE = 1 / 20_000

_PUNCTUATION = ".,?!:;'\"-，。？！、：；"
_JOINERS = "\u200c\u200d"  # they are part of the spelling in Persian and in the scripts of India
_REPLACEMENT = "\ufffd"
_EAST_ASIAN_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HANGUL")
# The national character sets of China, Taiwan, Japan and Korea hold the characters in everyday use.
_EVERYDAY_SETS = ("gb2312", "big5", "shift_jis", "euc_kr")


def described(character: str) -> str:
    """Its code point and name, since it may be invisible or look like another."""
    return f"U+{ord(character):04X} {unicodedata.name(character, 'with no name')}"


@cache
def _script(character: str) -> str | None:
    """Of a letter or a combining mark."""
    if unicodedata.category(character)[0] not in "LM" and character != "〇":
        return None
    script = unicodedata.name(character, "UNNAMED").partition(" ")[0]
    return "CJK" if script in _EAST_ASIAN_SCRIPTS else script


@cache
def _group(character: str) -> str:
    if character in _PUNCTUATION:
        return "punctuation"
    if character.isascii() and character.isalpha():
        return "A to Z" if character.isupper() else "a to z"
    return _script(character) or character


def _is_never_spoken(character: str) -> bool:
    is_invisible = unicodedata.category(character)[0] == "C"
    return (is_invisible and character not in _JOINERS) or character == _REPLACEMENT


def _is_everyday(character: str) -> bool:
    if character.isascii():
        return character.isalpha() or character in _PUNCTUATION
    return _script(character) == "CJK" and any(character.encode(name, "ignore") for name in _EVERYDAY_SETS)


@dataclass
class CharacterCounts:
    rows: int = 0
    occurrences: Counter[str] = field(default_factory=Counter)
    rows_by_group: Counter[str] = field(default_factory=Counter)

    def add(self, text: str) -> None:
        self.rows += 1
        self.occurrences.update(text)
        self.rows_by_group.update(set(map(_group, set(text))))

    def merge(self, other: "CharacterCounts") -> None:
        self.rows += other.rows
        self.occurrences.update(other.occurrences)
        self.rows_by_group.update(other.rows_by_group)

    def rare(self) -> set[str]:
        """Digits are not among them, since they are reported by themselves."""
        total = self.occurrences.total()
        by_group, by_script = Counter[str](), Counter[str | None]()
        for character, count in self.occurrences.items():
            by_group[_group(character)] += count
            by_script[_script(character)] += count
        few_rows = min(max(_FEW_ROWS, _FEW_ROWS_SHARE * self.rows), self.rows / 2)
        foreign_script_limit = max(_FOREIGN_SCRIPT_SHARE * total, min(_FEW_LETTERS, _SMALL_SHARE * total))

        def is_rare(character: str) -> bool:
            group, script = _group(character), _script(character)
            if _is_never_spoken(character):
                return True
            if character == "'":  # it is part of the spelling, unless the corpus has settled on the curly one
                return self.occurrences["'"] < _SMALL_SHARE * self.occurrences["’"]
            if script and by_script[script] < foreign_script_limit:
                return True
            if self.rows_by_group[group] <= few_rows and by_group[group] < _SMALL_SHARE * total:
                return True
            return self.occurrences[character] < _TINY_SHARE * total and not _is_everyday(character)

        candidates = (character for character in self.occurrences if character != " " and not character.isdecimal())
        return set(filter(is_rare, candidates))

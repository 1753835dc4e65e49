"""Recognises garbled text (mojibake): UTF-8 that was read in another encoding, which turns "été" into "Ã©tÃ©"."""

import re

_COMMON_WRONG_ENCODINGS = ("cp1252", "latin-1")  # other programs read UTF-8 as one of these, and then save the result
# When one of these marks follows a letter, correct text can look garbled by chance. For example, the cp1252 bytes of
# the last two characters of „Spaß“ are valid UTF-8. Such marks are therefore not taken as evidence.
_PUNCTUATION_AFTER_A_LETTER = re.compile(r"(?<=\w)[‘’“”«»‹›…–—]")


def intended_text(text: str, encoding: str) -> str | None:
    """Returns what a garbled text was meant to be, or None if it is not garbled.

    `encoding` is the one that the manifest was read in. It is the first that is tried as the cause.
    """
    if text.isascii():
        return None
    for wrong_encoding in (encoding, *_COMMON_WRONG_ENCODINGS):
        try:
            intended = _reread_as_utf8(text, wrong_encoding)
            without_chance_matches = _reread_as_utf8(_PUNCTUATION_AFTER_A_LETTER.sub(" ", text), wrong_encoding)
        except UnicodeError:
            continue
        # Garbling turns one character into several, as "é" into "Ã©", so undoing it shortens the text. Correct text
        # nearly always keeps its length, since its bytes seldom form a longer sequence of UTF-8 by chance.
        has_utf8_sequences = len(without_chance_matches) < len(text)
        # Up to half of the non-ASCII characters may be beyond repair. For example, the second byte of "à" reads as a
        # no-break space, and programs often replace that with a plain space.
        broken_count = intended.count("\N{REPLACEMENT CHARACTER}")
        non_ascii_count = sum(not character.isascii() for character in intended)
        if has_utf8_sequences and 2 * broken_count <= non_ascii_count:
            return intended
    return None


def _reread_as_utf8(text: str, wrong_encoding: str) -> str:
    """Undoes a reading in the wrong encoding. Raises `UnicodeError` if that encoding cannot have given this text."""
    return text.encode(wrong_encoding).decode("utf-8", errors="replace")

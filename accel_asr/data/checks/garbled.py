"""Recognises a transcript that is UTF-8 which was read in another encoding, such as "Ã©tÃ©" for "été"."""

import re

_USUAL_MISTAKES = ("cp1252", "latin-1")  # what other programs read UTF-8 as, before they save it again
_PUNCTUATION_AFTER_A_LETTER = re.compile(r"(?<=\w)[‘’“”«»‹›…–—]")  # the end of „Spaß“ is valid UTF-8 by chance


def intended_text(text: str, encoding: str) -> str | None:
    """Returns what a garbled text was meant to be, or None if it is not garbled. `encoding` is the job's."""
    if text.isascii():
        return None
    for mistake in (encoding, *_USUAL_MISTAKES):
        try:
            intended = text.encode(mistake).decode(errors="replace")
            evidence = _PUNCTUATION_AFTER_A_LETTER.sub(" ", text).encode(mistake).decode(errors="replace")
        except UnicodeError:
            continue
        # Some characters stay broken: the second byte of "à" reads as a no-break space, which became a plain one.
        broken = intended.count("\ufffd")
        if len(evidence) < len(text) and 2 * broken <= sum(not character.isascii() for character in intended):
            return intended
    return None

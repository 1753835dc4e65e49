"""Finds which words of a text belong to which of the words that a model heard. `align` and `audit` rest on this.

`words.py` is the entry. It spells the words (`spelling.py`), splits a long text into blocks (`blocks.py`), and aligns
each block letter by letter (`letters.py`). None of it needs a model.
"""

"""`label`: transcribes audio that has no text into utterances to train on.

`labeller.py` is the entry. It finds the recordings and their speech (`clips.py`), decodes that, and
drops what should not be learnt (`filters.py`). `work.py` runs the slow steps, and keeps their results in the journal
(`journal.py`), so that a stop loses none.
"""

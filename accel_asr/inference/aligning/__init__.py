"""`align`: cuts long recordings into utterances, by their untimed transcripts.

The model transcribes each recording with word times, and `inference/matching` finds those words in the user's text.
`segments.py` cuts at the pauses, and leaves out what only one side has. `aligner.py` runs all that, and is the entry.
"""

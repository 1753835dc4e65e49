"""`audit`: ranks the rows of a manifest by how likely their transcripts are wrong.

`auditor.py` is the entry. In `evidence.py`, the model transcribes each row, and `comparison.py` compares that with the
row's text. Where the two differ, the model also scores the row's own text. `signs.py` measures the signs of a wrong
text in both results, and `suspicion.py` weighs them.
"""

"""Measures how well fine-tunes carry over: to other corpora, to noise, and to what their base could do."""

"""Loads a trained model, decodes audio with it, and scores the text.

`recognizer.py` serves `evaluate`, `transcribe` and the Python interface. `evaluator.py` decodes a whole set, and
validation in training uses it too.
"""

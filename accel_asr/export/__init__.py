"""Self-contained models for other runtimes.

A format's `write(family, model, folder)` fills the folder, and returns the Python that shows its use on the model card.
"""

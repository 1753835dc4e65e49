"""The one checkpoint format: writing, reading, ranking and averaging it."""

"""Waveform augmentation for every model family: rooms, background noise and telephone lines.

- `augmenter.py` makes the random choices for a micro-batch, from its position in the run.
- `effects.py` applies them to the whole micro-batch, on any device.
- `sounds.py` reads the user's noises and impulse responses, and `rooms.py` simulates rooms.

No effect moves a sound or changes a clip's length, so the times of words and cues stay true.
"""

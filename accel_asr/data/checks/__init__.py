"""The searches through a dataset's audio and text that `accel-asr check` runs. Training does not depend on them.

`accel_asr.cli.check` calls these modules and prints what they find.

Terms:

- An *index* is the parsed form of one manifest on disk, a *row* is one of its utterances, and a *corpus* is a list of
  utterances with their lengths (see `accel_asr.data.index`). Nothing here depends on how rows are grouped into
  micro-batches (see `accel_asr.data.sampling`).
- A *set* is the rows of the training data, or of one validation or test set.
- An *observation* is something that is probably a mistake, but does not stop a row from being used.

Start at `observations.py`, which lists all observations. The other modules:

- `text.py` reads the transcripts, with `garbled.py` for wrong encodings and `rare_characters.py` for stray characters.
- `audio.py` decodes all audio, and finds audio that occurs twice.
- `unnamed_audio.py` finds audio files that no row names.
"""

"""Parses each manifest once into an index on disk, and gives access to its rows.

Ranks and loader workers all read the same index files in place, so a corpus of millions of utterances is never held in
memory as Python objects.

Terms:

- An *index* is a folder with the parsed form of one manifest: its utterances in one file, and one array (a *column*)
  for each fact that is needed about all of them at once, such as their lengths. An index never changes once built.
- A *row* is one utterance of an index. A variable called `row` usually holds its position, counted from 0. A line of
  the manifest that gives no usable utterance is not a row, but a *fault*.
- A *corpus* is a list of utterances with their lengths. Models and the code that forms batches take their data as one.
- A *container* is a file that stores many complete audio files, each as a range of bytes. A *shard* is a container
  that is a tar file.
- A *cue* is a piece of a transcript with a start and an end time, such as one subtitle.
- A *fingerprint* is a quick hash of a few places in a row's audio. A *stamp* is a value that changes whenever a file
  does, and is mostly computed from its size and times.

`accel_asr.data.sampling` groups the rows of a corpus into micro-batches, and defines bucket, pool, slice and filler.

Start at `manifest_index.py`, which describes the files. The other modules:

- Reading: `rows.py` selects rows across several indexes, and `corpus.py` pairs them with their lengths.
  `row_encoding.py` turns a row into bytes and back. `hashes.py` computes and searches the hashes in the columns.
- Building: `building.py` parses and measures, and `index_writer.py` writes. `uncovered_speech.py` and
  `untimed_rows.py` find rows whose text does not match their audio.
- Caching: `cache.py` finds or builds an index, `freshness.py` tells whether a cached one still matches the audio, and
  `indexer.py` opens the indexes of a job on all ranks.
- Comparing sets: `overlap.py` finds audio that two sets share, with `file_identity.py` and `time_overlap.py`.
"""

"""Decides which utterances a run trains on and in which order, and loads them as tensors.

The order is a pure function of the data, the job (the run's settings) and the epoch. A checkpoint therefore stores only
a position, and a run resumes exactly with any number of ranks and workers.

Terms:

- A *corpus* is a list of utterances with their lengths, and a *row* is the position of one utterance in it. A corpus
  usually reads its utterances from an *index*, the parsed form of a manifest on disk (see `accel_asr.data.index`).
- A *micro-batch* is the rows of one forward pass on one rank. An optimizer step takes a fixed number of them.
- A *bucket* is a narrow range of lengths. A micro-batch takes rows from one bucket or from neighbouring ones, so it
  needs little padding.
- A *slice* is one of the `data.slices` fixed parts of the corpus. An epoch visits the slices one after another.
- A *pool* is a set of rows that are bucketed and shuffled together. A micro-batch never mixes pools. Each slice has
  one pool for ordinary audio files, and one for each run of neighbouring rows in a *shard* (a tar file of audio).
- A *filler* is a copy of a micro-batch that runs with zero weight, on a rank that has no micro-batch of its own left
  in a step. Every rank must run the same number of passes, or the others would wait for it.
- A *model family* is the code that adapts one type of model, such as Whisper (see `accel_asr.models`).

Start at `plan.py`. The modules, in the order in which data passes through them:

- `selection.py` chooses the rows to train on, with `holdout.py`, `problems.py` and `left_out.py`.
- `plan.py` groups those rows into micro-batches, with `pools.py`, `pool_sampling.py` and `buckets.py`.
- `batches.py` decodes the audio of a micro-batch and collates it. `shapes.py` pads it for a GPU.
- `loader.py` runs that in worker processes, and `transport.py` sends the result to the trainer.

Two more stand beside that path: `worst_case.py` finds the micro-batches that need the most memory, and
`long_audio.py` cuts long recordings into pieces for decoding.
"""

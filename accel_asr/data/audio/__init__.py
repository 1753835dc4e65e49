"""Measures and decodes the audio of utterances, including files that a decoder alone would silently read wrongly.

Start with `audio_io.py`, whose `measure`, `decode` and `load` are what the rest of the package calls. Under them, an
utterance's audio passes through these modules in order:

- `sources.py` opens its bytes: a file, a member of a shard (such as a tar file), or the output of a command.
- `containers/` parses the headers, to find files that were joined and lengths that are wrong.
- `decoders.py` chooses a reader: libsndfile's (`reader.py`), FFmpeg's (`ffmpeg.py`), or one that reads
  several joined files as one recording (`joined.py`).
- `levels.py` detects silence and wrong scales in the samples, and mixes the channels.

Beside those:

- `quirks.py` lists what can be unusual about a file.
- `fingerprint.py` hashes audio cheaply, so that a resumed run notices replaced files.
- `lengths.py` finds the lengths of many utterances at once.
- `vad.py` finds the speech in audio, and `no_speech.py` synthesises audio that has none.

A frame is one sample of each channel, except in the FLAC and MPEG parsers and in `vad.py`, which say what they mean.
"""

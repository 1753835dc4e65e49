"""The manifest formats: one module for each, and the table that lists them.

The docstring of `accel_asr.data.manifests` says how to add one. Two modules here only help others: json_stream.py
serves the JSON formats, and table_header.py serves table.py.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from accel_asr.data.manifests.formats import (
    audio_list,
    jsonl,
    kaldi,
    lhotse,
    nemo_tars,
    parquet,
    sidecars,
    speechbrain,
    table,
    tar_shards,
)
from accel_asr.data.manifests.reading import Part, ReadContext

# A format's reader returns a file's parts, which are chunks of rows that worker processes parse later. It returns None
# if the file is not in that format.
FormatReader = Callable[[Path, ReadContext], Iterator[Part] | None]


def _try_read_empty(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Reads a blank file as a manifest with no rows."""
    return None if context.read_start(path) else iter(())


# Each format's name, for the log, and its reader. The first reader that recognizes a file reads it, so a special case
# must come before the general one.
FORMATS: dict[str, FormatReader] = {
    # These are recognized by the file's name. A binary format belongs here, since the readers below open text.
    "Parquet": parquet.try_read,
    "a tar shard": tar_shards.try_read,
    "a Kaldi data folder": kaldi.try_read,
    "a LibriSpeech chapter": sidecars.try_read_chapter,
    "subtitles": sidecars.try_read_subtitles,
    # These are recognized by the file's first lines.
    "an empty file": _try_read_empty,
    "SpeechBrain's JSON": speechbrain.try_read,
    "a Lhotse manifest": lhotse.try_read,
    "NeMo's tarred data": nemo_tars.try_read,
    "JSON rows": jsonl.try_read,
    "a list of audio files": audio_list.try_read,
    "a table": table.try_read,
}

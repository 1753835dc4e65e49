"""Reads NeMo's tarred data sets.

The manifest has ordinary JSON rows, but the files that they name are inside the shards audio_0.tar, audio_1.tar and so
on. A row's "shard_id" says which. The audio stays in the shards, and each utterance gets its byte range there.
"""

import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from accel_asr.data.file_search import path_exists
from accel_asr.data.manifests.fields import Span
from accel_asr.data.manifests.formats import jsonl
from accel_asr.data.manifests.reading import NumberedLine, Origin, Part, ReadContext, Row, make_parts, weigh_by_length
from accel_asr.data.utterance import NO_AUDIO, Utterance

_SHARD_FIELD = "shard_id"
_FIRST_SHARD = "audio_0.tar"
# NeMo stores a file with several segments once. The rows after its first name it as a-sub1.wav, a-sub2.wav and so on.
_SEGMENT_SUFFIX = re.compile(r"-sub\d+$")


class _Shard(NamedTuple):
    path: Path
    stamp: str  # It changes when the file does, and so expires the cached list of the shard's files.


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a tarred data set's manifest, or None if the file is not one."""
    if not jsonl.is_json(path, context):
        return None
    shards = _find_shards(path, context)
    if not shards:
        return None
    parse = partial(_parse_row_text, context.make_origin(path, is_json=True), shards)
    return make_parts(jsonl.read_row_texts(path, context), parse, weigh_by_length)


def _find_shards(path: Path, context: ReadContext) -> dict[str, _Shard]:
    """Returns the manifest's shards by their id. The result is empty if this is no tarred data set."""
    start = context.read_start(path)
    root = context.audio_root_for(path)
    has_shard_ids = f'"{_SHARD_FIELD}"' in start
    is_tarred = has_shard_ids or ('"audio_filepath"' in start and context.exists(root / _FIRST_SHARD))
    if not is_tarred:
        return {}
    # A manifest in sharded_manifests/ has its shards one folder further up.
    for folder in (root, path.absolute().parent.parent):
        # Record even its absence, so that the cached index of the rows expires if shards appear here later.
        context.stamp_file(folder / _FIRST_SHARD)
        tars = [tar for tar in sorted(folder.glob("audio_*.tar")) if context.exists(tar)]
        if tars:
            return {tar.stem.removeprefix("audio_"): _Shard(tar, context.stamp_file(tar)) for tar in tars}
    return {}


def _parse_row_text(origin: Origin, shards: dict[str, _Shard], numbered_text: NumberedLine) -> Iterable[Row]:
    rows = jsonl.parse_row_text(origin, numbered_text)
    return [_locate_in_shards(row, shards) if isinstance(row, Utterance) else row for row in rows]


def _locate_in_shards(utterance: Utterance, shards: dict[str, _Shard]) -> Row:
    """Returns the utterance with its shard as the source, and the audio's byte range in it as the span."""
    if path_exists(utterance.path):  # The shards were unpacked.
        return utterance
    extra = dict(utterance.extra)
    shard_id = extra.pop(_SHARD_FIELD, None)
    if shard_id is not None and str(shard_id) not in shards:
        return utterance.fault(f"should be in audio_{shard_id}.tar, which does not exist.", NO_AUDIO)

    # NeMo may store the audio in another codec than the row's name says, so the name is also tried without its suffix.
    stem = utterance.source.rpartition(".")[0]
    shards_to_search = shards.values() if shard_id is None else [shards[str(shard_id)]]
    for shard in shards_to_search:
        try:
            spans = _read_spans(shard)
        except (tarfile.TarError, OSError) as error:
            return utterance.fault(f"needs {shard.path.name}, which cannot be read as an uncompressed tar: {error}.")
        span = spans.get(utterance.source) or spans.get(stem) or spans.get(_SEGMENT_SUFFIX.sub("", stem))
        if span is not None:
            return replace(utterance, source=shard.path.name, root=shard.path.parent, span=span, extra=extra)
    searched_id = "*" if shard_id is None else shard_id
    return utterance.fault(f"is not in audio_{searched_id}.tar.", NO_AUDIO)


@lru_cache(maxsize=4096)
def _read_spans(shard: _Shard) -> dict[str, Span]:
    """Returns the first byte and the size of each file in the shard, by its name with and without the suffix."""
    with tarfile.open(shard.path, "r:") as archive:
        files = [member for member in archive if member.isreg() and not member.issparse()]
    spans_by_name = {member.name.removeprefix("./"): (member.offset_data, member.size) for member in files}
    spans_by_stem = {name.rpartition(".")[0]: span for name, span in spans_by_name.items()}
    return spans_by_stem | spans_by_name

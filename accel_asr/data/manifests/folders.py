"""What a folder stands for: the manifest in it, its shards, or its audio with the transcripts beside it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from accel_asr.data.manifests import tree
from accel_asr.data.manifests.formats import sidecars
from accel_asr.data.manifests.reading import ManifestOptions, Part, Reader, Reading, in_parts
from accel_asr.data.utterance import DataError, Fault, Utterance
from accel_asr.utils.text import format_list


def _own_manifest(folder: Path, names: list[str]) -> Path | None:
    spelled = {name.lower(): name for name in names}
    return next((folder / spelled[name] for name in tree.OWN_MANIFESTS if name in spelled), None)


def passed_over(folder: Path) -> list[Path]:
    """The manifests beside the one that the folder stands for."""
    paths = [path for path in tree.children(folder) if path.suffix.lower() not in tree.SHARD_SUFFIXES]
    own = _own_manifest(folder, [path.name for path in paths])
    return [path for path in tree.all_manifests(paths) if own and path != own]


def read(folder: Path, reading: Reading, parts: Reader, takes_splits: bool = False) -> Iterator[Part]:
    """Where it could mean several things, it is refused."""
    paths = tree.children(folder)
    if own := _own_manifest(folder, [path.name for path in paths]):
        return parts(own, reading)
    reading.stamps[f"{tree.STAMP}{folder}"] = tree.tree_stamp(folder)
    inner = {tree.split_along(one.relative_to(folder)): one for one in transcribed_folders(folder)}
    manifests = [path for path in tree.all_manifests(paths) if _is_manifest(path, reading.options, parts, bool(inner))]
    best = tree.manifests_among(manifests) or ([] if inner else tree.manifests_among(paths))
    named = inner or {tree.split_of(path): path for path in best}
    if len(named) > 1 and {"valid", "test"} & named.keys() and not takes_splits:
        names = format_list(path.relative_to(folder) for path in named.values())
        raise DataError(Fault(folder, 0, f"it holds several splits: {names}. Give one, or run `accel-asr init` on it."))
    if inner and manifests:
        why = f"it holds {manifests[0].name} and audio with transcripts beside it. Give that file, or move it out."
        raise DataError(Fault(folder, 0, why))
    if inner:
        return _read_tree(folder, reading, parts)
    if not best:
        raise DataError(
            Fault(folder, 0, "it holds no manifest, and no audio with a .txt, .lab, .srt or .vtt file of its name.")
        )
    others = [path for path in manifests if path not in best and path.suffix.lower() not in tree.SHARD_SUFFIXES]
    if (
        len({path.name.partition(".")[0] for path in [*best, *others]}) > 1
        and best[0].suffix not in tree.SHARD_SUFFIXES
        and folder.name != "sharded_manifests"  # NeMo's, one for each tar
    ):
        raise DataError(
            Fault(folder, 0, f"it holds several manifests: {format_list(p.name for p in best + others)}. Give one.")
        )
    return (part for one in best for part in parts(one, reading))


def _is_manifest(path: Path, options: ManifestOptions, parts: Reader, beside_audio: bool) -> bool:
    """Corpora have other tables too, and the archives that they came in."""
    if path.suffix.lower() in tree.SHARD_SUFFIXES:
        return not beside_audio
    first = next(parts(path, Reading(replace(options.without_listening, needs_header=True))), None)
    return first is not None and any(isinstance(row, Utterance) for row in itertools.islice(first.rows(), 10))


def transcribed_folders(top: Path) -> Iterator[Path]:
    for folder, inner, files in tree.walk(top):
        if _own_manifest(folder, files):
            inner.clear()
            yield folder
        elif any(audio and texts for _, audio, texts in sidecars.groups(folder, files)):
            yield folder


def _read_tree(top: Path, reading: Reading, parts: Reader) -> Iterator[Part]:
    manifests = []

    def groups() -> Iterator[sidecars.Group]:
        for folder, inner, files in tree.walk(top):
            if own := _own_manifest(folder, files):
                manifests.append(own)
                inner.clear()
            else:
                if timed := [name for name in files if name.lower().endswith(tree.SUBTITLE_SUFFIXES)]:
                    reading.note_cues()
                read = files if reading.options.subtitles else [name for name in files if name not in timed]
                yield from sidecars.groups(folder, read, not inner)

    yield from in_parts(groups(), partial(sidecars.rows, top, reading.options), sidecars.weight)
    for path in manifests:
        yield from parts(path, reading)

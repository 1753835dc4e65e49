"""Decides what to read when a manifest's path is a folder.

In this order, a folder means:

1. its folder manifest: a file with a name such as wav.scp or metadata.csv, which describes the whole folder;
2. all transcribed folders from it down. A transcribed folder has a folder manifest, or audio beside its transcripts;
3. the manifest, or the shards, that lie directly in it.

A folder that could mean several things is refused, since a wrong guess could train on the test set.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from accel_asr.data.manifests import tree
from accel_asr.data.manifests.formats import sidecars
from accel_asr.data.manifests.reading import ManifestOptions, Part, ReadContext, make_parts
from accel_asr.data.utterance import LABEL_HINT, DataError, Fault, Utterance
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

_ROWS_TO_TRY = 10  # A file counts as a manifest if any of its first rows, up to this many, parses as an utterance.

# The type of `manifests.read_parts`, which reads any format. It is passed in, since importing it would make a cycle.
ManifestReader = Callable[[Path, ReadContext], Iterator[Part]]


def read_folder(
    folder: Path, context: ReadContext, read_any: ManifestReader, allows_several_splits: bool = False
) -> Iterator[Part]:
    """Returns the folder's rows in parts (unparsed chunks). Raises `DataError` if it has no data, or is ambiguous.

    `allows_several_splits` is for a caller that will pick the rows of one split, as in `corpus#test`.
    """
    children = tree.list_children(folder)
    folder_manifest = _find_folder_manifest(folder, [path.name for path in children])
    if folder_manifest is not None:
        logger.debug("Reading the folder %s through %s", folder, folder_manifest.name)
        return read_any(folder_manifest, context)

    # Record a hash of the tree, so that the cached index of its rows is built again when its files change.
    context.stamps[f"{tree.TREE_STAMP_PREFIX}{folder}"] = tree.compute_tree_stamp(folder)
    # One transcribed folder of each split, as an example for messages. The key None is for those that name no split.
    transcribed_by_split = {
        tree.find_split_in_path(path.relative_to(folder)): path for path in find_transcribed_folders(folder)
    }
    candidates = list(filter(tree.has_manifest_name, children))
    if transcribed_by_split:
        # Beside unpacked audio, a tar or Parquet file is taken for the archive in which that audio came.
        candidates = [path for path in candidates if not tree.has_shard_suffix(path)]
    manifests = [path for path in candidates if _is_manifest(path, context.options, read_any)]

    if transcribed_by_split:
        if not allows_several_splits:
            _refuse_several_splits(folder, transcribed_by_split)
        if manifests:  # The manifest and the transcripts may describe different data, so the user must choose.
            message = (
                f"it holds {manifests[0].name} and audio with transcripts beside it. Give that file, or move it out."
            )
            raise DataError(Fault(folder, 0, message))
        logger.debug("Reading the transcribed folders below %s", folder)
        return _read_tree(folder, context, read_any)

    # If no file can be read as a manifest, those with a manifest's name are read anyway, to report what is wrong.
    # The best manifests are those in the most preferred format that is present: see `tree.MANIFEST_PATTERNS`.
    best_manifests = tree.select_best_manifests(manifests) or tree.select_best_manifests(children)
    if not best_manifests:
        message = "it holds no manifest, and no audio with a .txt, .lab, .srt or .vtt file of its name."
        if next(tree.find_audio_files(folder), None):
            message += f" {LABEL_HINT}"
        raise DataError(Fault(folder, 0, message))
    if not allows_several_splits:
        _refuse_several_splits(folder, {tree.find_split_in_name(path): path for path in best_manifests})
    _refuse_several_manifests(folder, best_manifests, manifests)
    return (part for manifest in best_manifests for part in read_any(manifest, context))


def find_transcribed_folders(top: Path) -> Iterator[Path]:
    """Yields each folder from `top` down that has a folder manifest, or some audio with a transcript beside it."""
    for folder, subfolders, files in tree.walk(top):
        if _find_folder_manifest(folder, files):
            subfolders.clear()  # Its manifest describes all that is below it, so the walk skips that.
            yield folder
        elif any(group.audio and group.transcripts for group in sidecars.group_files(folder, files)):
            yield folder


def list_ignored_manifests(folder: Path) -> list[Path]:
    """Returns the manifests that are not read because a folder manifest lies beside them."""
    paths = [path for path in tree.list_children(folder) if not tree.has_shard_suffix(path)]
    folder_manifest = _find_folder_manifest(folder, [path.name for path in paths])
    if folder_manifest is None:
        return []
    return [path for path in paths if path != folder_manifest and tree.has_manifest_name(path)]


def _find_folder_manifest(folder: Path, file_names: list[str]) -> Path | None:
    """Returns the file that describes the whole folder, if there is one. Its name may be in any case."""
    spellings = {name.lower(): name for name in file_names}
    for name in tree.FOLDER_MANIFESTS:
        if name in spellings:
            return folder / spellings[name]
    return None


def _is_manifest(path: Path, options: ManifestOptions, read_any: ManifestReader) -> bool:
    """Parses the file's first rows to tell whether it lists utterances, and not, say, the corpus's speakers."""
    if tree.has_shard_suffix(path):
        return True
    # A separate context keeps this trial's faults and stamps out of the real pass. With `needs_header`, a table without
    # a header does not count, since its columns could only be guessed.
    scratch_context = ReadContext(replace(options.without_speech_detection(), needs_header=True))
    first_part = next(read_any(path, scratch_context), None)
    if first_part is None:
        return False
    return any(isinstance(row, Utterance) for row in itertools.islice(first_part.rows(), _ROWS_TO_TRY))


def _refuse_several_splits(folder: Path, paths_by_split: dict[str | None, Path]) -> None:
    """Raises `DataError` if reading the whole folder would mix a validation or test set with other data."""
    if len(paths_by_split) > 1 and ("valid" in paths_by_split or "test" in paths_by_split):
        names = format_list(path.relative_to(folder) for path in paths_by_split.values())
        raise DataError(Fault(folder, 0, f"it holds several splits: {names}. Give one, or run `accel-asr init` on it."))


def _refuse_several_manifests(folder: Path, best_manifests: list[Path], all_manifests: list[Path]) -> None:
    """Raises `DataError` unless the manifests are one data set: its shards, or the same name in several formats."""
    is_sharded = tree.has_shard_suffix(best_manifests[0])
    if is_sharded or folder.name == "sharded_manifests":  # NeMo writes one manifest there for each tar.
        return
    others = [path for path in all_manifests if path not in best_manifests and not tree.has_shard_suffix(path)]
    file_names = [path.name for path in best_manifests + others]
    if len({name.partition(".")[0] for name in file_names}) > 1:
        raise DataError(Fault(folder, 0, f"it holds several manifests: {format_list(file_names)}. Give one."))


def _read_tree(top: Path, context: ReadContext, read_any: ManifestReader) -> Iterator[Part]:
    """Reads all audio below `top` that has transcripts beside it, and then all folder manifests below it."""
    folder_manifests: list[Path] = []  # The walk fills this in, so that a large tree is walked only once.

    def walk_file_groups() -> Iterator[sidecars.FileGroup]:
        for folder, subfolders, files in tree.walk(top):
            folder_manifest = _find_folder_manifest(folder, files)
            if folder_manifest is not None:
                folder_manifests.append(folder_manifest)
                subfolders.clear()
                continue
            if any(map(sidecars.is_subtitle_file, files)):
                context.stamp_joining_options()  # The cached rows now depend on how subtitles are joined, too.
                if not context.options.subtitles:
                    files = [name for name in files if not sidecars.is_subtitle_file(name)]
            yield from sidecars.group_files(folder, files, is_leaf_folder=not subfolders)

    parse_group = partial(sidecars.parse_group, top, context.options)
    yield from make_parts(walk_file_groups(), parse_group, sidecars.weigh_group)
    for manifest in folder_manifests:
        yield from read_any(manifest, context)

"""Reads manifests: the files and folders that list a data set's audio and transcripts.

`read_parts` cuts a manifest of any format into parts: chunks of rows, which worker processes parse. `read_manifest`
returns a small manifest as a list. Each row becomes an `Utterance`, or a `Fault` that says what is wrong with it.

Training reads a manifest through an index: a cache of its parsed rows on disk (see `accel_asr.data.index`). For each
file that the rows depend on, the readers record a stamp, which is a string that changes when the file does. The index
is built again if any stamp has changed.

Where things are:

    formats/            one reader for each file format, and the table `FORMATS` that lists them
    folders.py          decides what to read when the manifest is a folder
    reading.py          what every reader uses: the options, lines of text, and cutting rows into parts
    columns.py          which column names mean the audio, the transcript, the times and so on
    fields.py           checks a row's values and makes the `Utterance`
    missing_columns.py  the message for a row whose audio or transcript column is not known
    cues.py             cues, the timed lines of a long recording's transcript, such as subtitles
    joining.py          joins cues into segments to train on
    gaps.py             searches the gaps between cues for speech
    tree.py             recognizes files and splits by their names
    splits.py           finds a corpus's train, valid and test sets; selecting.py reads one, as in `all.csv#test`
    audio_roots.py      finds the folder in which a manifest's relative paths start

To add a format:

1. Write `formats/NAME.py` with a function `try_read(path, context)`. It returns None if the file is not in this
   format, and otherwise the file's parts. Open files through `context`, so that the index is rebuilt when they change.
   Cut the rows into parts with `reading.make_parts`, and turn each row's values into an utterance with
   `fields.parse_row`. `formats/jsonl.py` is a short example.
2. Add its line to `FORMATS` in `formats/__init__.py`. If its suffix is in `_REFUSED_SUFFIXES` below, as .zip and .xlsx
   are, remove it there: those files are refused before any format is tried.
3. If a folder that holds such a file should be read as that file, add the name's pattern to `MANIFEST_PATTERNS` in
   tree.py. A file with a fixed name that describes its whole folder, as metadata.csv does, goes in `FOLDER_MANIFESTS`.
4. If such files may be named in a list of manifests, add the suffix to `_LISTED_MANIFEST` below.
5. If the files hold the audio themselves, and a corpus has many of them, add the suffix to `SHARD_SUFFIXES` in tree.py.
   Otherwise a folder of them is refused as holding several manifests.
"""

import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accel_asr.data.manifests import folders, joining, selecting, tree
from accel_asr.data.manifests.fields import URL
from accel_asr.data.manifests.formats import FORMATS
from accel_asr.data.manifests.reading import ManifestOptions, Part, ReadContext, compute_file_stamp
from accel_asr.data.utterance import LABEL_HINT, DataError, Fault, Utterance, format_not_found
from accel_asr.errors import reason

logger = logging.getLogger(__name__)

_MAX_LIST_DEPTH = 8  # How deeply lists of manifests may name further lists. Any deeper nesting is taken for a cycle.
# A pattern's stamp is the list of paths that it matched. Its key starts with this, as in "pattern:data/train-*.tar".
_PATTERN_STAMP_PREFIX = "pattern:"
# Matches a line such as "shards/000.tar". A file in no known format that starts with one is a list of manifests.
_LISTED_MANIFEST = re.compile(r"[^\t]*\.(jsonl?|gz|tar|parquet|csv|tsv|list|scp)", re.IGNORECASE)
# Files that people give as a manifest by mistake, with the message for each group of suffixes.
_REFUSED_SUFFIXES = {
    (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"): "a compressed archive cannot be read by seeking. Unpack it.",
    (".xlsx", ".xls", ".ods", ".numbers"): "this is a spreadsheet. Save it as CSV in UTF-8.",
    tree.AUDIO_SUFFIXES: (
        f"this is audio. Give a manifest, or a folder with a transcript beside each file. {LABEL_HINT}"
    ),
}
_UNKNOWN_FORMAT = (
    "the format is not known. A table needs a header that names its audio and its text column, such as: audio,text. "
    "For other names, set data.audio_column and data.text_column."
)


def read_parts(path: Path, context: ReadContext, list_depth: int = 0) -> Iterator[Part]:
    """Yields all rows of a manifest of any format, in parts.

    `path` may be a file, a folder, a pattern such as `train-*.parquet`, or one split, as in `all.csv#test`. A problem
    with a whole file is not raised: it arrives as a `Fault` among the rows. `list_depth` counts the lists of manifests
    that led to this one.
    """
    try:
        manifest_parts = _read_path(path, context, list_depth)
        # True and "whole" join the rows that have an offset into longer utterances, in any format. With "auto", only
        # subtitles and tables are joined, and their readers do that themselves.
        if context.options.joining.which in (True, "whole"):
            manifest_parts = joining.join_timed_rows(manifest_parts, context)
        for part in manifest_parts:
            yield part
            yield from _take_pending_faults(context)
    except DataError as error:
        context.faults.append(error.fault)
    except OSError as error:
        context.faults.append(Fault(Path(error.filename or path), 0, f"cannot be read: {reason(error)}."))
    yield from _take_pending_faults(context)


def read_manifest(path: Path, options: ManifestOptions | None = None) -> list[Utterance]:
    """Returns all utterances of a small manifest, without building an index. Raises `DataError` for the first fault."""
    context = ReadContext(options or ManifestOptions())
    rows = [row for part in read_parts(path, context) for row in part.rows()]
    utterances = []
    for row in rows:
        if isinstance(row, Fault):
            raise DataError(row)
        utterances.append(row)
    return utterances


def compute_stamp(name: str) -> str:
    """Returns the current stamp for a key of `ReadContext.stamps`, which names a file, a folder or a pattern."""
    if name.startswith(tree.TREE_STAMP_PREFIX):
        return tree.compute_tree_stamp(Path(name.removeprefix(tree.TREE_STAMP_PREFIX)))
    if name.startswith(_PATTERN_STAMP_PREFIX):
        return repr(_expand_pattern(Path(name.removeprefix(_PATTERN_STAMP_PREFIX))))
    return compute_file_stamp(Path(name))


def _take_pending_faults(context: ReadContext) -> Iterator[Part]:
    """Yields the faults that the context has collected, if any, as one part, and removes them from the context."""
    if context.faults:
        faults = list(context.faults)
        context.faults.clear()
        yield Part(partial(iter, faults), size=0)


def _read_path(path: Path, context: ReadContext, list_depth: int) -> Iterator[Part]:
    """Reads whatever the path names: a split, a pattern, a folder or a file."""
    if not context.exists(path):
        selection = selecting.parse_split_path(path)
        if selection is None:
            return _read_pattern(path, context, list_depth)
        manifest, split = selection
        return _read_split(manifest, split, context, list_depth)
    if path.is_dir():
        return folders.read_folder(path, context, partial(read_parts, list_depth=list_depth))
    if not path.is_file():  # Such as a pipe. A manifest is read once to recognize its format, and again for its rows.
        raise DataError(Fault(path, 0, "this is not a plain file, so it cannot be read twice. Save it as one."))
    return _read_file(path, context, list_depth)


def _read_file(path: Path, context: ReadContext, list_depth: int) -> Iterator[Part]:
    """Reads a file in the first of the `FORMATS` that recognizes it, or else as a list of other manifests."""
    for suffixes, message in _REFUSED_SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            raise DataError(Fault(path, 0, message))
    for format_name, try_read in FORMATS.items():
        file_parts = try_read(path, context)
        if file_parts is not None:
            logger.debug("Reading %s as %s", path, format_name)
            return file_parts
    if _is_manifest_list(path, context):
        logger.debug("Reading %s as a list of manifests", path)
        return _read_manifest_list(path, context, list_depth)
    first_line_number, _ = next(context.read_lines(path), (1, ""))
    raise DataError(Fault(path, first_line_number, _UNKNOWN_FORMAT))


def _is_manifest_list(path: Path, context: ReadContext) -> bool:
    """Returns whether the file's first line names a manifest, a shard or a folder."""
    first_line = context.read_start(path).partition("\n")[0].strip()
    if _LISTED_MANIFEST.fullmatch(first_line):
        return True
    return os.path.isdir(context.audio_root_for(path) / first_line)  # noqa: PTH112 - pathlib's raises on a long name


def _read_manifest_list(path: Path, context: ReadContext, list_depth: int) -> Iterator[Part]:
    """Reads a file that names one manifest or shard on each line.

    A relative name is looked for under the audio's root first, and then beside the list.
    """
    if list_depth > _MAX_LIST_DEPTH:
        raise DataError(Fault(path, 0, "this list of manifests names itself."))
    root = context.audio_root_for(path)
    for line_number, line in context.read_lines(path):
        name = line.strip().replace("\\", "/")
        listed = context.find_existing([root / name, path.parent / name])
        if listed is None:
            problem = (
                "is a URL, and nothing is fetched. Download it."
                if URL.match(name)
                else format_not_found(name, root, path)
            )
            context.add_fault(Fault(path, line_number, f"{name} {problem}"))
        elif listed.resolve() == path.resolve():
            # The list names itself. Skipping to the depth limit reports that without reading the list many times.
            yield from read_parts(listed, context, _MAX_LIST_DEPTH + 1)
        else:
            yield from read_parts(listed, context, list_depth + 1)


def _read_pattern(pattern: Path, context: ReadContext, list_depth: int) -> Iterator[Part]:
    """Reads all manifests that a name with `*` matches. A name without one is reported as a missing file."""
    matches = _expand_pattern(pattern) if "*" in pattern.name else []
    context.stamps[f"{_PATTERN_STAMP_PREFIX}{pattern}"] = repr(matches)
    if not matches:
        raise DataError(Fault(pattern, 0, "cannot read the manifest: No such file or directory."))
    return (part for match in matches for part in read_parts(match, context, list_depth))


def _expand_pattern(pattern: Path) -> list[Path]:
    """Returns the paths that match, in order. Only `pattern.name` may hold a `*`. `**` means the same as `*`."""
    return sorted(pattern.parent.glob(re.sub(r"\*+", "*", pattern.name)))


def _read_split(manifest: Path, split: str, context: ReadContext, list_depth: int) -> Iterator[Part]:
    """Reads a manifest or a folder that holds several splits, and keeps the rows of one."""
    read_parts_of = partial(read_parts, list_depth=list_depth)
    if manifest.is_dir():
        all_parts = folders.read_folder(manifest, context, read_parts_of, allows_several_splits=True)
    else:
        all_parts = read_parts_of(manifest, context)
    return (Part(partial(selecting.select_rows, part.rows, manifest, split), part.size) for part in all_parts)

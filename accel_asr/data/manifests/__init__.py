"""Telling a manifest's format, and reading it."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accel_asr.data.manifests import folders, joining, selecting, tree
from accel_asr.data.manifests.formats import jsonl, kaldi, lhotse, nemo_tars, parquet, sidecars, table
from accel_asr.data.manifests.formats import speechbrain as keyed
from accel_asr.data.manifests.formats import table_header as headers
from accel_asr.data.manifests.formats import tar_shards as tars
from accel_asr.data.manifests.reading import ManifestOptions, Part, Reader, Reading, in_parts, stamp
from accel_asr.data.utterance import DataError, Fault, Utterance, not_found
from accel_asr.errors import reason

_DEEPEST_LIST = 8
_BY_SUFFIX: dict[str, Reader] = {".parquet": parquet.read, ".tar": tars.read}
_REFUSED = {
    (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"): "a compressed archive cannot be read by seeking. Unpack it.",
    (".xlsx", ".xls", ".ods", ".numbers"): "this is a spreadsheet. Save it as CSV in UTF-8.",
    tree.AUDIO_SUFFIXES: "this is audio. Give a manifest, or a folder with a transcript beside each file.",
}
_LISTED = re.compile(r"[^\t]*\.(jsonl?|gz|tar|parquet|csv|tsv|list|scp)", re.IGNORECASE)
_NO_HEADER = (
    "the format is not known. A table needs a header that names its audio and its text column, such as: audio,text. "
    "For other names, set data.audio_column and data.text_column."
)
_PATTERN = "pattern:"


def parts(path: Path, reading: Reading, depth: int = 0) -> Iterator[Part]:
    """All rows of a manifest of any format. What is wrong with a whole file arrives as a row too."""
    try:
        found = _read(path, reading, depth)
        for part in joining.joined(found, reading) if reading.options.joining.which in (True, "whole") else found:
            yield part
            yield from _pending_faults(reading)
    except DataError as error:
        reading.faults.append(error.fault)
    except OSError as error:
        reading.faults.append(Fault(Path(error.filename or path), 0, f"cannot be read: {reason(error)}."))
    yield from _pending_faults(reading)


def _pending_faults(reading: Reading) -> Iterator[Part]:
    if reading.faults:
        faults, reading.faults[:] = list(reading.faults), []
        yield Part(partial(iter, faults), 0)


def read_manifest(path: Path, options: ManifestOptions | None = None) -> list[Utterance]:
    """For small manifests, without an index. Any fault is an error."""
    rows = [row for part in parts(path, Reading(options or ManifestOptions())) for row in part.rows()]
    for row in rows:
        if isinstance(row, Fault):
            raise DataError(row)
    return [row for row in rows if isinstance(row, Utterance)]


def current_stamp(name: str) -> str:
    """Of a name in `Reading.stamps`."""
    if name.startswith(tree.STAMP):
        return tree.tree_stamp(Path(name.removeprefix(tree.STAMP)))
    if name.startswith(_PATTERN):
        return repr(_matches(Path(name.removeprefix(_PATTERN))))
    return stamp(Path(name))


def _matches(pattern: Path) -> list[Path]:
    return sorted(pattern.parent.glob(re.sub(r"\*+", "*", pattern.name)))


def _read(path: Path, reading: Reading, depth: int) -> Iterator[Part]:
    name = path.name.lower()
    if not reading.has(path):
        if selected := selecting.parse(path):
            return _read_split(*selected, reading, depth)
        reading.stamps[f"{_PATTERN}{path}"] = repr(found := _matches(path) if "*" in name else [])
        if not found:
            raise DataError(Fault(path, 0, "cannot read the manifest: No such file or directory."))
        return (part for one in found for part in parts(one, reading, depth))
    if path.is_dir():
        return folders.read(path, reading, partial(parts, depth=depth))
    if not path.is_file():
        raise DataError(Fault(path, 0, "this is not a plain file, so it cannot be read twice. Save it as one."))
    for suffixes, why in _REFUSED.items():
        if name.endswith(suffixes):
            raise DataError(Fault(path, 0, why))
    if reader := _BY_SUFFIX.get(path.suffix.lower()):
        return reader(path, reading)
    if audio_list := kaldi.audio_list_of(path):
        return kaldi.read(audio_list, reading)
    if name.endswith(sidecars.CHAPTER):
        audio = [one.name for one in tree.children(path.parent) if one.name.startswith(path.name.partition(".")[0])]
        return in_parts(sidecars.groups(path.parent, audio), partial(sidecars.rows, path.parent, reading.options))
    if name.endswith(tree.SUBTITLE_SUFFIXES):
        reading.note_cues()
        names = [
            one.name for one in tree.children(path.parent) if one == path or one.suffix.lower() in tree.AUDIO_SUFFIXES
        ]
        own = (group for group in sidecars.groups(path.parent, names) if group[2])
        return in_parts(own, partial(sidecars.rows, path.parent, reading.options))
    return _read_text(path, reading, depth)


def _read_text(path: Path, reading: Reading, depth: int) -> Iterator[Part]:
    suffix, start = Path(path.name.lower().removesuffix(".gz")).suffix, reading.start(path)
    if not start:
        return iter(())
    if suffix in (".jsonl", ".json") or re.match(r'(\[\s*)?\{\s*"', start):
        return _read_json(path, reading)
    if header := headers.find_header(path, reading):
        return table.read(path, reading, header)
    first = start.partition("\n")[0].strip()
    if _LISTED.fullmatch(first) or os.path.isdir(reading.origin(path).root / first):  # noqa: PTH112 - never raises
        return _read_list(path, reading, depth)
    raise DataError(Fault(path, next(reading.lines(path), (1,))[0], _NO_HEADER))


def _read_json(path: Path, reading: Reading) -> Iterator[Part]:
    if keyed.is_keyed(path, reading):
        return keyed.read(path, reading)
    if kind := lhotse.first_kind(path, reading):
        return lhotse.read(path, reading, kind)
    if shards := nemo_tars.find_shards(path, reading):
        return nemo_tars.read(path, reading, shards)
    return jsonl.read(path, reading)


def _read_list(path: Path, reading: Reading, depth: int) -> Iterator[Part]:
    """Manifests or shards, one a line. They start at the list, or at the root that their audio does."""
    if depth > _DEEPEST_LIST:
        raise DataError(Fault(path, 0, "this list of manifests names itself."))
    root = reading.origin(path).root
    for number, line in reading.lines(path):
        name = line.strip().replace("\\", "/")
        if found := next((one for one in (root / name, path.parent / name) if reading.has(one)), None):
            yield from parts(found, reading, depth + 1 if found.resolve() != path.resolve() else _DEEPEST_LIST + 1)
        elif re.match(r"\w\w+://", name):
            reading.add_fault(Fault(path, number, f"{name} is a URL, and nothing is fetched. Download it."))
        else:
            reading.add_fault(Fault(path, number, f"{name} {not_found(name, root, path)}"))


def _read_split(whole: Path, split: str, reading: Reading, depth: int) -> Iterator[Part]:
    read = partial(parts, depth=depth)
    found = folders.read(whole, reading, read, takes_splits=True) if whole.is_dir() else read(whole, reading)
    return (Part(partial(selecting.rows_of, part.rows, whole, split), part.size) for part in found)

"""Selects the rows of one split from a manifest or a folder that holds several, for a path such as `all.csv#test`.

A split is one of a corpus's sets: "train", "valid" or "test".
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from accel_asr.data.manifests import tree
from accel_asr.data.manifests.cues import MIXED_SPLITS
from accel_asr.data.manifests.reading import Row
from accel_asr.data.utterance import Fault, Utterance

UNKNOWN_SPLIT = "with a split that is not train, valid or test"  # A value of `Fault.kind`.


def parse_split_path(path: Path) -> tuple[Path, str] | None:
    """Returns the manifest and the split that a path such as `all.csv#test` names. Returns None for any other path."""
    manifest_name, _, split = path.name.rpartition("#")
    if manifest_name and split in tree.SPLITS:
        return path.with_name(manifest_name), split
    return None


def select_rows(read_rows: Callable[[], Iterable[Row]], manifest: Path, split: str) -> Iterator[Row]:
    """Calls `read_rows`, which parses a chunk of `manifest`, and yields the rows that belong to `split`.

    A row that is marked with an unknown split becomes a fault. The fault is yielded only when `split` is "train", so
    that a job which reads all three splits reports it once.
    """
    for row in read_rows():
        # A fault without a `kind` is an error that the user must fix. Its row might be of any split.
        if isinstance(row, Fault) and not row.kind:
            yield row
        elif isinstance(row, Utterance) and MIXED_SPLITS in row.extra:
            # This is a whole recording, joined from timed rows of several splits. It is a fault in each of them.
            if split in _recognize_splits(row.extra[MIXED_SPLITS]):
                yield row.fault("has rows of several splits, so it cannot be scored whole.")
        else:
            row_split = find_split_of_row(row, manifest)
            if row_split == split:
                yield row
            elif row_split is None and split == "train":
                yield row if isinstance(row, Fault) else row.fault(f'is marked "{row.split_marks[0]}".', UNKNOWN_SPLIT)


def find_split_of_row(row: Row, manifest: Path) -> str | None:
    """Returns a row's split. Its fields decide first, then the names of its audio's folders. The default is "train".

    Returns None if the row is marked with an unknown word, such as "excluded", which may be meant to keep it out.
    """
    if isinstance(row, Fault):
        if row.row is not None:  # The fault carries the utterance that it is about.
            return find_split_of_row(row.row, manifest)
        return _find_split_in_folders(row.file or manifest, manifest) or "train"

    named_splits = _recognize_splits(row.split_marks)
    if named_splits:
        return named_splits[0]
    # `split_marks` are the values of the fields "split", "subset" and "set", and none of them names a known split.
    # An unknown word in the field "split" is final. But "subset" and "set" may describe something else, with a word
    # such as "clean", so the folders are still asked.
    if row.extra.get("split"):
        return None
    has_audio_file = not row.span and not row.is_command
    path = row.path if has_audio_file else (row.manifest or manifest)
    folder_split = _find_split_in_folders(path, manifest)
    if folder_split is not None:
        return folder_split
    return None if row.split_marks else "train"


def _recognize_splits(labels: Iterable[str]) -> list[str]:
    """Returns the splits that the labels name, such as "valid" for "dev". A label that names none is skipped."""
    splits = []
    for label in labels:
        split = tree.find_split_in_name(Path(label))
        if split is not None:
            splits.append(split)
    return splits


def _find_split_in_folders(path: Path, manifest: Path) -> str | None:
    """Returns the split that is named by a folder on the way from the manifest down to `path`.

    Folders above the manifest do not count, so a corpus that is stored in /home/dev is no validation set.
    """
    top = manifest if manifest.is_dir() else manifest.parent
    if not path.is_relative_to(top):
        return None
    return tree.find_split_in_path(path.parent.relative_to(top))

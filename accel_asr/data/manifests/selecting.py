"""`all.csv#test`: the rows of one split, from a manifest or a folder that holds several."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from accel_asr.data.manifests import cues, tree
from accel_asr.data.manifests.reading import Row
from accel_asr.data.utterance import Fault, Utterance

UNKNOWN_SPLIT = "with a split that is not train, valid or test"


def parse(path: Path) -> tuple[Path, str] | None:
    name, _, split = path.name.rpartition("#")
    return (path.with_name(name), split) if name and split in tree.SPLIT_WORDS else None


def _named(marks: Iterable[str]) -> list[str]:
    return [split for mark in marks if (split := tree.split_of(Path(mark)))]


def split_of_row(row: Row, whole: Path) -> str | None:
    """By its `split` field, else by the folders that its audio is in. With neither, it is for training.

    None where the field has another word, which may be meant to keep the row out."""
    if isinstance(row, Fault):
        return split_of_row(row.row, whole) if row.row else _split_along(row.file or whole, whole) or "train"
    for split in _named(row.split_marks):
        return split
    if row.extra.get("split"):  # a subset may be of another kind, such as "clean", so there the folder decides
        return None
    path = (row.manifest or whole) if row.span or row.is_command else row.path
    return _split_along(path, whole) or (None if row.split_marks else "train")


def _split_along(path: Path, whole: Path) -> str | None:
    top = whole if whole.is_dir() else whole.parent
    return tree.split_along(path.parent.relative_to(top)) if path.is_relative_to(top) else None


def rows_of(rows: Callable[[], Iterable[Row]], whole: Path, split: str) -> Iterator[Row]:
    for row in rows():
        if isinstance(row, Fault) and not row.kind:  # it cannot be understood, so it might be any split's
            yield row
        elif isinstance(row, Utterance) and cues.SPLITS in row.extra:
            if split in _named(row.extra[cues.SPLITS]):
                yield row.fault("has rows of several splits, so it cannot be scored whole.")
        elif (found := split_of_row(row, whole)) == split:
            yield row
        elif found is None and split == "train":
            yield row if isinstance(row, Fault) else row.fault(f'is marked "{row.split_marks[0]}".', UNKNOWN_SPLIT)

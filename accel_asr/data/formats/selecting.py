"""`all.csv#test`: the rows of one split, from a manifest or a folder that holds several."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from accel_asr.data.formats import tree
from accel_asr.data.formats.fields import squashed
from accel_asr.data.formats.reading import Row
from accel_asr.data.manifest import Fault


def parse(path: Path) -> tuple[Path, str] | None:
    name, _, split = path.name.rpartition("#")
    return (path.with_name(name), split) if name and split in tree.SPLIT_WORDS else None


def split_of_row(row: Row, whole: Path) -> str:
    """By its `split` field, else by the folders that its audio is in. With neither, it is for training."""
    top = whole if whole.is_dir() else whole.parent
    if isinstance(row, Fault):
        path = row.file or whole
    else:
        for name, value in row.extra.items():
            if squashed(name) in ("split", "subset", "set") and (split := tree.split_of(Path(str(value)))):
                return split
        path = (row.manifest or whole) if row.span or row.is_command else row.path
    return (tree.split_along(path.parent.relative_to(top)) if path.is_relative_to(top) else None) or "train"


def rows_of(rows: Callable[[], Iterable[Row]], whole: Path, split: str) -> Iterator[Row]:
    """A row that cannot be understood might be any split's."""
    return (row for row in rows() if (isinstance(row, Fault) and not row.kind) or split_of_row(row, whole) == split)

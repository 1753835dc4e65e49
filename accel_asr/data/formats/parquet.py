"""Parquet, as on the Hugging Face Hub. One row cannot be read without its group, so its audio is copied out once."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from accel_asr.data.formats.fields import layout_of, row_of, squashed
from accel_asr.data.formats.reading import Origin, Part, Reading, Row
from accel_asr.data.manifest import NO_AUDIO, DataError, Fault
from accel_asr.errors import import_extra, listed

_ROWS_AT_ONCE = 64


def read(path: Path, reading: Reading) -> Iterator[Part]:
    import_extra("pyarrow.parquet", "parquet")
    if reading.store is None:
        raise DataError(Fault(path, 0, "Parquet is read only through an index."))
    reading.has(path)
    store = reading.store / f"audio-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.bin"
    yield Part(partial(_rows, reading.origin(path), store))


def _rows(origin: Origin, store: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with origin.manifest.open("rb") as raw, store.open("wb") as copies:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20)
            column, unread = _audio_column(table.schema_arrow, origin.manifest)
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            for line, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                audio = values.pop(column, None)
                values |= dict.fromkeys(unread)
                yield _row(values, audio, origin, line, copies) if column else row_of(values, origin, line)
            copies.flush()
            os.fsync(copies.fileno())
    except DataError as error:
        yield error.fault
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        yield Fault(origin.manifest, 0, f"cannot be read as Parquet: {error}")


def _audio_column(schema: Any, path: Path) -> tuple[str | None, list[str]]:
    """Its name, and those of the other columns of bytes."""
    binary = [field.name for field in schema if "binary" in str(field.type)]
    named = [name for name in binary if squashed(name) == "audio"] or binary
    if len(named) > 1:
        raise DataError(Fault(path, 0, f'{listed(named)} could each be the audio. Name one "audio".'))
    return (named[0], [name for name in binary if name != named[0]]) if named else (None, [])


def _row(values: dict[str, Any], audio: Any, origin: Origin, line: int, copies: IO[bytes]) -> Row:
    content, name = (audio.get("bytes"), audio.get("path")) if isinstance(audio, dict) else (audio, None)
    if not isinstance(content, bytes) or not content:
        if not name:
            return Fault(origin.manifest, line, "the row has no audio.", NO_AUDIO)
        return row_of({**values, "audio_filepath": name}, origin, line)
    if "key" not in layout_of(tuple(values), origin.options.text_column, True).names:
        values["key"] = name or f"{origin.manifest.stem}-{line}"
    store, start = Path(copies.name), copies.tell()
    copies.write(content)
    return row_of(values, replace(origin, root=store.parent), line, (store.name, start, len(content)))

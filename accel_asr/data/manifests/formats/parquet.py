"""Parquet, as on the Hugging Face Hub. One row cannot be read without its group, so its audio is copied out once."""

import hashlib
import io
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile

from accel_asr.data.manifests.columns import layout_of, normalized_name
from accel_asr.data.manifests.fields import row_of, unread_numbers
from accel_asr.data.manifests.reading import Origin, Part, Reading, Row
from accel_asr.data.utterance import NO_AUDIO, DataError, Fault, ReadFlag, Utterance
from accel_asr.errors import import_extra
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

_ROWS_AT_ONCE = 64
_ARRAY = "array"
_FILE_COUNT = "number of files"
_ARRAY_COLUMNS = ("audio", "array", "audioarray", "speech", "waveform", "samples")
_RATES = ("samplingrate", "samplerate", "sr")
_MOST_CHANNELS = 64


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
            column, unread = _audio_column(table.schema_arrow, origin)
            lines = itertools.count(1)
            for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                others = batch.select([name for name in batch.schema.names if name != column and name not in unread])
                for number, values in enumerate(others.to_pylist() or [{}] * len(batch)):
                    values = values | dict.fromkeys(unread)
                    if column is None:
                        yield row_of(values, origin, next(lines))
                    else:
                        yield _row(values, _unpacked(batch[column][number]), origin, next(lines), copies)
            copies.flush()
            disk.fsync(copies.fileno())
    except DataError as error:
        yield error.fault
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        yield Fault(origin.manifest, 0, f"cannot be read as Parquet: {error}")


def _audio_column(schema: Any, origin: Origin) -> tuple[str | None, list[str]]:
    """The name of the column that holds the audio itself, if any, and those of the other such columns."""
    holders = [field.name for field in schema if _holds_audio(field, origin.options.audio_column)]
    wanted = normalized_name(origin.options.audio_column or "audio")
    named = [name for name in holders if normalized_name(name) == wanted]
    if not named and not origin.options.audio_column:
        named = [name for name in holders if "binary" in str(schema.field(name).type)]
        if not named and "source" not in layout_of(tuple(set(schema.names) - set(holders))).names:
            named = holders
    if len(named) > 1:
        message = f"{format_list(named)} could each be the audio. Name one with data.audio_column."
        raise DataError(Fault(origin.manifest, 0, message))
    column = named[0] if named else None
    return column, [name for name in holders if name != column and "binary" in str(schema.field(name).type)]


def _holds_audio(field: Any, chosen: str | None) -> bool:
    """Whether a column has files as bytes, or samples."""
    kind = str(field.type)
    if "binary" in kind or (kind.startswith("struct") and f"{_ARRAY}: " in kind):
        return True
    is_numbers = "list<" in kind and "string" not in kind and "struct" not in kind
    return is_numbers and normalized_name(field.name) in (*_ARRAY_COLUMNS, normalized_name(chosen or ""))


def _unpacked(cell: Any) -> dict[str, Any]:
    """The fields of an audio cell. Its samples stay an Arrow list, since Python's floats would take far more."""
    import pyarrow

    if not cell.is_valid:
        return {}
    if isinstance(cell, pyarrow.ListScalar) and "binary" in str(cell.type):
        return _unpacked(cell[0]) if len(cell) == 1 else {_FILE_COUNT: len(cell)}
    if isinstance(cell, pyarrow.StructScalar):
        fields = {name: value.as_py() for name, value in cell.items() if name != _ARRAY}
        return fields | {_ARRAY: getattr(cell.get(_ARRAY), "values", None)}
    return {"bytes": cell.as_py()} if isinstance(cell, pyarrow.BinaryScalar) else {_ARRAY: cell.values}


def _row(values: dict[str, Any], audio: dict[str, Any], origin: Origin, line: int, copies: IO[bytes]) -> Row:
    if count := audio.get(_FILE_COUNT):
        return Fault(origin.manifest, line, f"the row has {count} audio files, and an utterance can have only one.")
    content, name = audio.get("bytes"), audio.get("path")
    marks = ReadFlag.AUDIO_COLUMN.value if origin.options.audio_column else 0
    if not content and audio.get(_ARRAY):
        marks |= ReadFlag.REVISED.value
        try:
            content = _as_wav(audio[_ARRAY], values | audio)
        except ValueError as error:
            return Fault(origin.manifest, line, str(error))
    if isinstance(content, bytes) and content:
        if "key" not in layout_of(tuple(values), origin.options.columns, True).names:
            values["key"] = name or f"{origin.manifest.stem}-{line}"
        if unread := unread_numbers("audio", audio):
            values, marks = values | unread, marks | ReadFlag.REVISED.value
        store, start = Path(copies.name), copies.tell()
        copies.write(content)
        row = row_of(values, replace(origin, root=store.parent), line, (store.name, start, len(content)))
    elif name:
        row = row_of({**values, origin.options.audio_column or "audio_filepath": audio}, origin, line)
    else:
        return Fault(origin.manifest, line, "the row has no audio.", NO_AUDIO)
    return replace(row, marks=row.marks | marks) if marks and isinstance(row, Utterance) else row


def _as_wav(array: Any, fields: dict[str, Any]) -> bytes:
    """`array` is an Arrow list of samples, or of such lists."""
    rate = next((value for name, value in fields.items() if normalized_name(name) in _RATES and value), None)
    if not isinstance(rate, int | float) or not 0 < rate <= 10**6:
        raise ValueError('the audio is an array of samples, but the row has no "sampling_rate".')
    samples = array.to_numpy(zero_copy_only=False)
    if samples.dtype == object and hasattr(array, "flatten"):
        samples = np.stack(samples) if len({np.shape(inner) for inner in samples}) == 1 else samples
    if (
        samples.dtype.kind not in "if"
        or samples.ndim > 2
        or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS)
    ):
        raise ValueError("the audio's array should hold samples, or a list of as many samples for each channel.")
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T  # (frames, channels)
    is_16_bit = samples.dtype.kind == "i" and np.array_equal(samples, samples.astype(np.int16))
    content = io.BytesIO()
    if is_16_bit:
        soundfile.write(content, samples.astype(np.int16), round(rate), "PCM_16", format="WAV")
    else:
        soundfile.write(content, samples.astype(np.float32), round(rate), "FLOAT", format="WAV")
    return content.getvalue()

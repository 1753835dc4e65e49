"""Reads Parquet files, such as those of the data sets on the Hugging Face Hub.

A row may hold its audio as the bytes of a file or as an array of samples, or it may only give a path. One Parquet row
cannot be read without its whole row group, which is too slow for training. So the audio is extracted once, into one
file, and each utterance gets its byte range there. That file lies in the folder of the manifest's index, which is the
cache of its parsed rows.
"""

import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile

from accel_asr.data.manifests.columns import map_columns, normalize_name
from accel_asr.data.manifests.fields import collect_unread_numbers, parse_row
from accel_asr.data.manifests.reading import Origin, Part, ReadContext, Row
from accel_asr.data.utterance import NO_AUDIO, DataError, Fault, ReadFlag, Utterance
from accel_asr.errors import import_extra
from accel_asr.utils import disk
from accel_asr.utils.text import format_list

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
_MAX_CHANNELS = 64
_MAX_SAMPLE_RATE = 1_000_000
# Column names, in lower case and without spaces, dashes and underscores.
_SAMPLE_COLUMNS = ("audio", "array", "audioarray", "speech", "waveform", "samples")
_RATE_COLUMNS = ("samplingrate", "samplerate", "sr")

# An audio cell as a dict. As on the Hub, it may have "bytes", "path", "array" (the samples) and "sampling_rate".
_Audio = dict[str, Any]
# If a cell is a list that does not hold exactly one file, its `_Audio` has only this key, with the list's length.
_FILE_COUNT = "number of files"


def try_read(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns a Parquet file as one part, which a worker process reads. Returns None if it has another suffix."""
    if path.suffix.lower() != ".parquet":
        return None
    import_extra("pyarrow.parquet", "parquet")
    if context.extraction_folder is None:
        raise DataError(Fault(path, 0, "Parquet is read only through an index."))
    context.stamp_file(path)
    path_hash = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    extraction_path = context.extraction_folder / f"audio-{path_hash}.bin"
    return iter([Part(partial(_read_rows, context.make_origin(path), extraction_path))])


def _read_rows(origin: Origin, extraction_path: Path) -> Iterator[Row]:
    """Yields the file's rows while it extracts their audio. If the file cannot be read, the last row is a fault."""
    import pyarrow
    import pyarrow.parquet

    try:
        with origin.manifest.open("rb") as file, extraction_path.open("wb") as extraction_file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES)
            yield from _parse_table(table, origin, extraction_file)
            extraction_file.flush()
            disk.fsync(extraction_file.fileno())
    except DataError as error:
        yield error.fault
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        # pyarrow raises `OSError` for a damaged file too. Only a failure of the disk has an error number.
        if getattr(error, "errno", None):
            raise
        yield Fault(origin.manifest, 0, f"cannot be read as Parquet: {error}")


def _parse_table(table: Any, origin: Origin, extraction_file: IO[bytes]) -> Iterator[Row]:
    """Yields the rows of a `ParquetFile`. Their line numbers count the rows from 1."""
    schema = table.schema_arrow
    audio_column = _find_audio_column(schema, origin)
    # Other columns of bytes are not loaded. A row keeps only their names, with no value.
    skipped_columns = [field.name for field in schema if field.name != audio_column and _holds_bytes(field)]
    line = 0
    for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
        plain_columns = [name for name in batch.schema.names if name != audio_column and name not in skipped_columns]
        # For a selection of no columns, pyarrow may give no rows.
        plain_rows = batch.select(plain_columns).to_pylist() or [{}] * len(batch)
        for index, plain_values in enumerate(plain_rows):
            line += 1
            values = plain_values | dict.fromkeys(skipped_columns)
            if audio_column is None:
                yield parse_row(values, origin, line)
            else:
                audio = _unpack_audio_cell(batch[audio_column][index])
                yield _parse_row_with_audio(values, audio, origin, line, extraction_file)


def _find_audio_column(schema: Any, origin: Origin) -> str | None:
    """Returns the column that holds the audio itself. Returns None if the rows only give paths."""
    chosen_column = origin.options.audio_column
    candidates = [field.name for field in schema if _may_hold_audio(field, chosen_column)]
    wanted_name = normalize_name(chosen_column or "audio")
    matches = [name for name in candidates if normalize_name(name) == wanted_name]
    if not matches and not chosen_column:
        matches = [name for name in candidates if _holds_bytes(schema.field(name))]
        if not matches:
            # Only arrays of samples are left. They are read unless another column gives the audio's path.
            other_columns = tuple(set(schema.names) - set(candidates))
            if "source" not in map_columns(other_columns).by_field:
                matches = candidates
    if len(matches) > 1:
        message = f"{format_list(matches)} could each be the audio. Name one with data.audio_column."
        raise DataError(Fault(origin.manifest, 0, message))
    return matches[0] if matches else None


def _holds_bytes(field: Any) -> bool:
    """Returns whether an Arrow column, which pyarrow describes by a `Field`, has bytes at any depth."""
    return "binary" in str(field.type)


def _may_hold_audio(field: Any, chosen_column: str | None) -> bool:
    """Returns whether an Arrow column has bytes, a struct with an "array", or a list of numbers named like audio."""
    type_name = str(field.type)
    if _holds_bytes(field) or (type_name.startswith("struct") and "array: " in type_name):
        return True
    is_number_list = "list<" in type_name and "string" not in type_name and "struct" not in type_name
    return is_number_list and normalize_name(field.name) in (*_SAMPLE_COLUMNS, normalize_name(chosen_column or ""))


def _unpack_audio_cell(cell: Any) -> _Audio:
    """Converts an Arrow cell to a dict. Samples stay an Arrow array, since Python's floats take far more memory."""
    import pyarrow

    if not cell.is_valid:
        return {}
    if isinstance(cell, pyarrow.ListScalar) and "binary" in str(cell.type):
        return _unpack_audio_cell(cell[0]) if len(cell) == 1 else {_FILE_COUNT: len(cell)}
    if isinstance(cell, pyarrow.StructScalar):
        audio = {name: value.as_py() for name, value in cell.items() if name != "array"}
        audio["array"] = getattr(cell.get("array"), "values", None)
        return audio
    if isinstance(cell, pyarrow.BinaryScalar):
        return {"bytes": cell.as_py()}
    return {"array": cell.values}


def _parse_row_with_audio(
    values: dict[str, Any], audio: _Audio, origin: Origin, line: int, extraction_file: IO[bytes]
) -> Row:
    """Returns the utterance of a row that has an audio cell, and appends any audio in it to `extraction_file`.

    `values` are the row's other cells, to which this may add a "key". Of what the audio cell holds, a file's bytes are
    preferred, then an array of samples, and then a path.
    """
    file_count = audio.get(_FILE_COUNT)
    if file_count:
        message = f"the row has {file_count} audio files, and an utterance can have only one."
        return Fault(origin.manifest, line, message)

    # `marks` records how the row was read, for later messages. AUDIO_COLUMN means that the job chose the audio's
    # column, and REVISED that version 0.1.0 read such a row differently.
    marks = ReadFlag.AUDIO_COLUMN.value if origin.options.audio_column else 0
    content = audio.get("bytes")
    if not content and audio.get("array"):
        marks |= ReadFlag.REVISED.value
        try:
            content = _encode_as_wav(audio["array"], values | audio)
        except ValueError as error:
            return Fault(origin.manifest, line, str(error))

    audio_path = audio.get("path")
    if isinstance(content, bytes) and content:
        if "key" not in map_columns(tuple(values), origin.options.chosen_columns, has_embedded_audio=True).by_field:
            values["key"] = audio_path or f"{origin.manifest.stem}-{line}"
        # Other numbers in the cell could be times under an unknown name. They are kept, so that a check can show them.
        unread_numbers = collect_unread_numbers("audio", audio)
        if unread_numbers:
            values = values | unread_numbers
            marks |= ReadFlag.REVISED.value
        extraction_path = Path(extraction_file.name)
        span = (extraction_file.tell(), len(content))
        extraction_file.write(content)
        row = parse_row(values, replace(origin, root=extraction_path.parent), line, extraction_path.name, span)
    elif audio_path:
        # The cell only names a file. `parse_row` takes the path, and any times, from an object in the audio's column.
        row = parse_row({**values, origin.options.audio_column or "audio_filepath": audio}, origin, line)
    else:
        return Fault(origin.manifest, line, "the row has no audio.", NO_AUDIO)

    if marks and isinstance(row, Utterance):
        return replace(row, marks=row.marks | marks)
    return row


def _encode_as_wav(array: Any, values: dict[str, Any]) -> bytes:
    """Returns an Arrow array of samples as a WAV file, at the rate that the row's `values` give.

    Raises `ValueError` with a message for the user if there is no rate, or if the array does not hold samples.
    """
    rate = next((value for name, value in values.items() if normalize_name(name) in _RATE_COLUMNS and value), None)
    if not isinstance(rate, int | float) or not 0 < rate <= _MAX_SAMPLE_RATE:
        raise ValueError('the audio is an array of samples, but the row has no "sampling_rate".')
    samples = _convert_samples(array)
    is_16_bit = samples.dtype.kind == "i" and np.array_equal(samples, samples.astype(np.int16))
    file = io.BytesIO()
    if is_16_bit:
        soundfile.write(file, samples.astype(np.int16), round(rate), "PCM_16", format="WAV")
    else:
        soundfile.write(file, samples.astype(np.float32), round(rate), "FLOAT", format="WAV")
    return file.getvalue()


def _convert_samples(array: Any) -> np.ndarray:
    """Converts an Arrow array of samples, or of lists of samples, to the shape (frames,) or (frames, channels)."""
    samples = array.to_numpy(zero_copy_only=False)
    is_nested = samples.dtype == object and hasattr(array, "flatten")
    if is_nested and len({np.shape(inner) for inner in samples}) == 1:
        samples = np.stack(samples)
    is_numeric = samples.dtype.kind in "if"
    has_audio_shape = samples.ndim < 2 or (samples.ndim == 2 and min(samples.shape) <= _MAX_CHANNELS)
    if not is_numeric or not has_audio_shape:
        raise ValueError("the audio's array should hold samples, or a list of as many samples for each channel.")
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:  # The shorter axis is that of the channels.
        return samples.T
    return samples

"""Selects the rows of the training manifests that a run trains on, and those that it holds out for validation.

A row is one utterance. Selection has two stages. The first needs only the indexes (the parsed manifests on disk) and
the `[data]` settings. The second asks the model family (the code that adapts one type of model, such as Whisper) about
each remaining row. That is slow for a large corpus, so the result can be saved and loaded.
"""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index import overlap
from accel_asr.data.index.corpus import Corpus, encode_for_digest
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.index.manifest_index import Flag, file_checksum, map_array
from accel_asr.data.index.rows import RowNumbers, Rows
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.sampling.holdout import choose_held_out
from accel_asr.data.sampling.left_out import ALSO_SCORED, LeftOut
from accel_asr.data.sampling.problems import Problem, ProblemFinder, length_problem
from accel_asr.data.utterance import ALL_ZEROS, CUES_SKIP_SPEECH, EMPTY_OVER_SPEECH
from accel_asr.job import DataSection
from accel_asr.utils import disk
from accel_asr.utils.parallel import chunk_ranges, parallel_map

logger = logging.getLogger(__name__)

_MAX_SPOOL_MEMORY_BYTES = 1 << 26  # a temporary file that grows larger moves from memory to disk
_READ_BLOCK_BYTES = 1 << 20

# The files of a saved selection.
_TRAIN_ROWS_FILE = "rows.bin"
_HELD_ROWS_FILE = "held.bin"
_SECONDS_FILE = "seconds.bin"
_METADATA_FILE = "about.json"
_ROW_DTYPE = "<u4"
_SECONDS_DTYPE = "<f8"


@dataclass(frozen=True)
class Selection:
    """The training manifests' rows, divided into those to train on, those held out and those left out."""

    train: Corpus
    rows: Rows  # the same object as `train.utterances`, under its exact type
    held: Rows  # held out for validation by `data.hold_out`
    left_out: LeftOut
    # The value of `train.digest`, a hash by which a resume notices changed data. `filtered_by_model` fills it in.
    digest: str = ""

    @classmethod
    def before_model_checks(cls, all_rows: Rows, scored: Rows, settings: DataSection) -> "Selection":
        """Runs the first stage, which leaves out the rows that are unusable with any model.

        `all_rows` has the training manifests, and `scored` has the validation and test sets. The order of the steps
        decides which rows are held out, so checkpoints depend on it.
        """
        left_out = LeftOut()
        for index in all_rows.indexes:
            for fault, _ in index.faults():
                left_out.add_fault(fault)

        rows = all_rows
        if not settings.allow_overlap:
            rows = _drop_scored_audio(rows, scored, left_out)
        rows = _drop_rows(rows, rows.has_flag(Flag.EMPTY_OVER_SPEECH), EMPTY_OVER_SPEECH, left_out)
        rows = _drop_rows(rows, rows.has_flag(Flag.CUES_SKIP_SPEECH), CUES_SKIP_SPEECH, left_out)

        # The rows that were dropped above cannot be held out. The filters after this block apply only to training rows:
        # like any validation set, the held rows are scored even if they are too long, too short or all zeros.
        held = all_rows.take(np.zeros(0, np.uint32))  # no rows
        if settings.hold_out and len(rows):
            is_held = choose_held_out(rows, settings)
            held = rows.take(_positions_of(is_held))
            rows = rows.take(_positions_of(~is_held))
            if not settings.allow_overlap:  # the held rows are scored too, and a training row may share their audio
                rows = _drop_scored_audio(rows, held, left_out)

        rows = _drop_rows(rows, rows.all_zeros, ALL_ZEROS, left_out)
        rows = _drop_outside_length_limits(rows, settings, left_out)
        return cls(Corpus.of(rows), rows, held, left_out)

    def filtered_by_model(self, find_problem: ProblemFinder, scratch_dir: Path) -> "Selection":
        """Runs the second stage, and returns a selection without the rows that `find_problem` objects to.

        The same pass computes the value of `Corpus.digest`, so that each row is read only once. That digest starts
        with the lengths of the kept rows, which are known only at the end. Until then, the rest of what it hashes
        waits in a temporary file in `scratch_dir`.
        """
        keep = np.ones(len(self.rows), bool)
        left_out = self.left_out.model_copy(deep=True)
        check_chunk = partial(_check_chunk, self.train, find_problem)
        with (
            tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES, dir=str(scratch_dir)) as spool,
            closing(parallel_map(check_chunk, chunk_ranges(len(self.rows), PART_ROWS))) as chunks,
        ):
            for problems, encoded_rows in chunks:
                spool.write(encoded_rows)
                for row, problem in problems.items():
                    keep[row] = False
                    left_out.add_problem(self.rows[row], problem)
            rows = self.rows if keep.all() else self.rows.take(_positions_of(keep))
            train = Corpus.of(rows)
            digest = hashlib.sha256(np.ascontiguousarray(train.seconds, _SECONDS_DTYPE).data)
            spool.seek(0)
            while block := spool.read(_READ_BLOCK_BYTES):
                digest.update(block)
        return Selection(train, rows, self.held, left_out, digest.hexdigest())

    def save(self, folder: Path) -> None:
        """Writes the selection to a folder, in place of any that is there."""
        # Both came from `Rows.take`, so `global_rows` has their positions among all rows of the manifests.
        assert self.rows.global_rows is not None and self.held.global_rows is not None
        with disk.new_folder(folder, replace=True) as new_folder:
            self.rows.global_rows.astype(_ROW_DTYPE, copy=False).tofile(new_folder / _TRAIN_ROWS_FILE)
            self.held.global_rows.astype(_ROW_DTYPE, copy=False).tofile(new_folder / _HELD_ROWS_FILE)
            self.train.seconds.astype(_SECONDS_DTYPE, copy=False).tofile(new_folder / _SECONDS_FILE)
            metadata = [self.digest, _compute_checksums(new_folder), self.left_out.model_dump()]
            (new_folder / _METADATA_FILE).write_text(json.dumps(metadata))

    @classmethod
    def load(cls, folder: Path, all_rows: Rows) -> "Selection | None":
        """Returns the selection of `all_rows` that `save` wrote, or None if it was never saved or is damaged."""
        try:
            digest, checksums, left_out = json.loads((folder / _METADATA_FILE).read_bytes())
            if checksums != _compute_checksums(folder):
                logger.debug("The saved selection in %s does not match its checksums", folder)
                return None
            rows = all_rows.take(map_array(folder / _TRAIN_ROWS_FILE, _ROW_DTYPE))
            held = all_rows.take(map_array(folder / _HELD_ROWS_FILE, _ROW_DTYPE))
            train = Corpus(rows, map_array(folder / _SECONDS_FILE, _SECONDS_DTYPE))
            return cls(train, rows, held, LeftOut(**left_out), digest)
        except (OSError, ValueError) as error:
            logger.debug("No saved selection can be read from %s: %s", folder, error)
            return None


def _compute_checksums(folder: Path) -> list[int]:
    return [file_checksum(folder / name) for name in (_TRAIN_ROWS_FILE, _HELD_ROWS_FILE, _SECONDS_FILE)]


def _positions_of(mask: NDArray[np.bool_]) -> RowNumbers:
    """Returns the positions at which the mask is true, in 32 bits to save memory."""
    return np.flatnonzero(mask).astype(np.uint32)


def _drop_rows(
    rows: Rows,
    is_dropped: NDArray[np.bool_],
    reason: str,
    left_out: LeftOut,
    format_detail: Callable[[int], str] = lambda row: "",
) -> Rows:
    """Returns the rows for which `is_dropped` is false, and counts the others in `left_out`."""
    if not is_dropped.any():
        return rows
    left_out.add_rows(reason, rows, np.flatnonzero(is_dropped), format_detail)
    return rows.take(_positions_of(~is_dropped))


def _drop_scored_audio(rows: Rows, scored: Rows, left_out: LeftOut) -> Rows:
    """Returns the rows whose audio is not also in `scored`, and counts the others in `left_out`."""
    if not len(scored):
        return rows
    shared = overlap.shared_audio(rows, scored)
    left_out.unchecked += shared.unchecked

    def name_scored_row(row: int) -> str:
        return f"as {scored[shared.twins.item(row)].place}"

    return _drop_rows(rows, shared.twins != overlap.NONE, ALSO_SCORED, left_out, name_scored_row)


def _drop_outside_length_limits(rows: Rows, settings: DataSection, left_out: LeftOut) -> Rows:
    """Returns the rows within `data.min_seconds` and `data.max_seconds`, and counts the others in `left_out`."""
    seconds = rows.column("seconds")
    is_too_long = seconds > settings.max_seconds
    is_too_short = (seconds < settings.min_seconds) & ~is_too_long  # no row counts twice, even if the limits cross
    for is_outside in (is_too_long, is_too_short):
        positions = np.flatnonzero(is_outside)
        if len(positions):
            problem = length_problem(settings, seconds[positions[0]])  # all of these rows have the same reason
            assert problem is not None
            left_out.add_rows(problem.reason, rows, positions, lambda row: f"{seconds[row]:.2f} s")
    # `take` is called even if no row is dropped, because `Selection.save` needs the positions that it records.
    return rows.take(_positions_of(~(is_too_long | is_too_short)))


def _check_chunk(corpus: Corpus, find_problem: ProblemFinder, rows: range) -> tuple[dict[int, Problem], bytes]:
    """Returns the problems among these rows, by row, and the bytes that the digest takes from the other rows."""
    problems = {}
    encoded_rows = []
    for row, seconds in zip(rows, corpus.seconds[rows.start : rows.stop].tolist(), strict=True):
        utterance = corpus.utterances[row]
        problem = find_problem(utterance, seconds)
        if problem:
            problems[row] = problem
        else:
            encoded_rows.append(encode_for_digest(utterance))
    return problems, b"".join(encoded_rows)


def read_validation_rows(settings: DataSection, indexer: Indexer) -> dict[str, Rows]:
    """Returns only the validation sets. The training data is read only if they are held out of it."""
    if not settings.hold_out:
        return {name: indexer.scored_rows(path) for name, path in settings.valid.items()}
    # Rows that share audio with a test set are dropped before the hold-out is chosen, so the test sets affect it.
    test_rows = Rows([indexer.scored_rows(path).indexes[0] for path in settings.test.values()])
    return {"valid": Selection.before_model_checks(indexer.training_rows(), test_rows, settings).held}

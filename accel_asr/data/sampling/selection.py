"""Which utterances can be trained on, and why the others cannot."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from accel_asr.data.index import overlap
from accel_asr.data.index.corpus import Corpus, Numbers, Rows, digested
from accel_asr.data.index.manifest_index import Flag, checksum, mapped
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.sampling.holdout import held_out
from accel_asr.data.utterance import ALL_ZEROS, CUES_SKIP_SPEECH, EMPTY_OVER_SPEECH, Fault, Utterance
from accel_asr.errors import UserError
from accel_asr.job import DataSection
from accel_asr.utils import disk
from accel_asr.utils.parallel import chunk_ranges, parallel_map

MOST_NAMED = 10_000  # for each reason
SCORED = "with audio that is also in a validation or test set"

_USUAL_SHARE, _HANDFUL = 0.2, 5
_SPOOLED_BYTES = 1 << 26
_FILES = ("rows.bin", "held.bin", "seconds.bin")


@dataclass(frozen=True)
class Problem:
    reason: str  # shared by all utterances with this problem; names the setting responsible
    detail: str = ""
    has_loss: bool = False  # whether validation can still compute a loss on the utterance


Judge = Callable[[Utterance, float], Problem | None]


def length_problem(settings: DataSection, seconds: float) -> Problem | None:
    if seconds > settings.max_seconds:
        return Problem(f"longer than data.max_seconds = {settings.max_seconds:g}", f"{seconds:.2f} s")
    if seconds < settings.min_seconds:
        return Problem(f"shorter than data.min_seconds = {settings.min_seconds:g}", f"{seconds:.2f} s")
    return None


class LeftOut(BaseModel):
    """By reason: how many utterances were left out, and the names of the first."""

    counts: dict[str, int] = {}
    names: dict[str, list[str]] = {}
    unchecked: int = 0  # rows that were kept, though they may be copies of scored audio in another format

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if self.counts[reason] <= MOST_NAMED:
            self.names.setdefault(reason, []).append(name)

    def add_fault(self, fault: Fault) -> None:
        self.add(fault.kind or "", str(fault))

    def add_problem(self, utterance: Utterance, problem: Problem) -> None:
        detail = ", ".join(filter(None, [f"key {utterance.key}", problem.detail]))
        self.add(problem.reason, f"{utterance.place} ({detail})")

    def add_rows(self, reason: str, rows: Rows, found: Numbers, detail: Callable[[int], str]) -> None:
        """Only those that get a name are read."""
        count = self.counts.get(reason, 0) + len(found)
        for row in found[:MOST_NAMED].tolist():
            self.add_problem(rows[row], Problem(reason, detail(row)))
        if count:
            self.counts[reason] = count

    def lines(self) -> list[str]:
        return [f"{count:,} {reason}, such as {self.names[reason][0]}" for reason, count in self.counts.items()]

    def refuse_too_many(self, kept: int, limit: float | str) -> None:
        """Rows that are scored do not count: they are in use, and it is common to list them twice."""
        count = sum(number for reason, number in self.counts.items() if reason != SCORED)
        if not kept:
            message = "\n  ".join(["No training utterance is left, so an epoch would be empty:", *self.lines()])
            if SCORED in self.counts:
                message += "\nUse data.hold_out, or set data.allow_overlap = true to train on what is scored."
            raise UserError(message)
        share = _USUAL_SHARE if isinstance(limit, str) else limit
        if count > max(share * (count + kept), _HANDFUL * isinstance(limit, str)):
            first = f"{count:,} of {count + kept:,} utterances would be left out, which is over {share:.0%}:"
            allowing = min(np.ceil(100 * count / (count + kept)) / 100, 1)
            hint = f"`accel-asr check` names them all. To go on without them, set data.max_left_out = {allowing:g}."
            raise UserError("\n  ".join([first, *self.lines()]) + f"\n{hint}")


@dataclass(frozen=True)
class Selection:
    train: Corpus
    rows: Rows  # its utterances
    held: Rows  # for validation
    left_out: LeftOut
    digest: str = ""

    @classmethod
    def before_model_checks(cls, everything: Rows, scored: Rows, settings: DataSection) -> "Selection":
        """`scored` holds the validation and test sets."""
        left_out = LeftOut()
        for fault, _ in (one for index in everything.indexes for one in index.faults()):
            left_out.add_fault(fault)
        rows, held = everything, everything.take(np.zeros(0, np.uint32))
        if not settings.allow_overlap:
            rows = _apart_from(rows, scored, left_out)
        rows = _without(rows, rows.column("flags") & Flag.EMPTY_OVER_SPEECH > 0, EMPTY_OVER_SPEECH, left_out)
        rows = _without(rows, rows.column("flags") & Flag.CUES_SKIP_SPEECH > 0, CUES_SKIP_SPEECH, left_out)
        if settings.hold_out and len(rows):
            is_held = held_out(rows, settings.hold_out, settings.hold_out_by)
            rows, held = rows.take(_numbers(~is_held)), rows.take(_numbers(is_held))
            if not settings.allow_overlap:
                rows = _apart_from(rows, held, left_out)
        rows = _without(rows, rows.all_zeros, ALL_ZEROS, left_out)
        seconds, keep = rows.column("seconds"), np.ones(len(rows), bool)
        for outside in (seconds > settings.max_seconds, seconds < settings.min_seconds):
            found = np.flatnonzero(keep & outside)
            if len(found) and (problem := length_problem(settings, seconds[found[0]])):
                left_out.add_rows(problem.reason, rows, found, lambda row: f"{seconds[row]:.2f} s")
            keep &= ~outside
        rows = rows.take(_numbers(keep))
        return cls(Corpus.of(rows), rows, held, left_out)

    def filtered_by_model(self, judge: Judge, scratch: Path) -> "Selection":
        """Without the utterances that have a problem. The same pass gathers the digest, as `Corpus.digest` has it."""
        keep, left_out = np.ones(len(self.rows), bool), self.left_out.model_copy(deep=True)
        parts = parallel_map(partial(_judge_part, self.train, judge), chunk_ranges(len(self.rows), PART_ROWS))
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(scratch)) as spool, closing(parts):
            for problems, content in parts:
                spool.write(content)
                for row, problem in problems.items():
                    keep[row] = False
                    left_out.add_problem(self.rows[row], problem)
            rows = self.rows if keep.all() else self.rows.take(_numbers(keep))
            train = Corpus.of(rows)
            digest = hashlib.sha256(np.ascontiguousarray(train.seconds, "<f8").data)
            spool.seek(0)
            for block in iter(partial(spool.read, 1 << 20), b""):
                digest.update(block)
        return Selection(train, rows, self.held, left_out, digest.hexdigest())

    def save(self, folder: Path) -> None:
        assert self.rows.numbers is not None and self.held.numbers is not None
        with disk.new_folder(folder, replace=True) as new:
            self.rows.numbers.astype("<u4", copy=False).tofile(new / "rows.bin")
            self.held.numbers.astype("<u4", copy=False).tofile(new / "held.bin")
            self.train.seconds.astype("<f8", copy=False).tofile(new / "seconds.bin")
            checksums = [checksum(new / name) for name in _FILES]
            (new / "about.json").write_text(json.dumps([self.digest, checksums, self.left_out.model_dump()]))

    @classmethod
    def load(cls, folder: Path, everything: Rows) -> "Selection | None":
        """None if it was never saved, or is damaged."""
        try:
            digest, checksums, left_out = json.loads((folder / "about.json").read_bytes())
            if checksums != [checksum(folder / name) for name in _FILES]:
                return None
            rows, held = (everything.take(mapped(folder / name, "<u4")) for name in ("rows.bin", "held.bin"))
            return cls(Corpus(rows, mapped(folder / "seconds.bin", "<f8")), rows, held, LeftOut(**left_out), digest)
        except (OSError, ValueError):
            return None


def _without(
    rows: Rows, mask: np.ndarray, reason: str, left_out: LeftOut, detail: Callable[[int], str] = lambda row: ""
) -> Rows:
    left_out.add_rows(reason, rows, np.flatnonzero(mask), detail)
    return rows.take(_numbers(~mask)) if mask.any() else rows


def _apart_from(rows: Rows, scored: Rows, left_out: LeftOut) -> Rows:
    if not len(scored):
        return rows
    shared = overlap.shared_audio(rows, scored)
    left_out.unchecked += shared.unchecked
    twins = shared.twins
    return _without(rows, twins != overlap.NONE, SCORED, left_out, lambda row: f"as {scored[twins.item(row)].place}")


def _numbers(mask: np.ndarray) -> Numbers:
    return np.flatnonzero(mask).astype(np.uint32)


def _judge_part(corpus: Corpus, judge: Judge, rows: range) -> tuple[dict[int, Problem], bytes]:
    problems, kept = {}, []
    for row, seconds in zip(rows, corpus.seconds[rows.start : rows.stop].tolist(), strict=True):
        if problem := judge(utterance := corpus.utterances[row], seconds):
            problems[row] = problem
        else:
            kept.append(digested(utterance))
    return problems, b"".join(kept)

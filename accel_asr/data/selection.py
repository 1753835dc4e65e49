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

from accel_asr import disk
from accel_asr.data.corpus import Corpus, Numbers, Rows, digested
from accel_asr.data.formats.reading import PART_ROWS
from accel_asr.data.holdout import held_out
from accel_asr.data.index import mapped
from accel_asr.data.manifest import Fault, Utterance
from accel_asr.data.parallel import in_parallel, stretches
from accel_asr.errors import UserError
from accel_asr.job import DataSection

MOST_NAMED = 10_000  # for each reason

_USUAL_SHARE, _HANDFUL = 0.2, 5
_SPOOLED_BYTES = 1 << 26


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

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if self.counts[reason] <= MOST_NAMED:
            self.names.setdefault(reason, []).append(name)

    def add_fault(self, fault: Fault) -> None:
        self.add(fault.kind or "", str(fault))

    def add_problem(self, utterance: Utterance, problem: Problem) -> None:
        detail = ", ".join(filter(None, [f"key {utterance.key}", problem.detail]))
        self.add(problem.reason, f"{utterance.place} ({detail})")

    def lines(self) -> list[str]:
        return [f"{count:,} {reason}, such as {self.names[reason][0]}" for reason, count in self.counts.items()]

    def refuse_too_many(self, kept: int, limit: float | str) -> None:
        count = sum(self.counts.values())
        if not kept:
            raise UserError("\n  ".join(["No training utterance is left, so an epoch would be empty:", *self.lines()]))
        share = _USUAL_SHARE if isinstance(limit, str) else limit
        if count > max(share * (count + kept), _HANDFUL * isinstance(limit, str)):
            first = f"{count:,} of {count + kept:,} utterances would be left out, which is over {share:.0%}:"
            allowing = min(np.ceil(100 * count / (count + kept)) / 100, 1)
            way_out = f"`accel-asr check` names them all. To go on without them, set data.max_left_out = {allowing:g}."
            raise UserError("\n  ".join([first, *self.lines()]) + f"\n{way_out}")


@dataclass(frozen=True)
class Selection:
    train: Corpus
    rows: Rows  # its utterances
    held: Rows  # for validation
    left_out: LeftOut
    digest: str = ""

    @classmethod
    def by_length(cls, everything: Rows, settings: DataSection) -> "Selection":
        """What can be told without a model."""
        left_out, seconds, held = LeftOut(), everything.column("seconds"), np.zeros(len(everything), bool)
        for fault, _ in (one for index in everything.indexes for one in index.faults()):
            left_out.add_fault(fault)
        if settings.hold_out:
            held = held_out(everything, settings.hold_out, settings.hold_out_by)
        keep = ~held
        for outside in (seconds > settings.max_seconds, seconds < settings.min_seconds):
            found = np.flatnonzero(keep & outside)
            for count, row in enumerate(found[:MOST_NAMED].tolist(), 1):
                if problem := length_problem(settings, seconds[row]):
                    left_out.add_problem(everything[row], problem)
                    left_out.counts[problem.reason] = len(found) if count == MOST_NAMED else count
            keep &= ~outside
        rows = everything.take(_numbers(keep))
        return cls(Corpus.of(rows), rows, everything.take(_numbers(held)), left_out)

    def judged(self, judge: Judge, scratch: Path) -> "Selection":
        """Without the utterances that have a problem. The same pass gathers the digest, as `Corpus.digest` has it."""
        keep, left_out = np.ones(len(self.rows), bool), self.left_out.model_copy(deep=True)
        parts = in_parallel(partial(_judge_part, self.train, judge), stretches(len(self.rows), PART_ROWS))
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
            sizes = [len(self.rows), len(self.held)]
            (new / "about.json").write_text(json.dumps([self.digest, sizes, self.left_out.model_dump()]))

    @classmethod
    def load(cls, folder: Path, everything: Rows) -> "Selection | None":
        try:
            digest, sizes, left_out = json.loads((folder / "about.json").read_bytes())
            rows, held = (everything.take(mapped(folder / name, "<u4")) for name in ("rows.bin", "held.bin"))
            seconds = mapped(folder / "seconds.bin", "<f8")
        except (OSError, ValueError):
            return None
        is_whole = sizes == [len(rows), len(held)] and len(seconds) == len(rows)
        return cls(Corpus(rows, seconds), rows, held, LeftOut(**left_out), digest) if is_whole else None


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

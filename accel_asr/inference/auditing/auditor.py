"""Audits all rows of some manifests, and writes the ranking, the clean manifest and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accel_asr.data import writing
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.engine.ranks import Ranks
from accel_asr.inference import cutting
from accel_asr.inference.auditing.evidence import decode_without_text, gather_evidence
from accel_asr.inference.auditing.suspicion import Verdict, judge
from accel_asr.inference.recognizer import Recognizer
from accel_asr.reporting.audit_page import MAX_SHOWN_SUSPECTS, Suspect, render_audit_page
from accel_asr.run_dir import outputs
from accel_asr.utils.terminal import Progress

RANKED_FILE = "ranked.jsonl"
CLEAN_FILE = "clean.jsonl"
PAGE_FILE = "audit.html"

_AUDIO_FOLDER = "audio"  # for audio that has no file of its own
_UNREADABLE = Verdict("audio that cannot be read", 1.0)
_GROUP_SECONDS = 4 * 3600.0  # of audio, whose words are in memory together


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found, and the files that it wrote."""

    rows: int
    suspects: int
    reasons: dict[str, int]  # the number of suspects with each reason, the commonest first
    ranked: Path
    clean: Path
    page: Path


class _Finding(NamedTuple):
    verdict: Verdict
    hypothesis: str


def audit_transcripts(
    model: str, data: Sequence[Path], output: Path, overrides: Sequence[str], base: Path | None, ranks: Ranks
) -> AuditResult:
    """Does the work of `accel-asr audit`. All ranks call this together."""
    folder = outputs.claim_folder_of_type(output, "audit", "Give another folder with -o.")
    outputs.refuse_inputs(folder, data)
    recognizer = Recognizer.load(model, overrides, base, ranks, "audit")
    rows = recognizer.open_rows(data)
    corpus = Corpus.of(rows)
    findings = []
    progress = recognizer.progress("Auditing", float(corpus.seconds.sum())).announce()
    for group in cutting.group_rows(corpus, _GROUP_SECONDS):
        part = Corpus(corpus.utterances[group.start : group.stop], corpus.seconds[group.start : group.stop])
        findings += _audit_group(recognizer, part, progress)
    return ranks.on_main(lambda: _write_results(folder, rows, findings, recognizer.name))


def _audit_group(recognizer: Recognizer, corpus: Corpus, progress: Progress) -> list[_Finding]:
    decoded = decode_without_text(recognizer, corpus, progress)
    verdicts = dict.fromkeys(decoded.unreadable, _UNREADABLE)
    verdicts |= {row: judge(evidence) for row, evidence in gather_evidence(recognizer, corpus, decoded).items()}
    return [_Finding(verdicts.get(row, Verdict("", 0.0)), decoded.transcripts[row].text) for row in range(len(corpus))]


# ---- The three files


class _RankedRow(NamedTuple):
    utterance: Utterance
    seconds: float
    verdict: Verdict
    hypothesis: str


def _write_results(output: outputs.OutputPath, rows: Rows, findings: Sequence[_Finding], model: str) -> AuditResult:
    reasons: Counter[str] = Counter()
    suspects: list[Suspect] = []
    row_count = 0
    with output.write_folder() as folder:
        with (folder / RANKED_FILE).open("wb") as file:
            for utterance, seconds, verdict, hypothesis in _rank(rows, findings):
                file.write(writing.format_json_line(_to_fields(utterance, verdict, hypothesis)))
                row_count += 1
                if verdict.is_suspect:
                    reasons[verdict.reason] += 1
                    if len(suspects) < MAX_SHOWN_SUSPECTS:
                        suspects.append(Suspect(utterance, seconds, verdict.reason, hypothesis))

        def open_audio_folder() -> Path:
            (folder / _AUDIO_FOLDER).mkdir()
            return folder / _AUDIO_FOLDER

        copies = writing.AudioCopies(output.path / _AUDIO_FOLDER, open_audio_folder)
        clean_rows = rows.take(np.flatnonzero([not finding.verdict.is_suspect for finding in findings]))
        with (folder / CLEAN_FILE).open("wb") as file:
            file.writelines(writing.format_manifest_lines(clean_rows, copies, only_ascii=False))
        (folder / PAGE_FILE).write_bytes(render_audit_page(model, suspects, reasons.total(), row_count))
    files = (output.user_path / name for name in (RANKED_FILE, CLEAN_FILE, PAGE_FILE))
    return AuditResult(row_count, reasons.total(), dict(reasons.most_common()), *files)


def _rank(rows: Rows, findings: Sequence[_Finding]) -> Iterator[_RankedRow]:
    """Yields all rows, the most suspect first. The lines of the manifests that gave no row come before them."""
    for index in rows.indexes:
        for fault, utterance in index.faults():
            yield _RankedRow(utterance or _stand_in_for(fault), 0.0, _verdict_on(fault), "")
    seconds = rows.column("seconds")
    for row in sorted(range(len(rows)), key=lambda row: -findings[row].verdict.score):
        yield _RankedRow(rows[row], float(seconds[row]), *findings[row])


def _stand_in_for(fault: Fault) -> Utterance:
    name = fault.file.name if fault.file else ""
    return Utterance(key=name, source=name, manifest=fault.file, line=fault.line)


def _verdict_on(fault: Fault) -> Verdict:
    return Verdict((fault.kind or "").removeprefix("with "), 1.0)  # a kind is a phrase such as "with missing audio"


def _to_fields(utterance: Utterance, verdict: Verdict, hypothesis: str) -> writing.Fields:
    # A row from a folder has no line. Its audio file then says more than the folder's name.
    has_manifest_file = utterance.manifest is not None and not utterance.manifest.is_dir()
    return {
        "key": utterance.key,
        "file": str(utterance.manifest if has_manifest_file else utterance.path),
        "line": utterance.line,
        "suspect": verdict.is_suspect,
        "reason": verdict.reason,
        "score": round(verdict.score, 4),
        "reference": utterance.target,
        "hypothesis": hypothesis,
    }

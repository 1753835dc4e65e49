"""Runs the model on some rows, and gathers what speaks for and against their transcripts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from accel_asr.data.audio import vad
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.cues import CUES, PREVIOUS_CUES
from accel_asr.data.utterance import Utterance
from accel_asr.inference.auditing.comparison import Comparison
from accel_asr.inference.batch_decoding import Task, can_align
from accel_asr.inference.evaluator import EvaluationResult
from accel_asr.inference.recognizer import Recognizer
from accel_asr.models.transcript import Transcript
from accel_asr.utils.terminal import Progress


class Evidence(NamedTuple):
    """All that is known about a row whose hypothesis differs from its reference."""

    comparison: Comparison
    speech: Sequence[vad.TimeRange]  # what the voice activity detector found
    aligned: Transcript | None  # the model's forced alignment of the reference, if it has made one


def decode_without_text(recognizer: Recognizer, corpus: Corpus, progress: Progress) -> EvaluationResult:
    """Transcribes the rows. Their own text is hidden, since it could affect a prompt or be refused by the model."""
    without_text = Corpus([_with_text(utterance, "") for utterance in corpus.utterances], corpus.seconds)
    return recognizer.run(without_text, Task.DECODE_WITH_WORDS, progress)


def gather_evidence(recognizer: Recognizer, corpus: Corpus, decoded: EvaluationResult) -> dict[int, Evidence]:
    """Returns the evidence on each readable row for which the model heard other words than its transcript has."""
    comparisons = recognizer.ranks.share_work(
        lambda rows: [
            Comparison.of(corpus.utterances[row].target, decoded.transcripts[row], decoded.languages[row])
            for row in rows
        ],
        range(len(corpus)),
    )
    disputed = [row for row in range(len(corpus)) if row not in decoded.unreadable and not comparisons[row].agrees]
    clips = [(corpus.utterances[row], float(corpus.seconds[row])) for row in disputed]
    detections = recognizer.ranks.share_work(vad.find_speech_in_clips, clips)
    aligned = _align_references(recognizer, corpus, {row: comparisons[row] for row in disputed})
    return {
        row: Evidence(comparisons[row], detection.speech, aligned.get(row))
        for row, detection in zip(disputed, detections, strict=True)
    }


def _with_text(utterance: Utterance, text: str) -> Utterance:
    extra = {name: value for name, value in utterance.extra.items() if name not in (CUES, PREVIOUS_CUES)}
    return replace(utterance, target=text, extra=extra)


def _align_references(
    recognizer: Recognizer, corpus: Corpus, comparisons: dict[int, Comparison]
) -> dict[int, Transcript]:
    """Returns the model's times and scores for the references of these rows, as far as it can give them."""
    family = recognizer.evaluator.family
    if not can_align(family):
        return {}
    max_seconds, _ = recognizer.evaluator.length_limits()
    utterances = {}
    for row, comparison in comparisons.items():
        utterance = _with_text(corpus.utterances[row], comparison.reference_in_models_style())
        seconds = float(corpus.seconds[row])
        if utterance.target and seconds <= max_seconds:
            problem = family.problem(utterance, seconds)
            if problem is None or problem.has_loss:
                utterances[row] = utterance
    if not utterances:
        return {}
    to_align = Corpus(list(utterances.values()), corpus.seconds[list(utterances)])
    progress = recognizer.progress("Rechecking", float(to_align.seconds.sum())).announce()
    return dict(zip(utterances, recognizer.run(to_align, Task.ALIGN, progress).transcripts, strict=True))

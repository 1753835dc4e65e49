"""Aligns all recordings of some manifests, and writes their segments as a new manifest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accel_asr.data.audio import vad
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.inference import cutting
from accel_asr.inference.aligning.segments import Cutting, cut_recording
from accel_asr.inference.batch_decoding import Task
from accel_asr.inference.heard import Heard
from accel_asr.inference.matching.words import SpelledText
from accel_asr.inference.recognizer import Recognizer
from accel_asr.models.transcript import Transcript
from accel_asr.run_dir.segment_manifest import SegmentManifest

_GROUP_SECONDS = 4 * 3600.0  # of audio, whose words are in memory together


@dataclass(frozen=True)
class Stretch:
    """A part of a recording that is in no utterance. The times are seconds from the start of the audio file."""

    recording: str
    start: float
    end: float
    text: str  # the part of the transcript that was left out
    heard: str  # what the model heard in the speech that was left out


@dataclass(frozen=True)
class AlignResult:
    """What `align` wrote, and what it left out."""

    manifest: Path
    utterances: int
    seconds: float  # of audio in those utterances
    words: int  # in the transcripts
    kept_words: int
    left_out_speech_seconds: float
    left_out: list[Stretch]
    unusable: list[str]  # a message for each row that could not be read


class _DecodedRecording(NamedTuple):
    utterance: Utterance
    seconds: float
    language: str | None
    hypothesis: Transcript


def align_recordings(
    model: str, data: Sequence[Path], output: Path, overrides: Sequence[str], base: Path | None, ranks: Ranks
) -> AlignResult:
    """Does the work of `accel-asr align`. All ranks call this together."""
    manifest = SegmentManifest(output, "align", data)
    recognizer = Recognizer.load(model, overrides, base, ranks, "align", needs_words=True)
    rows = recognizer.open_rows(data)
    unusable = [str(fault) for index in rows.indexes for fault, _ in index.faults()]
    recordings = list(_cut_recordings(recognizer, Corpus.of(rows), unusable))
    if not recordings:
        raise UserError(unusable[0])
    index_folders = {index.folder for index in rows.indexes}
    ranks.on_main(lambda: manifest.write([(row, cut.segments) for row, cut in recordings], index_folders, {}))

    segments = [segment for _, cut in recordings for segment in cut.segments]
    left_out = [(row, part) for row, cut in recordings for part in cut.left_out]
    words = sum(cut.text_words for _, cut in recordings)
    return AlignResult(
        manifest=output,
        utterances=len(segments),
        seconds=round(sum(segment.end - segment.start for segment in segments), 3),
        words=words,
        kept_words=words - sum(part.text_words for _, part in left_out),
        left_out_speech_seconds=round(sum(part.speech_seconds for _, part in left_out), 3),
        left_out=[
            Stretch(row.name, round(part.start, 3), round(part.end, 3), part.text, part.heard) for row, part in left_out
        ],
        unusable=unusable,
    )


def _cut_recordings(recognizer: Recognizer, corpus: Corpus, unusable: list[str]) -> Iterator[tuple[Utterance, Cutting]]:
    """Yields each recording with its segments. For one that cannot be decoded, a message is added to `unusable`."""
    progress = recognizer.progress("Aligning", float(corpus.seconds.sum())).announce()
    cut_all = partial(_cut_all, max_seconds=cutting.max_utterance_seconds(recognizer))
    for group in cutting.group_rows(corpus, _GROUP_SECONDS):
        utterances = corpus.utterances[group.start : group.stop]
        seconds = corpus.seconds[group.start : group.stop]
        without_text = Corpus([replace(utterance, target="") for utterance in utterances], seconds)
        result = recognizer.run(without_text, Task.DECODE_WITH_WORDS, progress)
        recognizer.require_words(result.transcripts)
        unusable += result.failures
        decoded = [
            _DecodedRecording(utterance, float(seconds[row]), result.languages[row], result.transcripts[row])
            for row, utterance in enumerate(utterances)
            if row not in result.unreadable
        ]
        for recording, cut in zip(decoded, recognizer.ranks.share_work(cut_all, decoded), strict=True):
            yield recording.utterance, cut


def _cut_all(recordings: Sequence[_DecodedRecording], max_seconds: float) -> list[Cutting]:
    detections = vad.find_speech_in_clips([(recording.utterance, recording.seconds) for recording in recordings])
    cuttings = []
    for (utterance, seconds, language, hypothesis), detection in zip(recordings, detections, strict=True):
        start = utterance.offset or 0.0
        text = SpelledText.of(utterance.target, language)
        speech = cutting.bridge_short_pauses(detection.speech)
        # A text without words, such as SenseVoice's tags alone, has no times.
        heard = Heard.of(hypothesis if hypothesis.words else Transcript(""), language)
        cuttings.append(cut_recording(text, heard, speech, (start, start + seconds), max_seconds))
    return cuttings

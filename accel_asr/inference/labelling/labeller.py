"""Labels recordings: finds their speech, transcribes it, and writes what is fit to train on as a manifest."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel_asr.data.index.recordings import find_recordings, refuse_missing_audio
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import Stopped, UserError
from accel_asr.inference.labelling.clips import Clips
from accel_asr.inference.labelling.filters import Dropped, reason_to_drop
from accel_asr.inference.labelling.journal import journal_path
from accel_asr.inference.labelling.work import Work
from accel_asr.inference.recognizer import Recognizer
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.transcript import Transcript
from accel_asr.run_dir.segment_manifest import Segment, SegmentManifest
from accel_asr.utils.terminal import show_warning
from accel_asr.utils.text import format_count

DEFAULT_MIN_CONFIDENCE = 0.5


@dataclass(frozen=True)
class LabelResult:
    """What `label` wrote, and what it dropped."""

    manifest: Path
    utterances: int
    seconds: float  # of audio in those utterances
    min_confidence: float
    dropped_seconds: dict[str, float]  # for each value of `Dropped`
    unusable: list[str]  # a message for each file or row that could not be read


@dataclass(frozen=True)
class LabelRequest:
    """The arguments of `label`."""

    model: str
    audio: Sequence[Path]
    output: Path
    min_confidence: float | None  # None is the default, which a model without confidences may ignore
    overrides: Sequence[str]
    base: Path | None


def label_recordings(request: LabelRequest, ranks: Ranks) -> LabelResult:
    """Does the work of `accel-asr label`. All ranks call this together."""
    if request.min_confidence is not None and not 0 <= request.min_confidence <= 1:
        raise UserError(f"The minimum confidence must be from 0 to 1, not {request.min_confidence}.")
    manifest = SegmentManifest(request.output, "label", request.audio)
    refuse_missing_audio(request.audio)
    try:
        recognizer = Recognizer.load(request.model, request.overrides, request.base, ranks, "label")
        return _label(request, recognizer, manifest)
    except KeyboardInterrupt:
        raise Stopped("Labelling was stopped. Run the same command to continue.") from None


def _label(request: LabelRequest, recognizer: Recognizer, manifest: SegmentManifest) -> LabelResult:
    ranks = recognizer.ranks
    family = recognizer.evaluator.family
    if isinstance(family, BuiltinFamily) and not family.has_word_times:
        _report_lack_of_confidence(request, ranks)
    recordings = find_recordings(
        request.audio, partial(recognizer.open_index, needs_text=False), recognizer.ranks.on_main
    )
    if not recordings.readable:
        raise UserError(recordings.unusable[0])
    with_text = sum(bool(utterance.target) for utterance, _ in recordings.readable)
    if with_text and ranks.is_main:
        show_warning(f"The model's text replaces the transcripts of {format_count(with_text, 'row')}.")

    with ExitStack() as stack:
        work = Work(recognizer, recordings.readable, journal_path(request.output), stack)
        all_clips = work.find_clips()
        transcripts = work.transcribe(all_clips)
    if not isinstance(family, BuiltinFamily):  # for a family of the user's own, only its output can tell
        confidences = {transcript.confidence for row in transcripts for transcript in row if transcript}
        if confidences == {None}:
            _report_lack_of_confidence(request, ranks)

    min_confidence = DEFAULT_MIN_CONFIDENCE if request.min_confidence is None else request.min_confidence
    dropped_seconds = dict.fromkeys(Dropped, 0.0)
    labelled = [
        (utterance, _keep_good_clips(seconds, clips, row, min_confidence, dropped_seconds))
        for (utterance, seconds), clips, row in zip(recordings.readable, all_clips, transcripts, strict=True)
        if not clips.failure
    ]
    unusable = [*recordings.unusable, *(clips.failure for clips in all_clips if clips.failure), *work.failures]
    if not labelled:
        raise UserError(unusable[0])
    ranks.on_main(lambda: manifest.write(labelled, recordings.index_folders, {"labelled_by": recognizer.name}))

    segments = [segment for _, kept in labelled for segment in kept]
    return LabelResult(
        manifest=request.output,
        utterances=len(segments),
        seconds=round(sum(segment.end - segment.start for segment in segments), 3),
        min_confidence=min_confidence,
        dropped_seconds={reason.value: round(max(seconds, 0.0), 3) for reason, seconds in dropped_seconds.items()},
        unusable=unusable,
    )


def _report_lack_of_confidence(request: LabelRequest, ranks: Ranks) -> None:
    if request.min_confidence:
        raise UserError(f"{request.model} gives no confidence, so --min-confidence could not drop anything.")
    if ranks.is_main:
        show_warning(f"{request.model} gives no confidence, so no label is dropped for being unsure.")


def _keep_good_clips(
    seconds: float,
    clips: Clips,
    transcripts: Sequence[Transcript | None],
    min_confidence: float,
    dropped_seconds: dict[Dropped, float],
) -> list[Segment]:
    """Returns the segments of a recording that lasts `seconds`, and adds the rest of it to `dropped_seconds`."""
    dropped_seconds[Dropped.MUSIC] += clips.sound_seconds
    dropped_seconds[Dropped.SILENCE] += seconds - clips.sound_seconds - sum(end - start for start, end in clips.times)
    segments = []
    for (start, end), transcript in zip(clips.times, transcripts, strict=True):
        if transcript is None:
            continue
        if reason := reason_to_drop(transcript, end - start, min_confidence):
            dropped_seconds[reason] += end - start
        else:
            segments.append(Segment(start, end, transcript.text, transcript.confidence))
    return segments

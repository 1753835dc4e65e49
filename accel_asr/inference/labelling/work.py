"""The two slow steps of `label`. Each takes from the journal what an earlier command finished, and adds the rest."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from accel_asr.data.audio import sources
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.recordings import Recording
from accel_asr.data.utterance import Utterance
from accel_asr.inference import cutting
from accel_asr.inference.batch_decoding import Task
from accel_asr.inference.labelling.clips import ClipLimits, Clips, cut_out, find_clips
from accel_asr.inference.labelling.journal import Journal, make_key, open_journal
from accel_asr.inference.recognizer import Recognizer
from accel_asr.models.biasing.bias import file_stamps
from accel_asr.models.transcript import Transcript
from accel_asr.utils.terminal import show_progress
from accel_asr.utils.text import format_count

_GROUP_SECONDS = 1800.0  # of audio for each rank, which is searched for speech before the journal is written


class Work:
    """All ranks call each method together, and all get the whole result."""

    def __init__(self, recognizer: Recognizer, recordings: Sequence[Recording], path: Path, stack: ExitStack) -> None:
        """Opens the journal at `path`, which stays open and locked until `stack` is closed."""
        self._recordings = recordings
        self.failures: list[str] = []  # a message for each clip that could not be read
        self._recognizer = recognizer
        self._ranks = recognizer.ranks
        self._journal: Journal | None = None

        def open_and_read() -> dict[str, Any]:
            self._journal = stack.enter_context(open_journal(path))
            return self._journal.read()

        self._finished = self._ranks.on_main(open_and_read)
        whole_seconds, piece_seconds = recognizer.evaluator.length_limits()
        max_seconds = min(cutting.max_utterance_seconds(recognizer), whole_seconds)
        self._limits = ClipLimits(min(cutting.PREFERRED_SECONDS, piece_seconds, max_seconds), max_seconds)
        self._recording_keys = self._ranks.on_main(
            lambda: [make_key(_describe_audio(*recording), self._limits) for recording in recordings]
        )

    def _store(self, values: dict[str, Any]) -> None:
        def append() -> None:
            assert self._journal is not None
            self._journal.append(values)

        self._finished.update(values)
        self._ranks.on_main(append)

    def find_clips(self) -> list[Clips]:
        recordings = self._recordings
        keys = self._recording_keys
        pending = [row for row, key in enumerate(keys) if key not in self._finished]
        corpus = Corpus([recordings[row][0] for row in pending], np.array([recordings[row][1] for row in pending]))
        progress = self._recognizer.progress("Scanning", float(corpus.seconds.sum())).announce()
        failed: dict[str, Clips] = {}  # these are not stored, so that the next command tries them again
        for group in cutting.group_rows(corpus, _GROUP_SECONDS * self._ranks.world_size):
            rows = pending[group.start : group.stop]
            found = self._ranks.share_work(partial(find_clips, limits=self._limits), [recordings[row] for row in rows])
            by_key = {keys[row]: clips for row, clips in zip(rows, found, strict=True)}
            failed |= {key: clips for key, clips in by_key.items() if clips.failure}
            self._store({key: clips for key, clips in by_key.items() if not clips.failure})
            progress.advance(float(corpus.seconds[group.start : group.stop].sum()))
        return [failed.get(key) or Clips(*self._finished[key]) for key in keys]

    def transcribe(self, all_clips: Sequence[Clips]) -> list[list[Transcript | None]]:
        """Returns the transcript of each clip of each recording, or None for a clip that could not be read."""
        recordings = self._recordings
        model = self._ranks.on_main(lambda: _describe_model(self._recognizer))
        key_rows = [
            [make_key(recording_key, model, utterance.language, utterance.extra, *times) for times in clips.times]
            for recording_key, (utterance, _), clips in zip(self._recording_keys, recordings, all_clips, strict=True)
        ]
        utterances = [
            cut_out(utterance, times)
            for (utterance, _), clips in zip(recordings, all_clips, strict=True)
            for times in clips.times
        ]
        if utterances:
            self._decode(utterances, [key for keys in key_rows for key in keys])
        return [[self._read_transcript(key) for key in keys] for keys in key_rows]

    def _decode(self, utterances: Sequence[Utterance], keys: Sequence[str]) -> None:
        corpus = Corpus(utterances, np.array([utterance.duration for utterance in utterances]))
        finished_rows = {row for row, key in enumerate(keys) if key in self._finished}
        if finished_rows and self._ranks.is_main:
            show_progress(f"Continuing: {len(finished_rows):,} of {format_count(len(keys), 'clip')} are transcribed")
        pending_seconds = np.delete(corpus.seconds, list(finished_rows)).sum()
        progress = self._recognizer.progress("Transcribing", float(pending_seconds)).announce()
        evaluator = replace(self._recognizer.evaluator, task=Task.DECODE_WITH_WORDS)
        evaluator.family.check(corpus)  # raises if the model cannot take this data
        with closing(evaluator.stream(self._recognizer.model, corpus, finished_rows, progress)) as batches:
            for batch in batches:
                self.failures += batch.failures
                self._store({keys[row]: _to_entry(hypothesis) for row, hypothesis in batch.hypotheses.items()})

    def _read_transcript(self, key: str) -> Transcript | None:
        return Transcript(**self._finished[key]) if key in self._finished else None


def _to_entry(hypothesis: str | Transcript) -> dict[str, Any]:
    if isinstance(hypothesis, str):
        return {"text": hypothesis}
    confidence = None if hypothesis.confidence is None else float(hypothesis.confidence)
    return {"text": hypothesis.text, "confidence": confidence, "is_cut_off": hypothesis.is_cut_off}


def _describe_audio(utterance: Utterance, seconds: float) -> tuple[object, ...]:
    """Returns facts that change when the recording does."""
    place = (str(utterance.path.absolute()), utterance.span, utterance.offset, utterance.channel)
    return (*place, seconds, sources.compute_stamp(utterance))


def _describe_model(recognizer: Recognizer) -> str:
    """Returns a key that changes when the model or the way in which it decodes does."""
    evaluator = recognizer.evaluator
    folder = Path(recognizer.name)
    files = sorted(path for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    # The precision is left out, so that the work can go on on another device.
    decode = [evaluator.decode.model_dump(mode="json", exclude={"precision"}), file_stamps(evaluator.decode)]
    return make_key(recognizer.name, stamps, evaluator.family.bases, evaluator.family.options.model_dump(), decode)

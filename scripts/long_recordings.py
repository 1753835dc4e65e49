"""Fine-tunes whisper-tiny on long recordings with subtitles, and compares it with its base model in faster-whisper.

    python -m scripts.long_recordings [WINDOW]... [--keep FOLDER]

The recordings imitate telephone calls, and are joined from the short clips of the AN4 corpus. There is one run for each
WINDOW, which is a value of the job key `model.window`.
"""

import itertools
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import soundfile
import typer
from rapidfuzz.distance import Levenshtein

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.formats.subtitles import read_subtitles
from accel_asr.data.utterance import Utterance
from accel_asr.reporting.transcripts import Format, format_subtitles
from scripts import measuring

Scores = dict[str, float]

_AN4 = measuring.SHARED_DATA / "an4"
_BASE_MODEL = "openai/whisper-tiny"
# The most that a fine-tuned model may score on the test recording, as a share of the base model's score.
_MAX_SHARES_OF_BASE = {"wer": 1 / 4, "time_error": 1, "invented": 1}

_SAMPLE_RATE = 8000
_CHANNELS = 2
_CLIPS_PER_TRAINING_RECORDING = 55
_MAX_SCORED_SECONDS = 300  # of the validation recording, and of the test recording
_SCORED_SEEDS = {"valid": 100, "test": 101}
_SHORT_PAUSE_SECONDS = (0, 1.5)
_LONG_PAUSE_SECONDS = (12, 40)
_CLIPS_PER_LONG_PAUSE = 20
_NOISE_AMPLITUDE = 3e-4

# For finding the speech in a clip.
_FRAME_SECONDS = 0.02
_SPEECH_RANGE_DB = 25


class TimedText(NamedTuple):
    """A subtitle, or a segment that a model has written. The times are in seconds."""

    start: float
    end: float
    text: str

    def overlaps(self, other: "TimedText") -> bool:
        return self.start < other.end and other.start < self.end


def find_speech(wave: audio_io.Wave) -> tuple[float, float]:
    """Returns when speech starts and ends in a clip: from the first to the last frame within 25 dB of the loudest."""
    frame_samples = round(_FRAME_SECONDS * _SAMPLE_RATE)
    frames = wave[: len(wave) // frame_samples * frame_samples].reshape(-1, frame_samples)
    power = frames.var(1)
    loud_frames = np.flatnonzero(power > power.max() / 10 ** (_SPEECH_RANGE_DB / 10))
    return loud_frames[0] * _FRAME_SECONDS, (loud_frames[-1] + 1) * _FRAME_SECONDS


def write_recording(path: Path, clips: Sequence[Utterance], seed: int, max_seconds: float = np.inf) -> None:
    """Writes a stereo call, and an SRT file beside it. Each clip follows a random pause, on a random channel."""
    random = np.random.default_rng(seed)
    parts = []
    cues = []
    seconds = 0.0  # of the recording so far
    for number, clip in enumerate(clips):
        has_long_pause = number % _CLIPS_PER_LONG_PAUSE == _CLIPS_PER_LONG_PAUSE // 2
        shortest, longest = _LONG_PAUSE_SECONDS if has_long_pause else _SHORT_PAUSE_SECONDS
        pause = random.uniform(shortest, longest)
        wave = audio_io.load(clip, _SAMPLE_RATE)
        if seconds + pause + len(wave) / _SAMPLE_RATE > max_seconds:
            break
        pause_samples = round(pause * _SAMPLE_RATE)
        part = np.zeros((pause_samples + len(wave), _CHANNELS), np.float32)
        part[pause_samples:, random.integers(_CHANNELS)] = wave
        parts.append(part)
        clip_start = seconds + pause_samples / _SAMPLE_RATE
        speech_start, speech_end = find_speech(wave)
        cues.append(TimedText(clip_start + speech_start, clip_start + speech_end, clip.target))
        seconds += len(part) / _SAMPLE_RATE
    samples = np.concatenate(parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples + random.normal(0, _NOISE_AMPLITUDE, samples.shape), _SAMPLE_RATE)
    path.with_suffix(".srt").write_text(format_subtitles(cues, Format.SRT), encoding="utf-8")


def write_corpus(folder: Path) -> None:
    """Writes calls/ from every other training speaker, and scored/ with one validation and one test recording."""
    by_speaker = itertools.groupby(read_manifest(_AN4 / "fit.jsonl"), lambda utterance: utterance.speaker)
    speakers = [list(utterances) for _, utterances in by_speaker]
    clips = [clip for speaker in speakers[::2] for clip in speaker]
    for number, start in enumerate(range(0, len(clips), _CLIPS_PER_TRAINING_RECORDING)):
        recording_clips = clips[start : start + _CLIPS_PER_TRAINING_RECORDING]
        write_recording(folder / f"calls/{number}.wav", recording_clips, seed=number)
    for split, seed in _SCORED_SEEDS.items():
        clips = read_manifest(_AN4 / f"{split}.jsonl")
        shuffled = [clips[row] for row in np.random.default_rng(seed).permutation(len(clips))]
        write_recording(folder / f"scored/{split}.wav", shuffled, seed, _MAX_SCORED_SECONDS)


def _words_of(texts: Sequence[TimedText]) -> list[str]:
    return measuring.split_into_words(" ".join(timed.text for timed in texts))


def score_segments(segments: Sequence[TimedText], cues: Sequence[TimedText]) -> Scores:
    """Compares a model's segments with the true subtitles.

    `time_error` is the median error of a start or an end, in seconds. `invented` counts the words of segments that lie
    wholly within a pause.
    """
    reference = _words_of(cues)
    time_errors = []
    for segment in segments:
        # A time is compared with the nearest true one, so joining several cues into one segment costs nothing.
        time_errors.append(min(abs(segment.start - cue.start) for cue in cues))
        time_errors.append(min(abs(segment.end - cue.end) for cue in cues))
    in_pauses = [segment for segment in segments if not any(segment.overlaps(cue) for cue in cues)]
    return {
        "wer": 100 * Levenshtein.distance(reference, _words_of(segments)) / len(reference),
        "time_error": statistics.median(time_errors),
        "invented": len(_words_of(in_pauses)),
        "segments": len(segments),
        "cues": len(cues),
    }


def score_recording(export_folder: Path, recording: Path) -> Scores:
    """Transcribes the recording in faster-whisper, with its defaults but for the language, and scores the result."""
    segments, _info = measuring.load_in_faster_whisper(export_folder).transcribe(str(recording), "en")
    cues = read_subtitles(recording.with_suffix(".srt")).cues
    return score_segments(
        [TimedText(segment.start, segment.end, segment.text) for segment in segments],
        [TimedText(cue.start, cue.end, cue.text) for cue in cues],
    )


def export_and_score(folder: Path, name: str, run: measuring.Run | None) -> Scores:
    """Prints the scores of a run, or of the base model, on both scored recordings. Returns those on the test one."""
    export_folder = folder / f"{name}-ct2"
    measuring.run_command("export", run.path if run else _BASE_MODEL, "--format", "ctranslate2", "-o", export_folder)
    scores = {}
    for split in _SCORED_SEEDS:
        scores[split] = score_recording(export_folder, folder / f"scored/{split}.wav")
        if run:
            scores[split]["seconds"] = run.seconds
        print(name, split, json.dumps(scores[split]), flush=True)
    return scores["test"]


def main(
    windows: Annotated[list[str] | None, typer.Argument(help="Default: trimmed and full.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A new folder for the recordings and the runs.")] = None,
) -> None:
    """Prints each model's scores. The exit code is 1 if a fine-tuned model does not improve enough on the base."""
    has_missed = False
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        job = folder / "job.toml"
        write_corpus(folder)
        measuring.run_command("init", folder / "calls", "--pretrained", _BASE_MODEL, "-o", job)
        base_scores = export_and_score(folder, "base", run=None)
        for window in windows or ("trimmed", "full"):
            run = measuring.train(
                job, folder / window, f"model.window={window}", measuring.NO_BLEND, measuring.ONE_RATE
            )
            scores = export_and_score(folder, window, run)
            if any(scores[name] > share * base_scores[name] for name, share in _MAX_SHARES_OF_BASE.items()):
                has_missed = True
    if has_missed:
        raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)

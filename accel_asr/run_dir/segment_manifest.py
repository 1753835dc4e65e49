"""Writes the manifest of `align` or `label`, whose rows are segments of longer recordings."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from accel_asr.data import writing
from accel_asr.data.manifests import tree
from accel_asr.data.manifests.cues import CUES, PREVIOUS_CUES
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.run_dir import outputs

_HINT = "Give another name with -o."
# A file with one of these suffixes would not be read back as JSON Lines.
_MISLEADING_SUFFIXES = (".gz", ".toml", ".scp", *tree.SHARD_SUFFIXES, *tree.SUBTITLE_SUFFIXES, *tree.AUDIO_SUFFIXES)
# These fields describe a recording's whole text or length, and would be wrong for a segment.
_WHOLE_RECORDING_FIELDS = (CUES, PREVIOUS_CUES, "source_len", "target_len", "messages")
_TIME_DIGITS = 3
_CONFIDENCE_DIGITS = 3


class Segment(NamedTuple):
    """A stretch of a recording with its text. The times are seconds from the start of the audio file."""

    start: float
    end: float
    text: str
    confidence: float | None


def refuse_misleading_name(path: Path, hint: str) -> None:
    if path.suffix.lower() in _MISLEADING_SUFFIXES:
        raise UserError(f"{path} would hold JSON Lines, so its name should end with .jsonl. {hint}")


class SegmentManifest:
    """The claimed output. The constructor raises if it would overwrite a file of the user's, or an input."""

    def __init__(self, path: Path, command: str, inputs: Iterable[Path]) -> None:
        refuse_misleading_name(path, _HINT)
        self._output = outputs.claim_file(path, command, _HINT)
        self._audio_folder = path.with_name(f"{path.stem}-audio")
        self._command = command
        outputs.refuse_inputs(self._output, inputs)

    def write(
        self,
        recordings: Iterable[tuple[Utterance, list[Segment]]],
        index_folders: Collection[Path],
        common_fields: writing.Fields,
    ) -> None:
        """Writes each recording's segments. Audio that has no file of its own is copied into a folder beside them."""
        with ExitStack() as stack:

            def open_audio_folder() -> Path:
                return stack.enter_context(
                    outputs.claim_folder_of_type(self._audio_folder, self._command).write_folder()
                )

            copies = writing.AudioCopies(self._audio_folder.resolve(), open_audio_folder)
            lines = []
            for utterance, segment in _to_utterances(recordings):
                fields = writing.to_fields(utterance, utterance.duration or 0.0, copies, index_folders)
                confidence = None if segment.confidence is None else round(segment.confidence, _CONFIDENCE_DIGITS)
                lines.append(writing.format_json_line(fields | {"confidence": confidence} | common_fields))
        self._output.write(b"".join(lines))


def _to_utterances(recordings: Iterable[tuple[Utterance, list[Segment]]]) -> Iterator[tuple[Utterance, Segment]]:
    """Yields an utterance for each segment, with a key such as "talk-0007". Recordings of one name are numbered on."""
    counts: Counter[str] = Counter()
    for recording, segments in recordings:
        name = recording.key if recording.has_own_key else Path(recording.name).stem
        extra = {field: value for field, value in recording.extra.items() if field not in _WHOLE_RECORDING_FIELDS}
        for segment in segments:
            counts[name] += 1
            offset = round(segment.start, _TIME_DIGITS)
            utterance = replace(
                recording,
                key=f"{name}-{counts[name]:04}",
                target=segment.text,
                offset=offset,
                duration=round(segment.end - offset, _TIME_DIGITS),
                extra=extra,
            )
            yield utterance, segment

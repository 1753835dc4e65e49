"""Writes the manifests of `check --clean`, which hold only the rows that have no problem.

Each set gets a manifest of its own, so that no validation or test row ends up in the training data.
A "usable" row is one that a run would use. It may still have a fault, such as repeating the audio of another row.
"""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from accel_asr.cli.check.row_faults import RowChecker
from accel_asr.cli.check.subject import CheckSubject
from accel_asr.data import writing
from accel_asr.data.checks.audio import find_repeated_audio
from accel_asr.data.index.rows import Rows
from accel_asr.errors import UserError
from accel_asr.run_dir import outputs
from accel_asr.run_dir.segment_manifest import refuse_misleading_name
from accel_asr.utils.text import format_count

_HINT = "Give another name with --clean."


class CleanManifests:
    """The files that `--clean` writes.

    The constructor raises if one of them would overwrite a file of the user's, so the refusal comes before the work.

    For `--clean clean.jsonl`, that file gets the training rows, and the other sets go beside it, as in
    clean-valid.jsonl. Audio that has no file of its own, such as a shell command's output, is copied to clean-audio/.
    """

    def __init__(self, path: Path, subject: CheckSubject) -> None:
        self._settings = subject.job.data
        self._audio_folder = path.with_name(f"{path.stem}-audio")
        self._outputs = {"train": outputs.claim_file(path, hint=_HINT)}
        refuse_misleading_name(path, _HINT)

        held_out_sets = ["valid"] if self._settings.hold_out else []
        for name in [*held_out_sets, *subject.scored_manifests]:
            stem = path.stem + "-" + re.sub(r"\W+", "-", name)  # "test noisy" gives clean-test-noisy
            self._outputs[name] = outputs.claim_file(path.with_stem(stem), hint=_HINT)

        inputs = {manifest.resolve() for manifest in subject.all_manifests}
        for output in self._outputs.values():
            # `claim_file` has already refused most inputs, but it takes an empty or a missing file for a free path.
            if output.path in inputs:
                raise UserError(f"{output.user_path} is one of the manifests to check. {_HINT}")

    def write(self, usable_sets: Mapping[str, Rows]) -> list[str]:
        """Writes each set's usable rows, except any that `check` would report again. Returns notes for the user."""
        clean_sets = {name: _without_faults(rows) for name, rows in usable_sets.items()}
        notes = self._write_files(clean_sets)
        dropped = sum(len(usable_sets[name]) - len(rows) for name, rows in clean_sets.items())
        if dropped:
            notes.append(
                f"Not written: {format_count(dropped, 'utterance')} with a problem, which a run would still use."
            )
        if self._settings.hold_out:
            notes.append("The held-out rows have their own file. Give it as data.valid, in place of hold_out.")
        return notes

    def _write_files(self, sets: Mapping[str, Rows]) -> list[str]:
        """Writes a manifest for each set that has rows, and the audio that must be copied. Returns a note on each."""
        # The user may read the new manifests with the job's old `data.encoding`. If that is not UTF-8, they are written
        # as ASCII with JSON escapes, which reads the same in most encodings.
        only_ascii = self._settings.encoding != "utf-8"
        with ExitStack() as stack:

            def open_audio_folder() -> Path:
                return stack.enter_context(outputs.claim_folder(self._audio_folder, hint=_HINT).write_folder())

            # The audio folder is opened only when the first copy is made, so it is not created if none is needed.
            copies = writing.AudioCopies(self._audio_folder.resolve(), open_audio_folder)
            contents = {
                name: b"".join(writing.format_manifest_lines(rows, copies, only_ascii)) for name, rows in sets.items()
            }

        notes = []
        for name, output in self._outputs.items():
            of_set = f" of {name}" if len(self._outputs) > 1 else ""
            if contents.get(name):
                output.write(contents[name])
                notes.append(f"Wrote {format_count(len(sets[name]), 'utterance')}{of_set} to {output.user_path}.")
            else:
                notes.append(f"No row{of_set} is usable, so {output.user_path} was not written.")
        if len(copies):
            notes.append(f"Copied audio that had no file of its own to {self._audio_folder}.")
        return notes


def _without_faults(rows: Rows) -> Rows:
    """Drops the rows that a run would use although `check` reports them, so a clean manifest passes its own check."""
    keep = np.ones(len(rows), bool)
    for row_fault in RowChecker().find_faults(rows):
        # The one fault that keeps its row is a wrong "duration", since the new manifest gets the measured length.
        if row_fault.is_left_out:
            keep[row_fault.row] = False
    return _without_repetitions(rows.take(np.flatnonzero(keep)))


def _without_repetitions(rows: Rows) -> Rows:
    """Of several rows with the same audio, keeps the first if their transcripts agree, and none if they differ."""
    originals = dict(find_repeated_audio(rows))  # maps the position of each repeat to the earlier utterance
    # Where the same audio has several transcripts, the first is no likelier to be right than the others.
    conflicting = [row for row, original in originals.items() if rows[row].target != original.target]
    audio_ids = rows.column("audio")  # a hash of each row's file, offset and channel
    keep = ~np.isin(audio_ids, audio_ids[conflicting])
    keep[list(originals)] = False
    return rows.take(np.flatnonzero(keep))

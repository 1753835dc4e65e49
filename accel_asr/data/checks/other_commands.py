"""Points to `align`, `label` or `audit` when the data is of the sort that one of them is for.

`init` and `check` print these notes. A row is one utterance of a manifest.
"""

import shlex
from collections.abc import Iterator

import numpy as np

from accel_asr.data.checks.text import has_too_much_text, observe_text
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.data.utterance import NO_TEXT
from accel_asr.job import DataSection
from accel_asr.utils.text import format_count

_LONG_SECONDS = 30.0  # the most that Whisper takes, and the default of `data.max_seconds`
_SAMPLED_ROWS = 10_000


def suggest_commands(rows: Rows, settings: DataSection) -> Iterator[str]:
    """Yields a note for each command that would help with these rows. They are those of `data.train`."""
    path = shlex.join(str(manifest.path) for manifest in settings.corpora)
    seconds = rows.column("seconds")
    is_long = (seconds > _LONG_SECONDS) & ~rows.has_flag(Flag.EMPTY)
    if count := int(is_long.sum()):
        yield (
            f"{format_count(count, 'recording')} of over {_LONG_SECONDS:g} s can be cut into utterances by the "
            f"transcript: accel-asr align MODEL {path} -o aligned.jsonl"
        )

    count = int(rows.has_flag(Flag.EMPTY_OVER_SPEECH).sum())
    count += sum(fault.kind == NO_TEXT for index in rows.indexes for fault, _ in index.faults())
    if count:
        yield (
            f"{format_count(count, 'recording')} without a transcript can be labelled by a model: "
            "accel-asr label MODEL AUDIO... -o labelled.jsonl"
        )

    if _has_misfit_text(rows.take(np.flatnonzero(~is_long))):
        yield (
            "Some transcripts are far too long or too short for their audio, so others may be wrong too. "
            f"A model can find them: accel-asr audit MODEL {path} -o audit"
        )


def _has_misfit_text(rows: Rows) -> bool:
    """Looks at an even sample of the rows, since a wrong transcript that shows in its length is seldom the only one."""
    sample = Corpus.of(rows.take(np.arange(0, len(rows), len(rows) // _SAMPLED_ROWS + 1)))
    if any(has_too_much_text(utterance.target, seconds) for utterance, seconds in sample):
        return True
    return len(sample) > 0 and observe_text(sample, "utf-8").short_transcripts.count > 0

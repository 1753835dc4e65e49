"""Analyses the errors in one set's hypotheses for the HTML report: the commonest confusions and the worst utterances.

A "pair" is one position in the alignment of a reference with its hypothesis: the operation ("equal", "replace",
"delete" or "insert"), the reference's unit and the hypothesis's unit. A unit is a word, or a character in a script
without spaces, and is empty on the side that lacks it. Examples are ("replace", "two", "too") and ("delete", "a", "").
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from accel_asr.data.utterance import Utterance
from accel_asr.reporting.pages import MAX_AUDIO_SECONDS, encode_mp3
from accel_asr.run_dir.hypotheses import Hypothesis
from accel_asr.scoring.alignment import AlignmentStep, align
from accel_asr.utils.text import format_count

_MAX_WORST_UTTERANCES = 20
_MAX_CONFUSIONS = 10  # in each table
_MAX_SHOWN_PAIRS = 400  # of a long utterance, only the start is shown

# By operation: what one such error is called, and the heading of the table of the commonest ones.
_ERROR_NOUNS = {"replace": "substitution", "delete": "deletion", "insert": "insertion"}
_CONFUSION_HEADINGS = {"replace": "Substituted", "delete": "Deleted", "insert": "Inserted"}

# Takes the keys (IDs) of some utterances, and looks those up in the set's manifest, which says where their audio is.
FindUtterances = Callable[[Collection[str]], Sequence[Utterance]]


@dataclass(frozen=True)
class WorstUtterance:
    """One of the utterances with the most errors, as the report shows it."""

    key: str
    errors: str  # such as "3 errors"
    pairs: list[AlignmentStep]
    audio: str  # an MP3 in base64, or empty
    note: str


@dataclass(frozen=True)
class ErrorAnalysis:
    """What the report shows about the errors on one set."""

    summary: str
    confusions: dict[str, list[tuple[str, int]]]  # by table heading: each confusion and its count
    worst: list[WorstUtterance]


@dataclass(frozen=True)
class _AlignedRow:
    row: Hypothesis
    pairs: list[AlignmentStep]

    @property
    def error_count(self) -> int:
        return sum(operation != "equal" for operation, _, _ in self.pairs)


def analyse_errors(
    rows: Sequence[Hypothesis], normalizer: str, find_utterances: FindUtterances | None
) -> ErrorAnalysis:
    """Aligns each hypothesis with its reference and sums up the errors. Without `find_utterances` there is no audio."""
    aligned_rows = [_AlignedRow(row, align(row.reference, row.hypothesis, normalizer, row.language)) for row in rows]
    pair_counts = Counter(pair for aligned in aligned_rows for pair in aligned.pairs)
    operation_counts = Counter[str](operation for operation, _, _ in pair_counts.elements())
    wrong_rows = [aligned for aligned in aligned_rows if aligned.error_count]
    # The most errors come first. Of two utterances with equally many, the shorter one is the worse.
    wrong_rows.sort(key=lambda aligned: (-aligned.error_count, len(aligned.pairs)))

    totals = ", ".join(format_count(operation_counts[operation], noun) for operation, noun in _ERROR_NOUNS.items())
    utterances = format_count(len(rows), "utterance")
    return ErrorAnalysis(
        summary=f"At step {rows[0].step:,}, {len(wrong_rows):,} of {utterances} had an error: {totals}.",
        confusions={
            heading: _commonest_confusions(pair_counts, operation) for operation, heading in _CONFUSION_HEADINGS.items()
        },
        worst=_describe_worst(wrong_rows[:_MAX_WORST_UTTERANCES], find_utterances),
    )


def _commonest_confusions(pair_counts: Counter[AlignmentStep], wanted_operation: str) -> list[tuple[str, int]]:
    """Returns the most frequent errors of one operation with their counts, such as ("two → too", 5)."""
    confusions = []
    for (operation, *units), count in pair_counts.most_common():
        if operation == wanted_operation:
            confusions.append((" → ".join(unit for unit in units if unit), count))
    return confusions[:_MAX_CONFUSIONS]


def _describe_worst(worst_rows: Sequence[_AlignedRow], find_utterances: FindUtterances | None) -> list[WorstUtterance]:
    """Returns each row as the report shows it, with its audio read and encoded if that can still be found."""
    # Keys need not be unique, and the manifest may have changed since the run was scored. So an utterance's transcript
    # (`target`) must also equal the row's reference.
    utterances: dict[tuple[str, str], Utterance] = {}
    if find_utterances is not None and worst_rows:
        keys = {aligned.row.key for aligned in worst_rows}
        utterances = {(utterance.key, utterance.target): utterance for utterance in find_utterances(keys)}

    worst = []
    for aligned in worst_rows:
        row = aligned.row
        utterance = utterances.get((row.key, row.reference))
        audio = encode_mp3(utterance, row.seconds) if utterance else ""
        notes = []
        if len(aligned.pairs) > _MAX_SHOWN_PAIRS or row.seconds > MAX_AUDIO_SECONDS:
            notes.append("Only its start is shown.")
        if utterance and audio:
            notes.append(f"From {utterance.source}")
        elif find_utterances is not None:
            notes.append("Its audio can no longer be read.")
        errors = format_count(aligned.error_count, "error")
        worst.append(WorstUtterance(row.key, errors, aligned.pairs[:_MAX_SHOWN_PAIRS], audio, " ".join(notes)))
    return worst

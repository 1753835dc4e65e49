"""Formats the result of `accel-asr evaluate` for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from accel_asr.reporting import tables
from accel_asr.reporting.formatting import NO_WORDS, format_scores
from accel_asr.utils.text import format_count

_MAX_SPEAKERS = 15

Group = tuple[str, Mapping[str, Any]]  # a speaker or a range of durations, and the scores of its utterances


def format_evaluation(result: Mapping[str, Any]) -> Iterator[str]:
    """Yields the lines to print. `result` has the fields that `evaluate --json` prints."""
    # The mixed error rate (MER) counts characters in scripts without spaces, such as Chinese, and words in all others.
    # It is reported only where it differs from the WER. A "unit" is then a word or such a character.
    rate = "wer" if result["mer"] == result["wer"] else "mer"
    unit = "word" if rate == "wer" else "unit"
    errors = ", ".join(format_count(result[f"{name}s"], name) for name in ("substitution", "deletion", "insertion"))
    yield f"{result['model']} on {format_count(result['utterances'], 'utterance')}"
    yield f"{format_scores(result)}  (decoder {result['decoder']}, normalizer {result['normalizer']})"
    yield f"{errors} in {format_count(result['words'], unit)}"
    if "hotword_recall" in result:
        yield _format_hotwords(result)
    if result[rate] is None:
        yield f"The data {NO_WORDS}."
        return
    low, high = result[f"{rate}_interval"]
    yield f"The 95% interval of the {rate.upper()} is {low:.2f}% to {high:.2f}%."

    duration_groups = list(result["by_length"].items())
    if len(duration_groups) > 1:
        yield "\n" + _format_groups("length", duration_groups)
    # A speaker whose references have no words has the rate None, and is sorted as if it were 0.
    worst_speakers_first = sorted(result["by_speaker"].items(), key=lambda group: -(group[1][rate] or 0))
    if len(worst_speakers_first) > 1:
        yield "\n" + _format_groups("speaker", worst_speakers_first[:_MAX_SPEAKERS])
    if len(worst_speakers_first) > _MAX_SPEAKERS:
        yield f"and {len(worst_speakers_first) - _MAX_SPEAKERS:,} better ones, which --json gives"


def _format_hotwords(result: Mapping[str, Any]) -> str:
    false_alarms = format_count(result["hotword_false_alarms"], "false alarm")
    if result["hotword_recall"] is None:
        return f"Hotwords: none in the references, and {false_alarms}"
    spoken = result["hotwords_spoken"]
    return f"Hotwords: {result['hotword_recall']:.1f}% recall of {spoken:,} spoken, and {false_alarms}"


def _format_groups(heading: str, groups: Sequence[Group]) -> str:
    """Returns a table with the scores of each group in a row."""
    metrics = tables.metrics_to_show([scores for _, scores in groups])
    rows = [
        [name or "(none)", f"{scores['utterances']:,}", *tables.score_cells(scores, metrics)] for name, scores in groups
    ]
    return tables.render(tables.build_table([heading, "utterances", *tables.score_headings(metrics)], rows))

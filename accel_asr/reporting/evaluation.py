"""What `evaluate` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from accel_asr.reporting import tables
from accel_asr.reporting.terminal import NO_WORDS, format_scores
from accel_asr.utils.text import format_count

_MOST_SPEAKERS = 15


def format_evaluation(result: Mapping[str, Any]) -> Iterator[str]:
    rate = "wer" if result["mer"] == result["wer"] else "mer"
    errors = ", ".join(format_count(result[f"{name}s"], name) for name in ("substitution", "deletion", "insertion"))
    yield f"{result['model']} on {format_count(result['utterances'], 'utterance')}"
    yield f"{format_scores(result)}  (decoder {result['decoder']}, normalizer {result['normalizer']})"
    yield f"{errors} in {format_count(result['words'], 'word' if rate == 'wer' else 'unit')}"
    if result[rate] is None:
        yield f"The data {NO_WORDS}."
        return
    low, high = result[f"{rate}_interval"]
    yield f"The 95% interval of the {rate.upper()} is {low:.2f}% to {high:.2f}%."
    speakers = sorted(result["by_speaker"].items(), key=lambda speaker: -(speaker[1][rate] or 0))
    for title, groups in (("length", list(result["by_length"].items())), ("speaker", speakers[:_MOST_SPEAKERS])):
        if len(groups) > 1:
            names, headings = tables.score_columns([one for _, one in groups])
            rows = (
                [name or "(none)", f"{one['utterances']:,}", *tables.score_cells(one, names)] for name, one in groups
            )
            yield "\n" + tables.as_text(tables.table([title, "utterances", *headings], rows))
    if len(speakers) > _MOST_SPEAKERS:
        yield f"and {len(speakers) - _MOST_SPEAKERS:,} better ones, which --json gives"

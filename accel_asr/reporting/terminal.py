"""Lines for the terminal, and scores in words."""

import shutil
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from accel_asr.utils.text import format_count

_LABEL_WIDTH = 12
SHAPES = {"loss": "loss {:.4f}", "acc": "acc {:.3f}", "wer": "WER {:.2f}%", "cer": "CER {:.2f}%", "mer": "MER {:.2f}%"}
NO_WORDS = "has no word in its references, so it has no WER, CER or MER"


def format_labelled(label: str, text: str) -> str:
    """In two columns. On a terminal, long text wraps between its words and stays in its own."""
    if not sys.stdout.isatty():
        return f"{label:<{_LABEL_WIDTH}}{text}"
    indents = {"initial_indent": label.ljust(_LABEL_WIDTH), "subsequent_indent": " " * _LABEL_WIDTH}
    width = max(shutil.get_terminal_size().columns, 40)
    return textwrap.fill(text, width, **indents, break_long_words=False, break_on_hyphens=False)  # type: ignore[arg-type]


def format_score(name: str, value: Any) -> str:
    return SHAPES[name].format(value) if name in SHAPES else f"{name} {value:.4f}"


def shown_scores(scores: Mapping[str, Any]) -> list[str]:
    """The mixed error rate is left out where it is the WER, as it is in any script with spaces."""
    names = [name for name in SHAPES if name != "mer" or scores.get(name) != scores.get("wer")]
    return [name for name in names if scores.get(name) is not None]


def format_scores(scores: Mapping[str, Any]) -> str:
    words = [format_score(name, scores[name]) for name in shown_scores(scores)]
    if "wer" in scores and scores["wer"] is None:
        words.append("no WER")
    return "  ".join(words)


def format_scored_set_size(line: Mapping[str, Any]) -> str:
    unreadable = f", without {line['unreadable']:,} unreadable" if line.get("unreadable") else ""
    return format_count(line["utterances"], "utterance") + unreadable


def format_step(fields: Mapping[str, Any]) -> str:
    return (
        f"{format_scores(fields)}  lr {fields['lr']:.2e}  {fields['audio_seconds_per_second']:,.0f} audio s/s  "
        f"data wait {fields['data_wait']:.0%}"
    ).strip()


def format_corpus_size(utterances: int, seconds: float) -> str:
    minutes = f" ({seconds / 60:.1f} minutes)" if seconds < 3600 else ""
    return f"{format_count(utterances, 'utterance')}, {seconds / 3600:,.2f} hours{minutes}"

"""Formats scores, training figures and sizes as short pieces of text for the terminal and the log."""

import shutil
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from accel_asr.utils.text import format_count

# The label and the number format of each standard metric, in the order in which they are shown. "acc" is an accuracy
# between 0 and 1, which not every model has. The error rates are already in percent.
METRIC_LABELS = {"loss": "loss", "acc": "acc", "wer": "WER", "cer": "CER", "mer": "MER"}
_VALUE_FORMATS = {"loss": "{:.4f}", "acc": "{:.3f}", "wer": "{:.2f}%", "cer": "{:.2f}%", "mer": "{:.2f}%"}
_DEFAULT_VALUE_FORMAT = "{:.4f}"

# The end of a sentence about a data set, as in f"The data {NO_WORDS}."
NO_WORDS = "has no word in its references, so it has no WER, CER or MER"

_LABEL_WIDTH = 12
_MIN_TERMINAL_WIDTH = 40
_SECONDS_PER_HOUR = 3600


def format_labelled(label: str, text: str) -> str:
    """Returns the label and the text in two columns. On a terminal, long text wraps within its own column."""
    padded_label = label.ljust(_LABEL_WIDTH)
    if not sys.stdout.isatty():
        return padded_label + text
    return textwrap.fill(
        text,
        width=max(shutil.get_terminal_size().columns, _MIN_TERMINAL_WIDTH),
        initial_indent=padded_label,
        subsequent_indent=" " * _LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_score_value(metric: str, value: float) -> str:
    """Returns a score without its label, such as "12.30%"."""
    return _VALUE_FORMATS.get(metric, _DEFAULT_VALUE_FORMAT).format(value)


def format_score(metric: str, value: Any) -> str:
    """Returns a score with its label, such as "WER 12.30%"."""
    return f"{METRIC_LABELS.get(metric, metric)} {format_score_value(metric, value)}"


def shown_metrics(scores: Mapping[str, Any]) -> list[str]:
    """Returns the standard metrics that have a value in `scores`.

    The mixed error rate (MER) is left out if it equals the WER, as it does in any script with spaces between words.
    """
    metrics = [metric for metric in METRIC_LABELS if scores.get(metric) is not None]
    if "mer" in metrics and scores["mer"] == scores.get("wer"):
        metrics.remove("mer")
    return metrics


def format_scores(scores: Mapping[str, Any]) -> str:
    """Returns the standard scores on one line, such as "loss 0.4120  WER 12.30%  CER 4.10%"."""
    parts = [format_score(metric, scores[metric]) for metric in shown_metrics(scores)]
    if "wer" in scores and scores["wer"] is None:
        parts.append("no WER")  # the set was decoded, but its references have no words to count errors against
    return "  ".join(parts)


def format_scored_set_size(line: Mapping[str, Any]) -> str:
    """Returns how many utterances a validation or test line of `metrics.jsonl` scored, and how many it left out."""
    text = format_count(line["utterances"], "utterance")
    if line.get("unreadable"):
        text += f", without {line['unreadable']:,} unreadable"
    return text


def format_step(line: Mapping[str, Any]) -> str:
    """Returns the scores, learning rate and speed in a "train" line of `metrics.jsonl`."""
    return (
        f"{format_scores(line)}  lr {line['lr']:.2e}  {line['audio_seconds_per_second']:,.0f} audio s/s  "
        f"data wait {line['data_wait']:.0%}"
    ).strip()


def format_corpus_size(utterances: int, seconds: float) -> str:
    """Returns the number of utterances and their hours. Under an hour, the minutes are added."""
    text = f"{format_count(utterances, 'utterance')}, {seconds / _SECONDS_PER_HOUR:,.2f} hours"
    if seconds < _SECONDS_PER_HOUR:
        text += f" ({seconds / 60:.1f} minutes)"
    return text

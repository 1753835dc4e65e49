"""Reads and trims `metrics.jsonl`.

Each line is a JSON object with a `step` and an `event`: "start" (a launch of training), "train", "epoch", "valid",
"test", "average" (the averaged model on a validation set) or "base" (the model on a test set before the
first step, as a baseline).
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.line_file import read_complete_lines
from accel_asr.utils import disk

MetricsLine = dict[str, Any]

# Two scores can be compared only if their lines agree on all of these: the set's name, a hash of its content, the
# decoding method, the text normalizer, and the version of the scoring code.
_SCORING_FIELDS = ("set", "digest", "decoder", "normalizer", "scoring")


def read_metrics(run: RunDir) -> list[MetricsLine]:
    """Returns the run's metrics lines, skipping damaged ones."""
    lines = map(_parse_line, read_complete_lines(run.metrics_file))
    return [line for line in lines if line]


def find_base_line(test_line: Mapping[str, Any], lines: Iterable[MetricsLine]) -> MetricsLine | None:
    """Returns the "base" line to compare a "test" line with, or None if the set or its scoring has changed since."""
    for line in lines:
        if line["event"] == "base" and all(line.get(name) == test_line.get(name) for name in _SCORING_FIELDS):
            return line
    return None


def truncate_metrics(run: RunDir, line_count: int, kept_events: Collection[str]) -> int:
    """Drops the lines that a resumed run will write again, and returns how many remain.

    `line_count` is the number of lines that the file had when the checkpoint was saved, and those lines stay. A later
    line stays only if its event is one of `kept_events`.
    """
    path = run.metrics_file
    lines = read_complete_lines(path)
    kept = lines[:line_count]
    kept += [line for line in lines[line_count:] if _parse_line(line).get("event") in kept_events]
    content = b"".join(kept)
    if path.exists() and path.stat().st_size != len(content):  # lines are only dropped, so equal size means no change
        disk.write_file(path, content)
    return len(kept)


def copy_metrics(source: RunDir, target: RunDir, line_count: int) -> None:
    """Replaces the target's metrics with the first `line_count` lines of the source's."""
    lines = read_complete_lines(source.metrics_file)[:line_count]
    disk.write_file(target.metrics_file, b"".join(lines))


def _parse_line(line: bytes) -> MetricsLine:
    """Returns the line's fields, or an empty dict if it is damaged. A power cut can turn unsynced lines to zeros."""
    try:
        fields = json.loads(line)
        is_valid = isinstance(fields["event"], str) and isinstance(fields["step"], int)
    except (ValueError, KeyError, TypeError, RecursionError):  # very deeply nested JSON raises RecursionError
        return {}
    return fields if is_valid else {}

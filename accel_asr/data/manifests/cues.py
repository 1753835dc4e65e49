"""Defines cues, and the options for joining them.

A cue is one timed line of a long recording's transcript: a subtitle, or a table's row with a start and an end.
joining.py joins neighbouring cues into a segment, an utterance that is about as long as the model can take. A segment
lists its cues among its extra fields, so that a model can learn to predict their times.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from accel_asr.data.utterance import Utterance

# Keys of `Utterance.extra`. A manifest may also give the first two itself.
CUES = "cues"  # The segment's cues, timed from the segment's start.
PREVIOUS_CUES = "previous_cues"  # The cues of the segment before it, timed from that segment's start.
# The splits of a whole recording's cues, such as ["dev", "train"]. It is set only if they belong to more than one.
MIXED_SPLITS = "split_marks"

# Values of `Fault.kind`: why a cue is left out.
OVERLAPPING = "with cues that overlap"
REVERSED = "with a cue that ends before it starts"
OUT_OF_RANGE = "with a cue past the recording's end"

Cue = tuple[float, float, str]  # The start and the end in seconds, and the text.


@dataclass(frozen=True)
class Joining:
    """The options for joining cues into segments.

    An index, the cache of a manifest's parsed rows, stores this object's `repr` to tell whether it is still valid.
    Renaming the class or a field would make every run index its subtitles again.
    """

    # Which rows are joined (`data.join`). "auto" joins subtitles, and tables with a start and an end. True joins the
    # timed rows of any manifest, and False none. "whole" makes one utterance of each recording, however long.
    which: Literal["auto", "whole", True, False] = "auto"
    seconds: float = 30.0  # The maximum length of a segment.
    gap_seconds: float = 10.0  # Cues that are further apart than this are not joined.
    gap_share: float = 0.0  # The share of the silent gaps that are trained on, as segments with an empty transcript.
    finds_speech: bool = False  # Whether to detect speech between cues, and in clips with an empty transcript.


def read_cues(utterance: Utterance, name: str = CUES) -> list[Cue] | None:
    """Returns the cues in the utterance's extra field `name`, or None if it has no such field.

    Raises `ValueError` unless the field is a list of [start, end, text] whose times are finite and never go back.
    """
    raw_cues = utterance.extra.get(name)
    if raw_cues is None:
        return None
    try:
        cues = [(float(start), float(end), " ".join(text.split())) for start, end, text in raw_cues]
    except (TypeError, AttributeError):
        raise ValueError from None
    times = [0.0]  # Starting at 0 makes a negative time fail the test below.
    for start, end, _ in cues:
        times += (start, end)
    if not all(earlier <= later < math.inf for earlier, later in itertools.pairwise(times)):
        raise ValueError
    return cues

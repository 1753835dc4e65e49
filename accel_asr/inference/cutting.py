"""Decides where a recording is cut into utterances. `align` and `label` share these rules."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from accel_asr.data.audio.vad import TimeRange
from accel_asr.data.index.corpus import Corpus
from accel_asr.inference.recognizer import Recognizer

# These are rules of thumb for utterances that train well.
PREFERRED_SECONDS = 15.0  # a longer utterance is cut, if it has a pause
MAX_PAUSE_SECONDS = 2.0  # no utterance holds a longer pause
MARGIN_SECONDS = 0.25  # of the pause that is kept at each end
_DEFAULT_MAX_SECONDS = 30.0  # the default of `data.max_seconds`, so that training leaves no utterance out
_MIN_PREFERRED_SECONDS = 2.0  # a cut that leaves less is the last choice
_LAST_CHOICE_PENALTY = 100.0

_MIN_PAUSE_SECONDS = 0.2  # the detector bridges shorter pauses itself, but not where two of its chunks meet


def max_utterance_seconds(recognizer: Recognizer) -> float:
    """Returns `data.max_seconds` if the user has set it. The model's own job describes other data."""
    if "data.max_seconds" in recognizer.override_keys:
        return recognizer.evaluator.data.max_seconds
    return _DEFAULT_MAX_SECONDS


def group_rows(corpus: Corpus, max_seconds: float) -> Iterator[range]:
    """Splits the rows into runs of about `max_seconds` of audio, so that only one run's words need be in memory."""
    group_of_row = (corpus.seconds.cumsum() - corpus.seconds) // max_seconds
    starts = np.flatnonzero(np.diff(group_of_row, prepend=-1)).tolist()
    return itertools.starmap(range, itertools.pairwise([*starts, len(corpus)]))


def bridge_short_pauses(speech: Sequence[TimeRange]) -> list[TimeRange]:
    bridged: list[TimeRange] = []
    for start, end in speech:
        if bridged and start - bridged[-1][1] < _MIN_PAUSE_SECONDS:
            start, _ = bridged.pop()
        bridged.append((start, end))
    return bridged


def split_at_best_cuts(spans: Sequence[TimeRange], cut_scores: Sequence[float], max_seconds: float) -> list[range]:
    """Groups neighbouring spans into runs of up to `max_seconds`. Only a single span can be longer.

    `cut_scores` says how well a cut fits between each span and the next. A long run is cut where that is highest.
    """
    if not spans:
        return []
    starts, ends = np.array(spans).T
    scores = np.array(cut_scores, float)
    runs = []
    pending = [range(len(spans))]
    while pending:
        run = pending.pop()
        if len(run) == 1 or ends[run[-1]] - starts[run[0]] <= max_seconds:
            runs.append(run)
            continue
        seconds_before = ends[run.start : run.stop - 1] - starts[run[0]]
        seconds_after = ends[run[-1]] - starts[run.start + 1 : run.stop]
        shorter_side = np.minimum(seconds_before, seconds_after)
        candidates = scores[run.start : run.stop - 1] - _LAST_CHOICE_PENALTY * (shorter_side < _MIN_PREFERRED_SECONDS)
        # Of equally good cuts, the one nearest the middle wins.
        cut = run.start + 1 + int(np.where(candidates == candidates.max(), shorter_side, -np.inf).argmax())
        pending += [range(cut, run.stop), range(run.start, cut)]
    return runs

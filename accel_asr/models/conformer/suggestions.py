"""The keys that `accel-asr init` suggests for a Conformer: its size, its vocabulary, and enough frames for CTC."""

from typing import NamedTuple

import numpy as np

from accel_asr import scoring
from accel_asr.data.index.corpus import Corpus
from accel_asr.models.components.vocabulary import min_ctc_frames
from accel_asr.models.suggestions import CommentedKeys, InitContext

# These limits in hours of training data are rules of thumb. Each size applies from its limit up to the next.
_SIZE_BY_HOURS = {0: "tiny", 5: "small", 50: "base", 2000: "large"}
_MIN_SUBWORD_HOURS = 50
_MIN_FROM_SCRATCH_HOURS = 5
_SAMPLED_UTTERANCES = 5000
_FFT_WINDOW_SECONDS = 0.025
_FRAMES_PER_SECOND = 100
# Each of `_FRAME_SETTINGS` leaves some utterances too short for CTC, and training drops those. A cheaper setting may
# drop this share of the data more than the best setting does.
_TOLERATED_SHARE = 0.005


class _FrameSetting(NamedTuple):
    """A choice of the two keys that decide how many encoder frames a clip gets."""

    subsampling: int
    pad_seconds: float
    keys: CommentedKeys  # what `init` writes into the job for it: each key with its value and a comment


_TOO_FEW_FRAMES = "some clips would have fewer frames than characters"
_FRAME_SETTINGS = (  # the cheapest to train comes first
    _FrameSetting(4, 0.0, {}),
    _FrameSetting(4, 0.05, {"model.pad_seconds": (0.05, _TOO_FEW_FRAMES)}),
    _FrameSetting(2, 0.0, {"model.subsampling": (2, f"at the usual 4, {_TOO_FEW_FRAMES}")}),
)


def suggest_model_keys(context: InitContext) -> CommentedKeys:
    """Returns the keys of [model] that suit the amount of data and its text."""
    size = _SIZE_BY_HOURS[max(hours for hours in _SIZE_BY_HOURS if hours <= context.hours)]
    keys: CommentedKeys = {"model.size": (size, "tiny, small, base or large")}
    stride = len(context.corpus) // _SAMPLED_UTTERANCES + 1
    sample = Corpus(context.corpus.utterances[::stride], context.corpus.seconds[::stride])
    text = " ".join(utterance.target for utterance in sample.utterances)
    # A script without spaces, such as Chinese, keeps characters however much data there is. With subwords the frames
    # are not checked: the labels are shorter, and their lengths are unknown until the vocabulary is trained.
    if context.hours >= _MIN_SUBWORD_HOURS and not scoring.is_unspaced(text):
        return keys | {"model.vocabulary": ("unigram", "subwords")}
    return keys | _suggest_frame_keys(sample)


def notes_on_data(context: InitContext) -> list[str]:
    """Returns a note for the user if there is too little data to train from scratch."""
    if context.hours < _MIN_FROM_SCRATCH_HOURS:
        return ["This is little speech to learn from scratch. --family whisper fine-tunes a pretrained model."]
    return []


def _suggest_frame_keys(sample: Corpus) -> CommentedKeys:
    """Returns the keys of the cheapest setting under which hardly more clips are too short than under the best.

    A clip is too short if it has fewer encoder frames than CTC needs, which is at least one for each character.
    """
    needed_frames = np.array([min_ctc_frames(utterance.target) for utterance in sample.utterances])
    too_short_shares = []
    for setting in _FRAME_SETTINGS:
        seconds = sample.seconds + 2 * setting.pad_seconds - _FFT_WINDOW_SECONDS
        frames = seconds * _FRAMES_PER_SECOND // setting.subsampling
        too_short_shares.append(np.mean(frames < needed_frames))
    limit = min(too_short_shares) + _TOLERATED_SHARE
    tolerable = [setting for setting, share in zip(_FRAME_SETTINGS, too_short_shares, strict=True) if share <= limit]
    return tolerable[0].keys

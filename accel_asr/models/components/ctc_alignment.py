"""Forced alignment for CTC: finds the frames on which a model would write a given sequence of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from accel_asr.models.components.timed_text import Detokenizer, TimedToken, to_transcript
from accel_asr.models.components.vocabulary import min_ctc_frames
from accel_asr.models.transcript import Transcript

_MIN_LOG_PROB = -1e4  # replaces minus infinity and NaN, so that some path is always the best
_NEARBY_STATES = 2  # a path is near the best one if it is at most one letter ahead or behind

_Scores = NDArray[np.float32]  # (frames, states)


@dataclass(frozen=True)
class CtcAligner:
    """Gives the tokens of one CTC model their times."""

    blank: int
    detokenize: Detokenizer
    frame_seconds: float
    first_frame_time: float = 0.0  # in seconds. It is negative if the model reads something before the audio.
    space: int | None = None  # a token that only parts words, and that the model may write any number of times

    def align(self, log_probs: Tensor, tokens: Sequence[int], seconds: float) -> Transcript:
        """Returns the tokens as a transcript with words. `log_probs` is (frames, vocabulary), for one utterance.

        If the frames are too few for the tokens, the transcript has no words, and a confidence of 0.
        """
        letters = [token for token in tokens if token != self.space]
        if not letters:
            return Transcript("")
        if len(log_probs) < min_ctc_frames(letters):
            return Transcript(self.detokenize(list(tokens)), confidence=0.0)
        # The states of the search are the letters, with a blank before each and after the last.
        state_tokens = np.full(2 * len(letters) + 1, self.blank)
        state_tokens[1::2] = letters
        scores = self._score_states(log_probs, tokens, state_tokens)
        path = best_path(scores, state_tokens)

        letter_states = np.arange(1, len(state_tokens), 2)
        starts = np.searchsorted(path, letter_states, "left")
        ends = np.searchsorted(path, letter_states, "right")
        # Each blank frame counts towards the nearer letter. An unsure blank may hide a letter that is missing there.
        first_scored_frames = np.concatenate([[0], (ends[:-1] + starts[1:]) // 2])
        letter_log_probs = np.add.reduceat(frame_log_probs(scores, state_tokens, path), first_scored_frames)
        start_times, end_times = (self.first_frame_time + frames * self.frame_seconds for frames in (starts, ends))
        timed = map(TimedToken, letters, start_times.tolist(), end_times.tolist(), letter_log_probs.tolist())
        with_spaces = [TimedToken(token, 0.0, 0.0, 0.0) if token == self.space else next(timed) for token in tokens]
        return to_transcript(with_spaces, self.detokenize, seconds)

    def _score_states(self, log_probs: Tensor, tokens: Sequence[int], state_tokens: NDArray[np.int64]) -> _Scores:
        """Returns each state's log-probability on each frame. Between two words, a space counts as a blank."""
        columns = [*state_tokens.tolist(), self.blank if self.space is None else self.space]
        scores = log_probs[:, columns].float().nan_to_num(_MIN_LOG_PROB, neginf=_MIN_LOG_PROB).cpu().numpy()
        if self.space is not None:
            is_space = np.array(tokens) == self.space
            between_words = [0, *(2 * np.cumsum(~is_space)[is_space]), len(state_tokens) - 1]
            scores[:, between_words] = np.logaddexp(scores[:, between_words], scores[:, -1:])
        return scores[:, :-1]


def best_path(scores: _Scores, state_tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns each frame's state on the likeliest path (Viterbi)."""
    frame_count, state_count = scores.shape
    skip_scores = _score_skips(state_tokens)
    options = np.full((3, state_count), -np.inf)
    moves = np.zeros((frame_count, state_count), np.int8)
    totals = np.full(state_count, -np.inf)
    totals[:2] = scores[0, :2]
    for frame in range(1, frame_count):
        options[0] = totals
        options[1, 1:] = totals[:-1]
        options[2, 2:] = totals[:-2] + skip_scores
        moves[frame] = options.argmax(0)
        totals = options.max(0) + scores[frame]

    state = state_count - 2 + int(totals[-2:].argmax())  # the path ends on the last token, or on the blank after it
    path = np.empty(frame_count, np.int64)
    for frame in reversed(range(frame_count)):
        path[frame] = state
        state -= int(moves[frame, state])
    return path


def frame_log_probs(scores: _Scores, state_tokens: NDArray[np.int64], path: NDArray[np.int64]) -> NDArray[np.float64]:
    """Returns what each frame adds to the log of the summed probability of all paths near the best one.

    The best path's own score would also count doubt about the frame on which a letter starts, which is no doubt about
    the text.
    """
    frame_count, state_count = scores.shape
    skip_scores = np.pad(_score_skips(state_tokens), (2, 0))
    previous = np.full(state_count + 2, -np.inf)  # the forward scores, after two states that no path reaches
    previous[2] = 0.0  # as if a blank came before the first frame
    totals = np.zeros(frame_count + 1)
    for frame, state in enumerate(path.tolist()):
        first = max(state - _NEARBY_STATES, state_count - 2 if frame == frame_count - 1 else 0)
        stop = min(state + _NEARBY_STATES + 1, state_count)
        stays_or_moves = np.logaddexp(previous[first + 2 : stop + 2], previous[first + 1 : stop + 1])
        nearby = (
            np.logaddexp(stays_or_moves, previous[first:stop] + skip_scores[first:stop]) + scores[frame, first:stop]
        )
        previous[:] = -np.inf
        previous[first + 2 : stop + 2] = nearby
        totals[frame + 1] = np.logaddexp.reduce(nearby)
    return np.diff(totals)


def _score_skips(state_tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """From one frame to the next, a path stays, moves on by one state, or skips the blank between two unequal tokens.

    Returns 0 for each state from the third on that such a skip can reach, and minus infinity for the others.
    """
    return np.where(state_tokens[2:] != state_tokens[:-2], 0.0, -np.inf)

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.models.components.ctc_alignment import CtcAligner, best_path, frame_log_probs
from accel_asr.models.components.timed_text import TimedToken, to_transcript
from accel_asr.models.components.vocabulary import min_ctc_frames

LETTERS = "_ ab"


def spell(tokens):
    return "".join(LETTERS[token] for token in tokens)


def log_probs_of(frames):
    """Each frame maps letters to their probabilities."""
    return torch.tensor([[frame.get(letter, 0.0) for letter in LETTERS] for frame in frames]).log()


@given(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 2), st.integers(0, 99))
def test_the_path_is_the_likeliest_of_all_that_spell_the_tokens(tokens, spare_frames, seed):
    frames = min_ctc_frames(tokens) + spare_frames
    log_probs = torch.randn(frames, 3, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
    best = max(
        log_probs[range(frames), path].sum().item()
        for path in itertools.product(range(3), repeat=frames)
        if [token for token, _ in itertools.groupby(path) if token] == tokens
    )
    states = np.array([0, *(state for token in tokens for state in (token, 0))])
    scores = log_probs.numpy()[:, states]
    path = best_path(scores, states)
    assert scores[range(frames), path].sum() == pytest.approx(best, abs=1e-5)

    all_paths = -torch.nn.functional.ctc_loss(
        log_probs, torch.tensor(tokens), (frames,), (len(tokens),), reduction="sum"
    )
    all_paths = all_paths.item()
    nearby_paths = frame_log_probs(scores, states, path).sum()
    assert best - 1e-5 <= nearby_paths <= all_paths + 1e-5
    if len(tokens) == 1:  # every path is then near the best one
        assert nearby_paths == pytest.approx(all_paths, abs=1e-5)


def test_doubt_about_a_letter_lowers_the_confidence_and_doubt_about_its_frame_or_a_space_does_not():
    frames = [{"_": 1}, {"a": 1}, {"a": 0.6, "b": 0.4}, {"b": 1}, {" ": 1}, {"_": 0.5, " ": 0.5}, {" ": 1}]
    frames += [{"b": 0.7, "a": 0.3}, {"_": 1}]
    aligner = CtcAligner(0, spell, frame_seconds=0.1, first_frame_time=-0.1, space=1)
    transcript = aligner.align(log_probs_of(frames), [2, 3, 1, 3], seconds=0.8)
    assert transcript.text == "ab b" and transcript.confidence == pytest.approx(0.85)
    assert [word[1:] for word in transcript.words] == [pytest.approx((0, 0.3, 1)), pytest.approx((0.6, 0.7, 0.7))]


def test_a_text_that_cannot_fit_has_no_words_and_one_that_is_impossible_still_gets_times():
    aligner = CtcAligner(0, spell, 0.1)
    too_long = aligner.align(log_probs_of([{"a": 1}] * 2), [2, 2], 0.2)
    assert (too_long.text, too_long.words, too_long.confidence) == ("aa", [], 0)
    (word,) = aligner.align(torch.full((3, 4), math.nan), [2], 0.3).words
    assert word.confidence == 0 and 0 <= word.start < word.end <= 0.3


@given(st.text("a é我😀.", max_size=12), st.data())
def test_words_spell_the_text_however_tokens_split_its_bytes(text, data):
    content = text.encode()
    cuts = sorted({0, len(content), *data.draw(st.lists(st.integers(0, len(content))))})
    pieces = [content[start:end] for start, end in itertools.pairwise(cuts)]
    tokens = [TimedToken(index, index, index + 1, -0.1) for index in range(len(pieces))]
    transcript = to_transcript(tokens, lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace"), 99)
    assert "".join(word.word for word in transcript.words) == text.replace(" ", "")
    assert all(word.start < word.end and 0 < word.confidence < 1 for word in transcript.words)
    assert [word.start for word in transcript.words] == sorted(word.start for word in transcript.words)

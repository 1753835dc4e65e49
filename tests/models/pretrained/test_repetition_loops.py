"""A repetition loop is cut, and a real repetition is not."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.manifests import read_manifest
from accel_asr.models.pretrained import causal_lm, tokens
from tests.models.support import inputs_of, untrained

END, FIRST_TIME = 100, 200
phrases = st.lists(st.integers(0, 49), min_size=1, max_size=30, unique=True)
openings = st.lists(st.integers(50, 99), max_size=40, unique=True)


@given(openings, phrases, st.integers(130, 444))
def test_a_loop_that_reaches_the_limit_is_kept_once(opening, phrase, limit):
    assert tokens.trim_hypothesis([*opening, *phrase * 500, END], END, limit) == opening + phrase


@given(openings, phrases, st.integers(0, 12))
def test_a_text_that_ends_by_itself_keeps_its_repeats(opening, phrase, repeats):
    text = opening + phrase * repeats
    assert tokens.trim_hypothesis([*text, END, END, END], END, 444) == text


@pytest.mark.parametrize("tail", [[], [7] * 5, list(range(20)) * 2])
def test_a_long_text_without_a_loop_is_cut_only_at_the_limit(tail):
    text = [*range(50, 100), *tail]
    assert tokens.trim_hypothesis([*text, 1, 2, END], END, len(text)) == text


def test_a_loop_whose_timestamps_rise_is_cut_too():
    segments = [[FIRST_TIME + n, *([7, 8] if n else [1, 2, 3]), FIRST_TIME + n + 1] for n in range(20)]
    found = tokens.trim_hypothesis([token for segment in segments for token in segment], END, 444, FIRST_TIME)
    assert [token for token in found if token < FIRST_TIME] == [1, 2, 3, 7, 8]


@pytest.mark.parametrize("case", ["whisper", "speech-llm"])
def test_a_family_writes_a_looping_phrase_once(tmp_path, tiny, monkeypatch, case):
    family, model = untrained(tiny.job(tmp_path, case))
    tokenizer = family.vocabulary.tokenizer if case == "whisper" else family.tokenizer
    looping = tokenizer.encode("ab" + " cd" * 200, add_special_tokens=False)
    monkeypatch.setattr(type(model) if case == "whisper" else causal_lm, "generate", lambda *arguments: [looping])
    inputs = inputs_of(family, read_manifest(tmp_path / "train.jsonl")[:1])
    with torch.no_grad():
        (transcript,) = family.decode(model, inputs, family.Decode(method="greedy"))
    assert transcript.text == "ab cd" and transcript.is_cut_off

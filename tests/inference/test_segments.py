"""Cutting a recording by its text, with made-up words in place of a model's."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_asr.inference.aligning.pauses import find_pauses
from accel_asr.inference.cutting import split_at_best_cuts
from accel_asr.models.transcript import Word
from tests.inference.reading import align_text, sentences


def spoken_in(segment, spoken, times):
    return " ".join(
        text for text, (start, end) in zip(spoken, times, strict=True) if segment.start < start and end < segment.end
    )


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([0, 0.15]), st.sampled_from([10, 2000]))
def test_sentences_that_only_one_side_has_are_left_out(seed, error_share, vocabulary_size):
    everything = sentences(40, seed, vocabulary_size)
    missing = random.Random(seed).sample(everything, 8)
    spoken = [sentence for sentence in everything if sentence not in missing[:4]]
    written = [sentence for sentence in everything if sentence not in missing[4:]]
    cut, times = align_text(" ".join(written), spoken, error_share=error_share)

    right = [segment.text for segment in cut.segments if segment.text == spoken_in(segment, spoken, times)]
    assert len(right) >= len(cut.segments) - (vocabulary_size == 10)
    assert sum(sentence in " ".join(right) for sentence in everything) >= 30
    assert all(before.end <= after.start for before, after in itertools.pairwise(cut.segments))
    assert all(segment.end - segment.start <= 15 for segment in cut.segments)
    pieces = sorted([*cut.segments, *cut.left_out], key=lambda piece: piece[:2])
    assert " ".join(piece.text for piece in pieces).split() == " ".join(written).split(), (
        "each word is kept or reported"
    )


def test_a_book_keeps_its_punctuation_and_numerals_and_loses_its_title_and_page_numbers():
    kept = ["“It was 1984,” she said — and smiled.", "Nobody paid the $25 (or 3%) back."]
    spoken = ["THIS IS A PUBLIC DOMAIN RECORDING", "IT WAS NINETEEN EIGHTY FOUR SHE SAID AND SMILED"]
    spoken += ["NOBODY PAID THE TWENTY FIVE DOLLARS OR THREE PER CENT BACK", "END OF THE STORY"]
    cut, times = align_text(f"THE LOAN. Chapter 1. {kept[0]} 17 {kept[1]}", spoken)
    assert [(segment.text, segment.confidence) for segment in cut.segments] == [(text, 1) for text in kept]
    assert [spoken_in(segment, spoken, times) for segment in cut.segments] == spoken[1:3]
    assert [part[2:4] for part in cut.left_out] == [("THE LOAN. Chapter 1.", spoken[0]), ("17", ""), ("", spoken[3])]


def test_a_phrase_with_a_skipped_or_an_added_word_is_left_out_but_a_short_slip_of_the_model_is_not():
    text = ["we walked along the narrow river", "the dog was in a garden", "they sang until morning", "then it rained"]
    spoken = ["we walked along the river", "the dog was in garden", "they sang happily until morning", text[3]]
    cut, _ = align_text(" ".join(text), spoken)
    assert [segment.text for segment in cut.segments] == text[1::2]


def test_one_chapter_is_found_in_a_whole_book_and_a_refrain_in_each_of_its_places():
    book = sentences(500)
    cut, _ = align_text(" ".join(book), book[300:315], error_share=0.1)
    assert " ".join(segment.text for segment in cut.segments) == " ".join(book[300:315])
    cut, _ = align_text(" ".join(book[:3] * 40), book[:3] * 40)
    assert not cut.left_out


@pytest.mark.parametrize(
    ("text", "spoken"), [(sentences(20), sentences(20, 1)), ([], sentences(2)), (sentences(2), [])]
)
def test_nothing_is_kept_of_a_text_that_was_not_spoken(text, spoken):
    cut, _ = align_text(" ".join(text), spoken)
    assert not cut.segments and [part.text for part in cut.left_out] == [" ".join(text)]


def test_speech_without_a_pause_is_still_cut_to_the_limit():
    spoken = sentences(6)
    cut, _ = align_text(" ".join(spoken), spoken, max_seconds=4, pause=0)
    assert not cut.left_out and all(segment.end - segment.start <= 4 for segment in cut.segments)


def test_a_pause_is_where_the_detector_is_silent_too():
    words = [Word("a", 1.0, 1.1), Word("b", 3.0, 3.1), Word("c", 3.4, 3.5)]
    assert find_pauses(words, [(0.9, 1.6), (2.8, 3.9)], (0, 5)) == [(0, 0.9), (1.6, 2.8), (3.25, 3.25), (3.9, 5)]


@given(st.lists(st.tuples(st.floats(0, 2), st.floats(0.1, 20)), min_size=1, max_size=30), st.floats(1, 30))
def test_runs_cover_the_spans_and_only_a_single_span_is_too_long(pauses_and_lengths, max_seconds):
    edges = list(itertools.accumulate(itertools.chain.from_iterable(pauses_and_lengths)))
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    runs = split_at_best_cuts(spans, [pause for pause, _ in pauses_and_lengths[1:]], max_seconds)
    assert [index for run in runs for index in run] == list(range(len(spans)))
    assert all(len(run) == 1 or spans[run[-1]][1] - spans[run[0]][0] <= max_seconds for run in runs)

import itertools
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.inference.matching import blocks
from accel_asr.inference.matching.words import SpelledText, agreement, match_words
from tests.inference.reading import sentences

TEXTS = st.lists(
    st.sampled_from(["a", "ab", "the", "there", "cat.", "42", "$5", "—", "我", "[noise]", "“"]), max_size=14
)


def matched(text, heard):
    """Pairs of the text's words and the heard ones."""
    sides = [SpelledText.of(side, None) for side in (text, heard)]
    matches = match_words(*sides, [0.0] * (len(sides[1]) - 1))
    return [(sides[0].quote(match.text), sides[1].quote(match.heard)) for match in matches], agreement(matches)


@given(TEXTS, TEXTS, st.data())
def test_the_matches_cover_both_sides_in_order(text, heard, data):
    sides = [SpelledText.of(" ".join(words), None) for words in (text, heard)]
    count = max(len(sides[1]) - 1, 0)
    matches = match_words(*sides, data.draw(st.lists(st.sampled_from([0, 0.2, 1]), min_size=count, max_size=count)))
    assert [word for match in matches for word in match.text] == list(range(len(sides[0])))
    assert [word for match in matches for word in match.heard] == list(range(len(sides[1])))
    if len(sides[0]):
        assert " ".join(sides[0].quote(match.text) for match in matches).split() == text


@pytest.mark.parametrize(
    ("text", "heard", "pair"),
    [
        ("It was in 1984, they say.", "IT WAS IN NINETEEN EIGHTY FOUR THEY SAY", ("1984,", "NINETEEN EIGHTY FOUR")),
        ("it cost twenty five dollars then", "It cost $25 then.", ("twenty five dollars", "$25")),
        ("salt & pepper", "salt and pepper", ("&", "and")),
        ("on the 21st of May", "on the twenty first of may", ("21st", "twenty first")),
        ("a well-known « café » — to day", "A WELL KNOWN CAFÉ TODAY", ("« café » —", "CAFÉ")),
        ("他在1984年出生。", "他在一九八四年出生", ("1984", "一九八四")),
    ],
)
def test_case_punctuation_and_the_spelling_of_numbers_are_no_differences(text, heard, pair):
    pairs, share = matched(text, heard)
    assert pair in pairs and share == 1


def test_agreement_is_the_share_of_equal_letters():
    assert matched("the cat sat", "the bat sat") == ([("the", "the"), ("cat", "bat"), ("sat", "sat")], 8 / 9)


def test_memory_grows_with_the_length_and_not_with_its_square():
    def peak_bytes(count):
        side = SpelledText.of(" ".join(sentences(count)), None)
        tracemalloc.start()
        matches = match_words(side, side, [0.0] * (len(side) - 1))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert agreement(matches) == 1
        return peak

    assert peak_bytes(120) < 3 * peak_bytes(40)


@given(st.integers(0, 99), st.integers(1, 3), st.sampled_from([1, 10, 2000]))
def test_blocks_are_small_and_in_order_even_if_the_text_repeats(seed, repeats, vocabulary_size):
    text = " ".join(sentences(60, seed, vocabulary_size)).split() * repeats
    heard = text[100:] if seed % 2 else " ".join(sentences(90, seed + 1)).split()
    found = list(blocks.split_into_blocks(text, heard))
    for before, after in itertools.pairwise(found):
        assert before.text.stop <= after.text.start and before.heard.stop <= after.heard.start
    for block in found:
        letters = (sum(len(side[word]) for word in words) for side, words in zip((text, heard), block, strict=True))
        assert next(letters) * next(letters) <= blocks.MAX_BLOCK_CELLS

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.scoring import error_rates, normalize

sentences = st.lists(st.text("abcé我", min_size=1, max_size=4), max_size=6).map(" ".join)


@given(st.lists(st.tuples(sentences, sentences), max_size=6))
def test_rates_match_jiwer(pairs):
    pairs = [("a b", "a c"), *pairs]
    references, hypotheses = map(list, zip(*pairs, strict=True))
    wanted = {"wer": 100 * jiwer.wer(references, hypotheses), "cer": 100 * jiwer.cer(references, hypotheses)}
    assert error_rates(pairs, "basic") == pytest.approx(wanted)


def test_mandarin_is_scored_by_character():
    assert error_rates([("我们明天见面", "我们今天见面")], "basic")["cer"] == pytest.approx(100 / 6)
    assert error_rates([("你好，世界。", "你好世界")], "basic")["cer"] == 0


def test_vowel_marks_are_kept():
    assert error_rates([("काम", "कम")], "basic")["wer"] == 100


def test_words_against_an_empty_reference_are_insertions():
    assert error_rates([("a b c d", "a b c d"), ("", "x y")], "basic")["wer"] == 50


@pytest.mark.parametrize(("normalizer", "wanted"), [("basic", "hello it's café"), ("none", "Hello, it’s Café!")])
def test_timestamps_and_tags_are_never_scored(normalizer, wanted):
    assert normalize("<|0.00|>Hello, [noise] it’s <unk> Cafe\u0301!", normalizer) == wanted

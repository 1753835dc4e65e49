import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.scoring import error_rates
from scripts import tones
from tests.support import command, events, write_job

sentences = st.lists(st.text("abcé我", min_size=1, max_size=4), max_size=6).map(" ".join)


@given(st.lists(st.tuples(sentences, sentences), max_size=6))
def test_rates_match_jiwer(pairs):
    pairs = [("a b", "a c"), *pairs]
    references, hypotheses = map(list, zip(*pairs, strict=True))
    expected = {"wer": 100 * jiwer.wer(references, hypotheses), "cer": 100 * jiwer.cer(references, hypotheses)}
    assert {name: error_rates(pairs, "basic")[name] for name in expected} == pytest.approx(expected)


def test_mandarin_is_scored_by_character():
    assert error_rates([("我们明天见面", "我们今天见面")], "basic")["cer"] == pytest.approx(100 / 6)
    assert error_rates([("你好，世界。", "你好世界")], "basic")["cer"] == 0


def test_a_narrow_comma_between_characters_is_no_space():
    assert error_rates([("你好世界", "你好, 世界.")], "basic")["cer"] == 0


def test_the_mixed_rate_counts_characters_and_words():
    assert error_rates([("我 想买 iPhone case", "我想卖iphone cases")], "basic")["mer"] == 100 * 2 / 5


def test_the_english_normaliser_unifies_numbers_and_spellings():
    assert error_rates([("MISTER SMITH'S TWENTY ONE COLOURS", "Mr. Smith's 21 colors.")], "english")["wer"] == 0


@pytest.mark.parametrize(("texts", "metric"), [(["我们 ok", "明天见"], "cer"), (["a b", "c 我"], "wer")])
def test_text_without_spaces_is_ranked_by_cer(tmp_path, texts, metric):
    tones.write_corpus(tmp_path / "train.jsonl", texts * 5)
    job = write_job(
        tmp_path, {"data.valid": None, "data.hold_out": 0.4, "checkpoint.metric": "auto", "train.epochs": 1}
    )
    assert f"best by {metric}" in command("train", job).out
    (epoch,), (valid,) = events(tmp_path / "run", "epoch"), events(tmp_path / "run", "valid")
    assert (epoch["utterances"], valid["utterances"], valid["normalizer"]) == (6, 4, "basic")
    assert "is finished" in command("train", job).out


def test_vowel_marks_are_kept():
    assert error_rates([("काम", "कम")], "basic")["wer"] == 100


def test_words_against_an_empty_reference_are_insertions():
    assert error_rates([("a b c d", "a b c d"), ("", "x y")], "basic")["wer"] == 50

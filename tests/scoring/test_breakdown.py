import json

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.scoring.breakdown import ScoredUtterance, break_down_errors
from tests.support import command, edit_rows

WORDS = st.lists(st.sampled_from(["a", "b", "cc"]), min_size=1, max_size=8).map(" ".join)


@given(st.lists(st.tuples(WORDS, WORDS | st.just("")), min_size=1, max_size=4))
def test_the_counts_of_each_type_of_error_match_jiwer(pairs):
    result = break_down_errors([ScoredUtterance(*pair, None, 1.0) for pair in pairs], "basic")
    expected = jiwer.process_words(*map(list, zip(*pairs, strict=True)))
    assert [result[name] for name in ("substitutions", "deletions", "insertions")] == [
        expected.substitutions,
        expected.deletions,
        expected.insertions,
    ]


def test_the_interval_is_that_of_a_proportion_where_each_utterance_is_one_word():
    result = break_down_errors(
        [ScoredUtterance("a", "b" if number % 5 == 0 else "a", None, 1.0) for number in range(1000)], "basic"
    )
    half = 196 * np.sqrt(0.2 * 0.8 / 1000)
    assert result["wer_interval"] == pytest.approx([20 - half, 20 + half], abs=0.3)


def test_rates_by_speaker_and_by_length_and_in_characters_where_there_are_no_spaces():
    rows = [
        ScoredUtterance("你好世界", "你好世", "x", 1.9),
        ScoredUtterance("a b", "a b", "y", 2.0),
        ScoredUtterance("a b", "a c", "y", 30.0),
    ]
    result = break_down_errors(rows, "basic")
    assert (result["deletions"], result["substitutions"], result["words"]) == (1, 1, 8)
    assert {name: group["mer"] for name, group in result["by_speaker"].items()} == {"x": 25, "y": 25}
    assert {name: group["mer"] for name, group in result["by_length"].items()} == {
        "under 2 s": 25,
        "2 to 5 s": 0,
        "20 s or more": 50,
    }


def test_evaluate_prints_the_breakdown(finished, tmp_path):
    edit_rows(
        tmp_path / "valid.jsonl", lambda rows: [row | {"speaker": f"[b]\x1b{n % 2}"} for n, row in enumerate(rows)]
    )
    result = json.loads(command("evaluate", finished, "valid.jsonl", "--json").out)
    errors = result["substitutions"] + result["deletions"] + result["insertions"]
    assert 100 * errors / result["words"] == pytest.approx(result["wer"])
    shown = command("evaluate", finished, "valid.jsonl").out
    assert "95% interval" in shown and "[b]\\x1b1" in shown and "\x1b" not in shown

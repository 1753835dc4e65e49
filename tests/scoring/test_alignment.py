import json

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.scoring.alignment import Scored, align, details
from tests.support import command, edit_rows

WORDS = st.lists(st.sampled_from(["a", "b", "cc"]), min_size=1, max_size=8).map(" ".join)


@given(st.lists(st.tuples(WORDS, WORDS | st.just("")), min_size=1, max_size=4))
def test_the_kinds_of_error_are_jiwers_and_an_alignment_holds_both_texts(pairs):
    found = details([Scored(*pair, None, 1.0) for pair in pairs], "basic")
    theirs = jiwer.process_words(*map(list, zip(*pairs, strict=True)))
    assert [found[name] for name in ("substitutions", "deletions", "insertions")] == [
        theirs.substitutions,
        theirs.deletions,
        theirs.insertions,
    ]
    for pair in pairs:
        assert (
            tuple(" ".join(filter(None, side)) for side in list(zip(*align(*pair, "basic"), strict=True))[1:]) == pair
        )


def test_the_interval_is_that_of_a_proportion_where_each_utterance_is_one_word():
    found = details([Scored("a", "b" if number % 5 == 0 else "a", None, 1.0) for number in range(1000)], "basic")
    half = 196 * np.sqrt(0.2 * 0.8 / 1000)
    assert found["wer_interval"] == pytest.approx([20 - half, 20 + half], abs=0.3)


def test_rates_by_speaker_and_by_length_and_in_characters_where_there_are_no_spaces():
    rows = [Scored("你好世界", "你好世", "x", 1.9), Scored("a b", "a b", "y", 2.0), Scored("a b", "a c", "y", 30.0)]
    found = details(rows, "basic")
    assert (found["deletions"], found["substitutions"], found["words"]) == (1, 1, 8)
    assert {name: one["mer"] for name, one in found["by_speaker"].items()} == {"x": 25, "y": 25}
    assert {name: one["mer"] for name, one in found["by_length"].items()} == {
        "under 2 s": 25,
        "2 to 5 s": 0,
        "20 s or more": 50,
    }


def test_evaluate_prints_them(finished, tmp_path):
    edit_rows(
        tmp_path / "valid.jsonl", lambda rows: [row | {"speaker": f"[b]\x1b{n % 2}"} for n, row in enumerate(rows)]
    )
    found = json.loads(command("evaluate", finished, "valid.jsonl", "--json").out)
    errors = found["substitutions"] + found["deletions"] + found["insertions"]
    assert 100 * errors / found["words"] == pytest.approx(found["wer"])
    shown = command("evaluate", finished, "valid.jsonl").out
    assert "95% interval" in shown and "[b]\\x1b1" in shown and "\x1b" not in shown

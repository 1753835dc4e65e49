"""Finding the characters that are in a corpus by mistake."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.checks.rare_characters import CharacterCounts

SENTENCES = ["the quick brown fox", "jumps over a lazy dog", "it isn't far from here", "we meet at noon"]


def rare_among(texts):
    counts = CharacterCounts()
    for text in texts:
        counts.add(text)
    return counts.rare()


@pytest.mark.parametrize(
    ("texts", "rare"),
    [
        (SENTENCES[:1], ""),
        (["Votre numéro a été composé."], ""),
        (["съешь ещё этих мягких булок", "да выпей же чаю"], ""),
        (["今天天气很好", "我们去公园散步吧", "鳄鱼在河里游泳"], ""),
        (["今天天气很好"] * 5000 + ["鳄鱼", "𠮷好", "打开a股"], "𠮷a"),
        (["می\u200cخواهم به خانه بروم"] * 9, ""),
        (["the quick brown fox and the l\u0430zy dog"], "\u0430"),
        (SENTENCES * 2000 + ["a naïve § x\ufffd", "The end"], "ï§\ufffdT"),
        (["\ufeffone and all"] * 9, "\ufeff"),
        (["l’eau d’ici"] * 20 + ["l'eau"], "'"),
    ],
    ids=range(10),
)
def test_rare_characters_suit_the_script_and_the_size_of_the_corpus(texts, rare):
    assert rare_among(texts) == set(rare)


@given(st.lists(st.text(max_size=20), max_size=8), st.integers(0, 8))
def test_counting_characters_in_parts_changes_nothing(texts, cut):
    first, second = CharacterCounts(), CharacterCounts()
    for number, text in enumerate(texts):
        (first if number < cut else second).add(text)
    first.merge(second)
    assert first.rare() == rare_among(texts)

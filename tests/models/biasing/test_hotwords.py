"""Reading hotwords, finding them in a growing text, and scoring a set by them."""

import math
import random

import pytest

from accel_asr.errors import UserError
from accel_asr.models.biasing.bias import load_bias
from accel_asr.models.biasing.hotwords import Hotword, HotwordScorer, check_spelling, read_hotwords
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.biasing.spelling import find_alphabet, fold, read_token_texts
from accel_asr.models.components.vocabulary import Vocabulary, build_vocabulary
from accel_asr.scoring.breakdown import ScoredUtterance
from accel_asr.scoring.hotwords import score_hotwords


def phrases_in(path, content):
    path.write_bytes(content)
    return [hotword.text for hotword in read_hotwords(path)]


def total_score(phrases, pieces):
    scorer = HotwordScorer([Hotword(phrase, "") for phrase in phrases], weight=1.0)
    state, total = scorer.start, 0.0
    for piece in pieces:
        state, gain = scorer.advance(state, fold(piece))
        total += gain
    return total + scorer.finish(state)


@pytest.mark.parametrize(
    "content",
    [
        "Ada Lovelace\nZoë",
        "\ufeffAda Lovelace\r\nZoë\r\n",
        "Ada Lovelace\rZoë\r",
        "# Our names\n\n  Ada Lovelace \n\t\nZoë\nADA  LOVELACE\nZoe\u0308\n",
        "#\n'Ada Lovelace'\n‘Zoë’",
        '"Ada Lovelace";;\n;;\nZoë,\n',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_hotwords(tmp_path, content):
    assert phrases_in(tmp_path / "names.txt", content.encode()) == ["Ada Lovelace", "Zoë"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Ada\nZo\xeb\n", r"names.txt:2: this is not UTF-8"),
        ("Ada\n".encode("utf-16-le"), "not UTF-8 text"),
        (b"Ada\nBob, Eve\n", r"names.txt:2: .* several phrases"),
        (b"Ada\t3\n", r"names.txt:1: .* several phrases or columns"),
        (b"Ada :2.5\n", r"names.txt:1: .* no weight of its own"),
        (b"Ada\n---\n", r"names.txt:2: .* has no letter"),
        (b"\n\n", "without any phrase"),
        (b"a" * 201, r"names.txt:1: .* at most 200 characters"),
        (b"a\n" * 1_000_001, "at most 2 MB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        phrases_in(tmp_path / "names.txt", content)


def test_a_list_is_checked_like_a_file():
    with pytest.raises(UserError, match="several phrases"):
        read_hotwords(["Ada, Babbage, Turing"])


def test_auto_gives_a_model_with_subwords_a_lower_weight():
    def bonus(texts, tokens):
        bias = load_bias(BiasSection(hotwords=["ab"]), texts)
        state, total = bias.start, 0.0
        for token in tokens:
            state, gain = bias.advance(state, token)
            total += gain
        return total + bias.finish(state)

    assert (bonus(("", " ", "a", "b"), [2, 3]), bonus(("", " ab"), [1])) == (2 * 2.5, 2 * 1.25)


def test_turkish_capitals_match_both_their_letters():
    check_spelling(read_hotwords(["İstanbul", "Işık"]), find_alphabet("abiıklnsştu"))
    assert total_score(["Işık"], "ışık") == total_score(["İşık"], "işık") == 4


def test_only_letters_that_the_model_lacks_make_a_hotword_unspellable():
    alphabet = find_alphabet(["", " ", *"ABEILNO'"])
    check_spelling(read_hotwords(["O’Neil", "Bo-Bo", "lea."]), alphabet)
    with pytest.raises(UserError, match=r'cannot write "Béa 2", since no token has "2", "é"'):
        check_spelling(read_hotwords(["Bob", "Béa 2"]), alphabet)


def test_each_whole_hotword_earns_its_bonus_however_the_text_is_split():
    generator = random.Random(0)
    for _ in range(300):
        phrases = {" ".join(generator.choices(["a", "ab", "aab"], k=generator.randint(1, 3))) for _ in range(4)}
        words = generator.choices(["a", "ab", "aab", "b", "aba"], k=8)
        spans = [" ".join(words[start:stop]) for start in range(8) for stop in range(start + 1, 9)]
        letters = [len(span.replace(" ", "")) for span in spans if span in phrases]
        wanted = sum(min(max(count - math.log(len(phrases), 10), 0.5), 5) for count in letters)
        text = generator.choice([" ", ", ", "-"]).join(words).upper()
        cuts = sorted(generator.choices(range(len(text)), k=6))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert total_score(phrases, pieces) == pytest.approx(wanted)


def test_hotwords_in_a_script_without_spaces_match_anywhere():
    assert total_score(["北京"], "我在北京用") == 5
    assert total_score(["Py"], ["用", "py", "写"]) == 2
    assert total_score(["北京"], "北方的京") == 0


@pytest.mark.parametrize("token_type", ["char", "bpe"])
def test_the_tokens_texts_join_to_what_the_vocabulary_decodes(token_type):
    vocabulary = Vocabulary(build_vocabulary(["the cat sat", "a cat, 北京"], token_type, 24))
    texts = vocabulary.token_texts
    for seed in range(50):
        tokens = random.Random(seed).choices(range(len(vocabulary)), k=6)
        assert "".join(texts[token] for token in tokens).split() == vocabulary.decode(tokens).split()


def test_tokens_that_are_whole_words_each_start_one():
    def detokenize(tokens):
        return " ".join(filter(None, (["", "yes", "no"][token] for token in tokens)))

    assert read_token_texts(detokenize, 3) == ("", " yes", " no")


def test_recall_and_false_alarms_count_whole_phrases_in_each_utterance():
    pairs = [
        ("Ada Lovelace met Bob.", "ada lovelace met rob"),
        ("Bob and Bob", "bob"),
        ("adamant", "Ada Lovelace, bob, bobby"),
        ("我在北京", "我在北京"),
    ]
    rows = [ScoredUtterance(*pair, None, 1.0) for pair in pairs]
    scores = score_hotwords(rows, ["Ada Lovelace", "BOB", "北京"])
    assert scores == {"hotwords_spoken": 5, "hotword_recall": 60.0, "hotword_false_alarms": 2}
    assert score_hotwords(rows, ["Eve"])["hotword_recall"] is None

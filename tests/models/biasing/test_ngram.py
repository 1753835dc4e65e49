"""Opening n-gram models as people have them, and scoring with them."""

import gzip
import math
import pickle
import re
from pathlib import Path

import pytest

from accel_asr.errors import UserError
from accel_asr.models.biasing.ngram import NgramScorer
from accel_asr.models.biasing.spelling import find_alphabet, fold
from scripts.arpa import write_arpa

kenlm = pytest.importorskip("kenlm")

SENTENCES = ["the cat sat", "the cat ran", "a dog sat", "the dog"]
ALPHABET = find_alphabet("abcdefghijklmnopqrstuvwxyz北京大学")


def score(path, text, extra_words=()):
    scorer = NgramScorer(path, 1.0, 0.0, ALPHABET, extra_words)
    state, total = scorer.start, 0.0
    for character in text:
        state, gain = scorer.advance(state, fold(character))
        total += gain
    return total + scorer.finish(state)


@pytest.fixture
def arpa(tmp_path):
    return write_arpa(SENTENCES, tmp_path / "lm.arpa")


def test_the_model_that_the_scripts_build_sums_to_one(arpa):
    model = kenlm.Model(str(arpa))
    for context in ("", "the", "the cat", "sat dog"):
        words = ["the", "cat", "sat", "ran", "a", "dog", "unknown"]
        log_probs = [list(model.full_scores(f"{context} {word}"))[-2][0] for word in words]
        log_probs.append(list(model.full_scores(context))[-1][0])
        assert sum(10**log_prob for log_prob in log_probs) == pytest.approx(1, abs=1e-4)


def test_case_punctuation_and_the_files_form_change_no_score(tmp_path, arpa):
    wanted = pytest.approx(math.log(10) * kenlm.Model(str(arpa)).score("the dog ran"), abs=1e-4)
    content = arpa.read_bytes()
    forms = {
        "lm.arpa": content,
        "LM.ARPA.GZ": gzip.compress(content),
        "windows.lm": b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
        # `build_binary trie lm.arpa lm.trie` made this from the same sentences.
        "lm.bin": Path(__file__).with_name("lm.trie").read_bytes(),
        "titled.lm": b"Made by a toolkit\n\n" + content,
        "spaces.lm": content.replace(b"\t", b" "),
        "capitals.arpa": write_arpa(map(str.upper, SENTENCES), tmp_path / "capitals.arpa").read_bytes(),
    }
    for name, form in forms.items():
        (tmp_path / name).write_bytes(form)
        assert score(tmp_path / name, "The dog, ran.") == wanted, name


def test_a_hotword_that_the_model_lacks_is_scored_like_its_rarest_word(arpa):
    assert score(arpa, "the lovelace", ["lovelace"]) > score(arpa, "the lovelace") + 8 * 3
    assert score(arpa, "the lovelace", ["lovelace"]) < score(arpa, "the dog")


def test_words_that_cannot_occur_forbid_no_other_word(tmp_path, arpa):
    """SRILM lists a pause at -99, and leaves out <unk>."""
    srilm = tmp_path / "srilm.arpa"
    srilm.write_text(re.sub(r"\S+\t<unk>", "-99\t-pau-", arpa.read_text()))
    for extra_words in ([], ["lovelace"]):
        assert score(srilm, "the lovelace", extra_words) == pytest.approx(
            score(arpa, "the lovelace", extra_words), abs=2
        )


def test_each_character_of_a_script_without_spaces_is_a_word(tmp_path):
    characters = write_arpa(["北 京 大 学", "大 学"], tmp_path / "characters.arpa")
    assert score(characters, "北京") == pytest.approx(math.log(10) * kenlm.Model(str(characters)).score("北 京"))
    with pytest.raises(UserError, match="a space after each character"):
        score(write_arpa(["北京 大学"], tmp_path / "words.arpa"), "")


def test_a_file_that_is_no_fitting_model_is_refused(tmp_path, arpa):
    content = arpa.read_bytes()
    files = {
        "text.txt": (b"the cat sat\n", "neither an ARPA file nor"),
        "empty.arpa": (b"", "neither an ARPA file nor"),
        "model.pkl": (pickle.dumps(SENTENCES), "neither an ARPA file nor"),
        "cut.arpa": (content[:-40], "KenLM cannot load"),
        "cut.arpa.gz": (gzip.compress(content)[:40], "cannot read decode.lm"),
        "cut.bin": (b"mmap lm http://kheafield.com/code format version 5\n\0", "is cut short"),
        "latin.arpa": (content.replace(b"cat", b"c\xe4t"), "not UTF-8"),
        "unigrams.arpa": (write_arpa(SENTENCES, tmp_path / "one", order=1).read_bytes(), "at least a bigram"),
        "russian.arpa": (write_arpa(["да нет да", "ok"], tmp_path / "two").read_bytes(), 'spell 2 of the 3 .*"да"'),
    }
    for name, (content, message) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=f"{name}: .*{message}"):
            score(tmp_path / name, "")
    with pytest.raises(UserError, match="No such file"):
        score(tmp_path / "absent.arpa", "")

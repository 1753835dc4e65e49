import pytest

from accel_asr.errors import UserError
from accel_asr.models.components.vocabulary import PIECES_FILE, UNKNOWN, Vocabulary, build_vocabulary, read_vocabulary

TEXTS = ["the cat sat on the mat", "The Café is ＯＰＥＮ", "我们明天见面", "", "काम कम"] * 3


@pytest.mark.parametrize("token_type", ["char", "unigram", "bpe"])
def test_training_text_survives_encoding(token_type):
    vocabulary = Vocabulary(build_vocabulary(TEXTS, token_type, 1000))
    assert [vocabulary.decode(vocabulary.encode(text)) for text in TEXTS] == TEXTS
    assert (len(vocabulary.encode(TEXTS[0])) < len(TEXTS[0])) == (token_type != "char")
    assert UNKNOWN in vocabulary.encode("zebra") and "z" in "".join(vocabulary.find_unknown("zebra"))


def test_the_size_limits_subwords():
    assert len(Vocabulary(build_vocabulary(TEXTS, "bpe", 40))) == 40
    with pytest.raises(UserError, match="characters alone need"):
        build_vocabulary(TEXTS, "bpe", 10)


def test_vocabulary_files(tmp_path):
    built = build_vocabulary(TEXTS, "bpe", 40)
    (tmp_path / "own.model").write_bytes(built[PIECES_FILE])
    assert read_vocabulary(tmp_path / "own.model") == built
    (tmp_path / "own.txt").write_bytes("\ufeffb\r\n\r\na\r\n<space>\r\n".encode())
    assert Vocabulary(read_vocabulary(tmp_path / "own.txt")).tokens[3:] == [" ", "a", "b"]
    (tmp_path / "own.txt").write_text("a\nthe\n")
    with pytest.raises(UserError, match=r"own\.txt:2"):
        read_vocabulary(tmp_path / "own.txt")

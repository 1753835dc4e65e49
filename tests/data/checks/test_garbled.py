"""Recognising UTF-8 text that was read in another encoding."""

import pytest

from accel_asr.data.checks.garbled import intended_text


@pytest.mark.parametrize(
    ("text", "encoding", "is_garbled"),
    [
        ("Ã Ã©tÃ©", "utf-8", True),
        ("« L’ÉTÉ» déjà là", "cp1252", False),
        ("„Das macht Spaß“, sagte er im CAFÉ…", "utf-8", False),
        ("itâ€™s here â€” now", "utf-8", True),
        ("NÃO É SÃO PAULO", "utf-8", False),
        ("съешь ещё этих булок", "cp1251", False),
        ("联通", "gbk", False),
        ("été 你好", "utf-16", False),
        ("été 你好", "utf-8-sig", False),
    ],
    ids=range(9),
)
def test_only_garbled_text_is_reported_as_garbled(text, encoding, is_garbled):
    assert (intended_text(text, encoding) is not None) == is_garbled


@pytest.mark.parametrize(("text", "wrong_encoding"), [("un été", "cp1252"), ("да нет", "cp1251"), ("你好", "latin-1")])
def test_the_text_that_was_garbled_is_recovered(text, wrong_encoding):
    assert intended_text(text.encode().decode(wrong_encoding), wrong_encoding) == text

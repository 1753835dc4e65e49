"""Normalisation makes text that only looks different count as no error."""

import json
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.scoring import error_rates, normalize
from accel_asr.scoring.alignment import align
from scripts import tones
from tests.support import command, edit_rows, events, write_job

ZWNJ, ZWJ = "\u200c", "\u200d"


def wer(reference, hypothesis, normalizer="basic", language=None):
    return error_rates([(reference, hypothesis)], normalizer, [language])["wer"]


@pytest.mark.parametrize("language", [None, "tr", "en"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize(
    "pair",
    [
        ("IŞIK İYİ", "ışık iyi"),
        ("Irmak ILIK", "ırmak ılık"),
        ("İSTANBUL'DA", "istanbul’da"),
        ("i\u0307yi\u0307", "İyi"),  # as Python lowers it
        ("QIZ İŞLƏYİR", "qız işləyir"),
        ("STRASSE GROẞ", "straße groß"),
        ("Η ΟΔΟΣ, ΜΑΪΟΣ", "η οδός Μάιος"),
        ("λόγοσ", "λόγος"),
        ("Việt café", "việt CAFÉ"),
    ],
)
def test_another_case_or_composition_is_no_error(pair, form, language):
    first, second = unicodedata.normalize(form, pair[0]), pair[1]
    assert wer(first, second, language=language) == wer(second, first, language=language) == 0


@pytest.mark.parametrize(
    "pair", [("I THINK IT IS", "i think it is"), ("I live IN İzmir", "i live in izmir"), ("ŞI VIN", "şi vin")]
)
@pytest.mark.parametrize("normalizer", ["basic", "english"])
def test_other_languages_keep_their_capital_i(pair, normalizer):
    assert wer(*pair, normalizer) == 0


@pytest.mark.parametrize(
    "pair", [("kır", "kir"), ("KIR", "KİR"), ("kır", "KİR"), ("πότε", "ποτέ"), ("Η μέρα", "ή μέρα"), ("été", "ete")]
)
def test_another_letter_or_accent_is_an_error(pair):
    assert wer(*pair) > 0


@pytest.mark.parametrize("language", ["tr", "tr-TR", "tr_TR", "TUR", "Turkish", "TÜRKÇE", "<|tr|>", "az-Latn", "aze"])
def test_the_language_decides_a_capital_i_that_the_letters_leave_open(language):
    assert (wer("KIR", "kir", language=language), wer("KIR", "kır", language=language)) == (100, 0)
    assert wer("KIR", "kir", language="tra") == 0


@pytest.mark.parametrize("normalizer", ["basic", "english"])
def test_no_character_that_unicode_calls_ignorable_is_an_error(normalizer):
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    invisible = [*regex.findall(r"\p{Default_Ignorable_Code_Point}", everything), "\x7f", "\x92"]
    assert len(invisible) > 4000
    for start in range(0, len(invisible), 50):
        reference = " ".join(f"{mark}he{mark}llo{mark} {mark}" for mark in invisible[start : start + 50])
        assert normalize(reference, normalizer).split() == ["hello"] * len(invisible[start : start + 50])


@pytest.mark.parametrize("word", [f"می{ZWNJ}خواهم", f"क्{ZWJ}ष", f"क्{ZWNJ}ष", f"ශ්{ZWJ}රී", f"അവന്{ZWJ}"])
def test_a_joiner_that_is_part_of_the_spelling_is_kept(word):
    assert normalize(word, "basic") == word
    assert wer(word, word.replace(ZWNJ, "").replace(ZWJ, "")) == 100


def test_a_stray_joiner_is_no_error():
    assert wer(f"{ZWNJ}می{ZWNJ}{ZWNJ}\u200fخواهم{ZWNJ}، 👩{ZWJ}🔬", f"می{ZWNJ}خواهم") == 0


@pytest.mark.parametrize("normalizer", ["basic", "english"])
@pytest.mark.parametrize("mark", "\u02bc\u2019\u2018`\u00b4\uff07\u2032\u02bb\u02b9\u201b\ua78c")
def test_every_apostrophe_is_the_same(mark, normalizer):
    text = "don't take the dogs' 'bones' м'яч"
    assert wer(text.replace("'", mark), text, normalizer) == 0
    assert wer(f"we{mark}ll", "well", normalizer) > 0


@pytest.mark.parametrize(
    "pair",
    [
        ("hello，world", "hello, world"),
        ("我用iPhone、iPad也行，好", "我用iPhone, iPad也行好"),
        ("안녕，하세요", "안녕 하세요"),
        ("你好[noise]<unk>世界", "你好世界"),
        ("one[noise]two", "one two"),
        ("Ո՞վ է", "ով է"),
        ("كتـــاب", "كتاب"),
    ],
    ids=range(7),
)
def test_a_mark_or_a_tag_neither_joins_words_nor_splits_one(pair):
    assert error_rates([pair], "basic") == {"wer": 0, "cer": 0, "mer": 0}


def test_quotation_marks_in_chinese_are_no_characters():
    assert error_rates([("他说‘你好’了", "他说你好了")], "basic")["cer"] == 0


def test_the_none_normalizer_keeps_case_and_characters():
    text = "IŞIK it\u02bcs so\u00adft Straße"
    assert normalize(text, "none", "tr") == text


@given(st.text("aIıİiŞßΣςάΑ'’ʼ ,\u0301\u0307\u00adمی\u200c"), st.sampled_from([None, "tr"]), st.data())
def test_a_text_equals_its_decomposed_form_with_an_invisible_character_anywhere(text, language, data):
    other = unicodedata.normalize("NFD", text)
    place = data.draw(st.integers(0, len(other)))
    other = f"{other[:place]}\u200e{other[place:]}"
    assert {kind for kind, *_ in align(text, other, "basic", language)} <= {"equal"}


def test_the_rows_language_reaches_validation_evaluate_and_the_report(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1, "data.test": "valid.jsonl"})
    edit_rows(Path("valid.jsonl"), lambda rows: [row | {"target": "KIR", "language": "tr-TR"} for row in rows])
    decode = "accel_asr.models.conformer.family.ConformerFamily.decode"
    with mock.patch(decode, lambda self, model, inputs, settings: ["kir"] * len(inputs["waves"])):
        command("train", job)
        result = json.loads(command("evaluate", "run", "valid.jsonl", "--json").out)
    assert [events(tmp_path / "run", event)[0]["wer"] for event in ("valid", "average", "test")] == [100] * 3
    assert (result["wer"], result["substitutions"]) == (100, 7)
    command("report", "run", "-o", "report.html", "--no-audio")
    assert "kır → kir" in Path("report.html").read_text()


@pytest.mark.parametrize(("language", "expected"), [("Turkish", 100), ("en", 0)])
def test_the_jobs_language_applies_to_rows_without_one(tmp_path, tiny, language, expected):
    tones.write_corpus(tmp_path / "test.jsonl", ["a"])
    edit_rows(Path("test.jsonl"), lambda rows: [row | {"target": "KIR"} for row in rows])
    with mock.patch("accel_asr.models.whisper.family.WhisperFamily.decode", return_value=["kir"]):
        result = command("evaluate", tiny["whisper"], "test.jsonl", "--json", "--set", f"model.language={language}")
    assert json.loads(result.out)["wer"] == expected


@pytest.mark.parametrize(("normalizer", "expected"), [("basic", "hello it's café"), ("none", "Hello, it’s Café!")])
def test_timestamps_and_tags_are_never_scored(normalizer, expected):
    assert normalize("<|0.00|>Hello, [noise] it’s <unk> Cafe\u0301!", normalizer) == expected

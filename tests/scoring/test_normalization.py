"""Text that only looks different is no error, and a set with no reference word has no error rate."""

import json
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.export.card import Card
from accel_asr.reporting import evaluation
from accel_asr.scoring.alignment import Scored, align, details
from accel_asr.scoring.rates import error_rates, normalize
from scripts import tones
from tests.support import checked, checkpoints, command, edit_rows, events, refused, write_job

ZWNJ, ZWJ = "\u200c", "\u200d"
NO_RATES = {"wer": None, "cer": None, "mer": None}


def wer(reference, hypothesis, normalizer="basic", language=None):
    return error_rates([(reference, hypothesis)], normalizer, [language])["wer"]


def rates(scores):
    return {name: scores[name] for name in NO_RATES}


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
def test_the_language_settles_an_i_that_the_letters_do_not(language):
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


def test_none_still_changes_nothing():
    text = "IŞIK it\u02bcs so\u00adft Straße"
    assert normalize(text, "none", "tr") == text


@given(st.text("aIıİiŞßΣςάΑ'’ʼ ,\u0301\u0307\u00adمی\u200c"), st.sampled_from([None, "tr"]), st.data())
def test_a_text_equals_its_decomposed_form_with_an_invisible_character_anywhere(text, language, data):
    other = unicodedata.normalize("NFD", text)
    place = data.draw(st.integers(0, len(other)))
    other = f"{other[:place]}\u200e{other[place:]}"
    assert {kind for kind, *_ in align(text, other, "basic", language)} <= {"equal"}


@pytest.mark.parametrize("references", [[], [""], ["", "[noise] <unk>", "... ?", "\u200b"]])
def test_references_without_a_word_have_no_rates(references):
    assert error_rates([(reference, "a b") for reference in references], "basic") == NO_RATES


def test_a_group_without_a_word_has_no_rates_and_does_not_widen_the_interval():
    found = details([Scored("a b", "a c", "x", 1.0), Scored("", "", "y", 3.0)], "basic")
    assert rates(found["by_speaker"]["y"]) == rates(found["by_length"]["2 to 5 s"]) == NO_RATES
    assert found["wer_interval"] == [50, 50]
    about = {"model": "m", "utterances": 2, "decoder": "greedy", "normalizer": "basic", "wer": 50.0, "mer": 50.0}
    table = "\n".join(evaluation.format_evaluation(found | about)).splitlines()
    assert table[-1].split() == ["y", "1"]


def test_the_rows_language_reaches_validation_evaluate_and_the_report(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1, "data.test": "valid.jsonl"})
    edit_rows(Path("valid.jsonl"), lambda rows: [row | {"target": "KIR", "language": "tr-TR"} for row in rows])
    decode = "accel_asr.models.conformer.family.ConformerFamily.decode"
    with mock.patch(decode, lambda self, model, inputs, settings: ["kir"] * len(inputs["waves"])):
        command("train", job)
        found = json.loads(command("evaluate", "run", "valid.jsonl", "--json").out)
    assert [events(tmp_path / "run", event)[0]["wer"] for event in ("valid", "average", "test")] == [100] * 3
    assert (found["wer"], found["substitutions"]) == (100, 7)
    command("report", "run", "-o", "report.html", "--no-audio")
    assert "kır → kir" in Path("report.html").read_text()


@pytest.mark.parametrize(("language", "expected"), [("Turkish", 100), ("en", 0)])
def test_the_jobs_language_goes_for_rows_without_one(tmp_path, tiny, language, expected):
    tones.write_corpus(tmp_path / "test.jsonl", ["a"])
    edit_rows(Path("test.jsonl"), lambda rows: [row | {"target": "KIR"} for row in rows])
    with mock.patch("accel_asr.models.whisper.family.WhisperFamily.decode", return_value=["kir"]):
        found = command("evaluate", tiny["whisper"], "test.jsonl", "--json", "--set", f"model.language={language}")
    assert json.loads(found.out)["wer"] == expected


def test_a_run_is_not_ranked_by_a_set_without_a_word(tmp_path):
    job, run = write_job(tmp_path, {"data.test": "valid.jsonl", "train.patience": 1}), tmp_path / "run"
    edit_rows(Path("valid.jsonl"), lambda rows: [row | {"target": "[noise] ..."} for row in rows])
    warnings = checked(job)["warnings"]
    assert [warning.split(" (")[0] for warning in warnings if "no word" in warning] == [
        "The validation set",
        "The test set",
    ]
    trained = command("train", job)
    log = (run / "train.log").read_text()
    assert log.index("validation set (") < log.index("has no word in its references") < log.index("valid at step")
    assert "The test set (" in trained.err and "the latest checkpoint is the result" in trained.err
    assert [rates(line) for line in events(run, "valid") + events(run, "test")] == [NO_RATES] * 4
    assert "only blanks" not in trained.text and not (run / "average").exists()

    status = json.loads(command("status", run, "--json").out)
    assert (status["step"], status["best"], status["result"]["path"]) == (24, None, str(checkpoints(run)[-1]))
    assert "--last" in refused("average-best", run)
    averaged = command("average-best", run, "--last")
    assert rates(json.loads(command("evaluate", run, "valid.jsonl", "--json").out)) == NO_RATES
    evaluated = command("evaluate", run, "valid.jsonl")
    assert "has no word in its references" in evaluated.out
    command("report", run, "-o", "report.html", "--no-audio")
    card = Card("conformer", "onnx", [], [], [24], events(run, "test"), [], 16_000, "")
    assert "| no reference word |" in str(card)
    shown = [trained.text, averaged.text, evaluated.out, command("status", run).out, Path("report.html").read_text()]
    assert not any(regex.search(r"[WCM]ER \d", text) for text in shown)

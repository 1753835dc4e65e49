import json
import shutil
from pathlib import Path

import pytest
import soundfile
from playwright.sync_api import sync_playwright

import accel_asr
from accel_asr.inference.auditing.comparison import Comparison
from accel_asr.inference.auditing.evidence import Evidence
from accel_asr.inference.auditing.suspicion import judge
from accel_asr.models.transcript import Transcript, Word
from scripts import tones
from tests import voice
from tests.reporting.test_report import FLAGS, MARKUP
from tests.support import checked, command, edit_rows, read_rows, refused

SPOKEN = "abc dea bce ede dab cab ace bed"
WRONG = {
    1: ("abc dea bce ede", "missing words"),
    2: (f"{SPOKEN} cede dada ebb", "extra words"),
    3: ("cc aa cc aa cc aa cc aa cc aa cc", "other speech"),
    4: ("", "missing words"),
    5: (SPOKEN, "no speech"),
    6: (SPOKEN, "missing audio"),
}


@pytest.fixture
def manifest(tmp_path, tones_are_speech):
    """Row 0 is right in another style, 7 is silence with no text, and all after it are right."""
    manifest = tones.write_corpus(tmp_path / "rows.jsonl", [SPOKEN] * 12)
    texts = {0: "Abc, DEA bce — ede dab cab ace bed!", 7: ""} | {row: text for row, (text, _) in WRONG.items()}
    edit_rows(manifest, lambda rows: [row | {"target": texts.get(number, SPOKEN)} for number, row in enumerate(rows)])
    for row in (5, 7):
        soundfile.write(f"rows/{row}.wav", voice.hiss(2), voice.RATE)
    Path("rows/6.wav").unlink()
    return manifest


def test_it_ranks_every_row_gives_reasons_and_keeps_the_rest(listener, manifest):
    result = accel_asr.audit(listener, manifest, "audit")
    ranked = read_rows(result.ranked)
    assert {row["line"] - 1: (row["reference"], row["reason"]) for row in ranked[:6]} == WRONG
    assert [row["suspect"] for row in ranked] == [True] * 6 + [False] * 6 and (result.rows, result.suspects) == (12, 6)
    assert [row["score"] for row in ranked] == sorted((row["score"] for row in ranked), reverse=True)
    right = {"key": "rows-11", "file": str(manifest), "line": 12, "suspect": False, "reason": "", "score": 0}
    assert ranked[-1] == right | {"reference": SPOKEN, "hypothesis": SPOKEN}

    clean = shutil.copy(result.clean, "elsewhere.jsonl")
    assert [row["key"] for row in read_rows(clean)] == [f"rows-{row}" for row in (0, 7, 8, 9, 10, 11)]
    assert read_rows(clean)[0]["target"].startswith("Abc, DEA") and not checked(clean)["problems"]


def test_it_replaces_only_its_own_unchanged_results(listener, manifest):
    command("audit", listener, manifest, "-o", "audit")
    assert (
        json.loads(command("audit", listener, manifest, "-o", "audit", "--json").out)["reasons"]["missing words"] == 2
    )
    assert "is one of the inputs" in refused("audit", listener, "audit/clean.jsonl", "-o", "audit")
    edit_rows(Path("audit/clean.jsonl"), lambda rows: rows[1:])
    assert "is not overwritten" in refused("audit", listener, manifest, "-o", "audit")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_the_page_plays_each_suspect_and_keeps_text_as_text(listener, manifest, tmp_path):
    edit_rows(manifest, lambda rows: rows[3].update(key=f"</div>{MARKUP}", target=f"{MARKUP} " * 2))
    command("audit", listener, manifest, "-o", "audit")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser,
    ):
        page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        page.goto((tmp_path / "audit/audit.html").as_uri())
        assert [page.locator(name).count() for name in (".utterance", "audio", "img, script")] == [6, 5, 0]
        assert page.locator(".utterance", has_text=f"</div>{MARKUP}").count() == 1
        halved = page.locator(".utterance", has_text="rows-1")
        assert halved.locator("dd").all_inner_texts() == [WRONG[1][0], SPOKEN]
        assert halved.locator("ins").all_inner_texts() == ["dab cab ace bed"]
        seconds = halved.locator("audio").evaluate(
            "audio => (audio.muted = true, audio.play()).then(() => audio.duration)"
        )
        assert seconds == pytest.approx(soundfile.info("rows/1.wav").duration, abs=0.2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def evenly_timed(text, confidence):
    words = [Word(word, 0.5 * index, 0.5 * index + 0.4, confidence) for index, word in enumerate(text.split())]
    return Transcript(text, words=words)


def score_of(reference, hypothesis, own_confidence, reference_confidence):
    comparison = Comparison.of(reference, evenly_timed(hypothesis, own_confidence), None)
    return judge(Evidence(comparison, [(0, 9)], evenly_timed(reference, reference_confidence))).score


def test_hard_audio_ranks_below_a_wrong_transcript_that_has_fewer_errors():
    hard = score_of("the children walked slowly to the river", "de chillen wok slow lea two da reaver", 0.2, 0.05)
    wrong = score_of("the children walked slowly", "the children walked slowly to the river", 0.99, 0.01)
    assert hard < 0.1 and wrong > 0.5


@pytest.mark.parametrize(
    ("reference", "hypothesis", "styled"),
    [
        ("WELL I SAW 2 CATS", "Well, I saw two hats.", "Well, I saw two cats"),
        ("“Well, I saw them!”", "WELL I SAW THEN", "WELL I SAW THEM"),
        ("one two go", "13 go.", "one two go."),
    ],
)
def test_the_model_scores_the_reference_in_its_own_style(reference, hypothesis, styled):
    assert Comparison.of(reference, Transcript(hypothesis), None).reference_in_models_style() == styled

import json
import shutil
from pathlib import Path

import pytest
import soundfile
from playwright.sync_api import sync_playwright

from tests.support import command, edit_rows, refused, sets, train_a_talker, write_job

MARKUP = "<img src=x onerror=document.title=1>$x_$ {{ 7*7 }}"
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_the_page_is_whole_plays_its_audio_and_keeps_text_as_text(tmp_path):
    job = write_job(tmp_path, {"data.valid": {MARKUP: "valid.jsonl"}, "decode.normalize": "none", "train.epochs": 2})
    edit_rows(tmp_path / "valid.jsonl", lambda rows: rows[0].update(key=f"</div>{MARKUP}", target=f"a {MARKUP} " * 3))
    train_a_talker(job)
    train_a_talker(job, *sets({"output_dir": MARKUP, "seed": 7}))
    command("report", "run", MARKUP, "-o", "out/report.html")
    seconds = soundfile.info("valid/0.wav").duration
    shutil.rmtree("valid")

    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser,
    ):
        page, requested, complaints = browser.new_page(offline=True, viewport={"width": 400, "height": 800}), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((tmp_path / "out/report.html").as_uri())
        titles = [figure.get_attribute("aria-label") for figure in page.locator("figure:has(svg path)").all()]
        assert titles == ["Loss", "Validation WER", "Learning rate", "Throughput"]
        assert page.locator("#differences tr").all_inner_texts()[1:] == ["seed\t0\t7"]
        assert page.locator("img, script").count() == 0 and MARKUP in page.locator("#runs").inner_text()
        worst = page.locator(".utterance").first
        assert f"</div>{MARKUP}" in worst.inner_text() and "<img" in worst.locator("del").all_inner_texts()
        worst.locator("audio").click(position={"x": 20, "y": 15})
        played = (
            "audio => new Promise(done => "
            "audio.ended ? done(audio.currentTime) : audio.onended = () => done(audio.currentTime))"
        )
        assert not worst.locator("audio").evaluate("audio => audio.paused && !audio.ended")
        assert worst.locator("audio").evaluate(played) == pytest.approx(seconds, abs=0.2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in requested if not url.startswith("data:")] == [page.url] and not complaints


def test_it_counts_the_confusions_and_overwrites_only_a_report(finished):
    rows = [("one two three", "one too three"), ("two", "too"), ("six four", "six"), ("five", "five five")]
    lines = (
        {"step": 24, "key": "k", "reference": a, "hypothesis": b, "seconds": 1, "path": "gone.wav"} for a, b in rows
    )
    (finished / "hypotheses/test-test.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    command("report", finished)
    page = Path("report.html").read_text()
    assert "2 substitutions, 1 deletion, 1 insertion" in page and "two → too</bdi></td><td>2<" in page
    assert "can no longer be read" in page
    shutil.rmtree(finished / "hypotheses")
    command("report", finished)
    assert "no hypotheses yet" in Path("report.html").read_text()
    assert "is not overwritten" in refused("report", finished, "-o", "train.jsonl")

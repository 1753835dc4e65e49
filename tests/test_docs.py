import re

import pytest

from accel_asr.job.source import JobSource
from accel_asr.models.registry import resolve_job
from scripts import job_reference
from tests.support import ROOT, command, write_job


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_tables_of_keys_are_those_of_the_schema():
    assert job_reference.page() == job_reference.PAGE.read_text(), "run python -m scripts.job_reference"


def test_the_readmes_job_trains(tmp_path):
    write_job(tmp_path).write_text(code_blocks("README.md", "toml")[0])
    assert "Finished at step" in command("train", "job.toml", "--set", "train.steps=2").out


def test_the_documented_encoder_and_family_train(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    encoder, family = code_blocks("docs/models.md", "python")
    (tmp_path / "lstm.py").write_text(encoder)
    (tmp_path / "letters.py").write_text(family)
    write_job(tmp_path, base={"data.train": "train.jsonl", "data.valid": "valid.jsonl"})
    for name, setting in (("one", "model.encoder=lstm:Lstm"), ("two", "model.family=letters:Letters")):
        overrides = ["--set", "train.steps=2", "--set", setting, "--set", f"output_dir={name}"]
        assert "Finished at step" in command("train", "job.toml", *overrides).out


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_each_example_is_a_sound_job(path):
    assert resolve_job(JobSource(path)).output_dir == ROOT.resolve() / "runs" / path.stem


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []

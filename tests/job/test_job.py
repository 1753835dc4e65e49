from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.errors import UserError
from accel_asr.job.changes import flat_settings
from accel_asr.job.source import JobSource, to_toml
from accel_asr.models.resolution import resolve_job
from tests.support import ROOT, refused, write_job

SHORTEST = 'output_dir = "run"\n\n[data]\ntrain = "a.jsonl"\n\n[train]\nepochs = 2\n'


def job(text=SHORTEST, *overrides, path="jobs/job.toml"):
    return resolve_job(JobSource(Path(path), overrides, text=text))


def test_paths_start_at_the_file_but_those_of_set_at_the_current_folder(tmp_path):
    resolved = job(SHORTEST, "data.valid=v.jsonl", 'data.test={ noisy = "n.jsonl" }')
    assert resolved.data.train == [tmp_path / "jobs/a.jsonl"]
    assert resolved.data.valid == {"valid": tmp_path / "v.jsonl"}
    assert resolved.data.test == {"noisy": tmp_path / "n.jsonl"}


def test_an_override_replaces_its_alternative_key():
    resolved = job(SHORTEST, "train.steps=7", "data.batch_size=4", "model.freeze=encoder, ctc")
    assert (resolved.train.epochs, resolved.train.steps) == (None, 7)
    assert (resolved.data.batch_seconds, resolved.data.batch_size) == (None, 4)
    assert resolved.model.freeze == ["encoder", "ctc"]


def test_keywords_may_be_in_any_case():
    words = [
        "optim.name=AdamW",
        "train.precision=BF16",
        "model.size=Base",
        "checkpoint.metric=CER",
        "data.workers=Auto",
    ]
    words += ["model.family=Conformer", "decode.method=Beam"]
    assert flat_settings(job(SHORTEST, *words)) == flat_settings(job(SHORTEST, *map(str.lower, words)))


def test_a_resolved_job_reads_back_the_same_from_anywhere():
    first = job(SHORTEST, "train.valid_every=5 epochs", "checkpoint.every=0.5 hours", "model.size=base")
    assert flat_settings(job(to_toml(first), path="elsewhere/job.toml")) == flat_settings(first)


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf" + SHORTEST.encode(), SHORTEST.replace("\n", "\r\n").encode()])
def test_a_bom_and_crlf_change_nothing(tmp_path, saved):
    (tmp_path / "job.toml").write_bytes(saved)
    assert flat_settings(resolve_job(JobSource(Path("job.toml")))) == flat_settings(job(path="job.toml"))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("[optim]\nlearning_rate = 1", 'job.toml:9: [optim] has no key "learning_rate". Did you mean "lr"?'),
        ("lr = 1", 'job.toml:8: [train] has no key "lr". It belongs in [optim].'),
        ("[optimm]\nlr = 1", 'job.toml:8: a job has no key "optimm". Did you mean "optim"?'),
        ('[optim]\nlr = "fast"', 'job.toml:9: optim.lr should be a number, not "fast"'),
        ("[optim]\nlr = nan", "job.toml:9: optim.lr should be a finite number"),
        ("[optim]\nmomentum = 0.9", "momentum has no effect on adamw"),
        ("[optim\n", "job.toml:8: this is not valid TOML"),
        ("threads = 99999999999", "train.threads should be less than or equal to 1024"),
        ("[augment]\ntime_width = 99999999999999999999", "should fit in 64 bits"),
        ('[model]\ncode_dir = "x"', "model.code_dir has no effect"),
        ("steps = 5", "both epochs and steps"),
        ("patience = 2", "no data.valid"),
        ('valid_every = "often"', "job.toml:8: train.valid_every should be a number of steps"),
        ('[model]\nfamily = "wisper"', "job.toml:9: model.family should be one of conformer"),
        ('[model]\nfamily = "no.such:Family"', 'there is no module "no"'),
        ('[model]\npretrained = "x"', '[model] has no key "pretrained"'),
        ("[model]\nheads = 5", "multiple of twice the heads"),
        ('[checkpoint]\nmetric = "bleu"', 'job.toml:9: checkpoint.metric is "bleu"'),
        (
            '[model]\nctc_weight = 1.0\n[checkpoint]\nmetric = "acc"',
            'checkpoint.metric is "acc", but this model has only',
        ),
        ('[model]\nctc_weight = 1.0\n[decode]\nmethod = "rescore"', 'decode.method is "rescore"'),
        ('[checkpoint]\nmax_shard_size = "big"', "should be a size"),
        ('[log]\ntrackers = ["abacus"]', 'log.trackers: "abacus"'),
        ("", "a.jsonl: cannot read the manifest"),
    ],
)
def test_a_bad_job_gets_one_message_with_its_place_and_leaves_no_folder(tmp_path, more, message):
    (tmp_path / "job.toml").write_text(SHORTEST + more)
    error = refused("train", "job.toml")
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [("epochs", "--set takes section.key=value"), ("train.epoch=3", '--set: [train] has no key "epoch"')],
)
def test_a_bad_override_is_named(tmp_path, override, message):
    (tmp_path / "job.toml").write_text(SHORTEST)
    assert message in refused("train", "job.toml", "--set", override)


def test_a_missing_or_huge_job_is_refused(tmp_path):
    assert "job.toml: cannot read the job" in refused("train", "job.toml")
    (tmp_path / "job.toml").write_text("#" * 2_000_000)
    assert "cannot be a job file" in refused("train", "job.toml")


@given(
    st.sampled_from(sorted(flat_settings(job()))),
    st.sampled_from(["-1", "0", "1.5", "true", "x", '""', "[]", "[1]", '["a"]', "{}", "{a=1}", "inf", "1979-05-27"]),
)
def test_any_value_for_any_key_is_taken_or_refused_cleanly(key, value):
    try:
        taken = job(SHORTEST, f"{key}={value}")
    except UserError as error:
        assert key.split(".")[-1] in str(error) or key.split(".")[0] in str(error)
    else:
        assert flat_settings(job(to_toml(taken))) == flat_settings(taken)


def test_the_examples_are_valid():
    families = {resolve_job(JobSource(path)).model.family for path in (ROOT / "examples").glob("*.toml")}
    assert families == {"conformer", "whisper", "ctc", "transducer", "speech-llm", "funasr"}


def test_a_path_as_windows_writes_it_is_found(tmp_path):
    job = resolve_job(JobSource(write_job(tmp_path, {"data.train": ".\\train.jsonl", "output_dir": "runs\\a"})))
    assert (job.data.train, job.output_dir) == ([tmp_path / "train.jsonl"], tmp_path / "runs/a")


def test_a_changed_copy_of_a_source_leaves_the_original_as_it_was():
    source = JobSource(Path("job.toml"), ["data.valid=v.jsonl"], text=SHORTEST)
    before = flat_settings(resolve_job(source))
    changed = source.with_defaults({"train.epochs": 9, "optim.lr": 0.5}).with_section("log", {"trackers": []})
    assert flat_settings(resolve_job(changed)) == {**before, "optim.lr": 0.5, "log.trackers": []}
    assert flat_settings(resolve_job(source)) == before

"""The table of built-in families picks the family of a pretrained model."""

import subprocess
import sys
import tomllib

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

from accel_asr.models.audio_llm import architectures as audio_llm
from accel_asr.models.registry import FAMILIES, family_for_pretrained
from accel_asr.models.seq2seq import architectures as seq2seq
from accel_asr.models.transducer.family import AUTO_CLASSES
from tests.support import ROOT, command, refused, write_job


def test_the_ctc_family_takes_every_model_type_that_transformers_loads_for_ctc():
    assert set(MODEL_FOR_CTC_MAPPING_NAMES) <= set(FAMILIES["ctc"].model_types)


@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("whisper", "whisper"),
        ("hubert", "ctc"),
        ("parakeet", "ctc"),
        ("granite-ctc", "ctc"),
        ("tdt", "transducer"),
        ("rnnt", "transducer"),
        ("canary", "seq2seq"),
        ("qwen3-asr", "speech-llm"),
        ("granite-llm", "speech-llm"),
    ],
)
def test_a_models_config_picks_its_family(tiny, model, family):
    assert family_for_pretrained(tiny[model], "MODEL") == family


def test_an_architecture_that_no_family_takes_is_refused_by_name(tmp_path, tiny):
    write_job(tmp_path)
    expected = "is a llama model, which no family takes"
    assert expected in refused("transcribe", tiny["llama"], "valid/0.wav")
    assert expected in refused("init", "train.jsonl", "--pretrained", tiny["llama"], "-o", "new.toml")


def test_an_architecture_that_transformers_lacks_is_refused_by_name_too(tmp_path):
    (tmp_path / "future").mkdir()
    (tmp_path / "future/config.json").write_text('{"model_type": "next_year"}')
    message = refused("transcribe", "./future", "any.wav")
    assert "is a next_year model, which no family takes" in message and "canary" in message and "qwen3_asr" in message


def test_the_table_names_the_architectures_that_the_families_have():
    assert set(FAMILIES["seq2seq"].model_types) == set(seq2seq.ARCHITECTURES)
    assert set(FAMILIES["speech-llm"].model_types) == set(audio_llm.ARCHITECTURES)
    assert set(FAMILIES["transducer"].model_types) == set(AUTO_CLASSES)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["canary", "--set", "model.language=en"], {"family": "seq2seq", "language": "en"}),
        (["qwen3-asr"], {"family": "speech-llm"}),
        (["granite-llm", "--family", "speech-llm"], {"family": "speech-llm"}),
        (["granite-ctc"], {"family": "ctc"}),
        (["tdt"], {"family": "transducer"}),
    ],
)
def test_init_writes_a_job_for_a_model_by_its_name(tmp_path, tiny, arguments, expected):
    write_job(tmp_path)
    model, *more = arguments
    out = command("init", "train.jsonl", "--pretrained", tiny[model], *more, "-o", "new.toml").out
    section = tomllib.loads((tmp_path / "new.toml").read_text())["model"]
    assert (tmp_path / section.pop("pretrained")).resolve() == tiny[model] and section == expected
    assert "Memory: about" in out


def test_the_table_and_the_migration_do_not_import_torch():
    code = "import sys, accel_asr.models.registry, accel_asr.models.migration; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

"""The table of built-in families picks the family of a pretrained model."""

import subprocess
import sys

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

from accel_asr.models.registry import FAMILIES, family_for_pretrained
from tests.support import ROOT, refused, write_job


def test_the_ctc_family_takes_every_model_type_that_transformers_loads_for_ctc():
    assert set(MODEL_FOR_CTC_MAPPING_NAMES) <= set(FAMILIES["ctc"].model_types)


@pytest.mark.parametrize(("model", "family"), [("whisper", "whisper"), ("hubert", "ctc"), ("parakeet", "ctc")])
def test_a_models_config_picks_its_family(tiny, model, family):
    assert family_for_pretrained(tiny[model], "MODEL") == family


def test_an_architecture_that_no_family_takes_is_refused_by_name(tmp_path, tiny):
    write_job(tmp_path)
    expected = "is a llama model, which no family takes"
    assert expected in refused("transcribe", tiny["llama"], "valid/0.wav")
    assert expected in refused("init", "train.jsonl", "--pretrained", tiny["llama"], "-o", "new.toml")


def test_the_table_and_the_migration_do_not_import_torch():
    code = "import sys, accel_asr.models.registry, accel_asr.models.migration; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

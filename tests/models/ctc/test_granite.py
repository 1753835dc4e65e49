"""Granite Speech 5, whose encoder shares the head, and whose attention works within blocks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from accel_asr.data.manifests import read_manifest
from accel_asr.models.components.specaugment import SpecAugmentSection, spec_augment
from tests.models.ctc.test_ctc import job_for
from tests.models.support import untrained
from tests.models.tiny import LORA
from tests.support import command, edit_rows, events, refused, sets, tensors


@pytest.mark.parametrize("samples", [3000, 7000, 20_000])  # under a block in both layers, in one, and in neither
def test_the_loss_is_that_of_transformers(tmp_path, tiny, samples):
    family, model = untrained(job_for(tmp_path, tiny, "granite-ctc"))
    utterance = replace(read_manifest(tmp_path / "train.jsonl")[0], target="a")
    wave = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
    reference = transformers.AutoModelForCTC.from_pretrained(
        tiny["granite-ctc"], ctc_loss_reduction="sum", dtype=torch.float32
    )
    expected = reference(**family.extractor([wave]), labels=torch.tensor([family.vocabulary.encode("a")])).loss
    torch.testing.assert_close(model(**family.collate([utterance], [wave])).loss, expected)


def test_a_corpus_of_capitals_is_learnt_in_lower_case_though_the_subwords_have_capitals(tmp_path, tiny):
    job = job_for(tmp_path, tiny, "granite-ctc", "Ab")
    assert untrained(job)[0].vocabulary.case == "keep"
    edit_rows(tmp_path / "train.jsonl", lambda rows: [{**row, "target": row["target"].upper()} for row in rows])
    assert untrained(job)[0].vocabulary.case == "lower"


def test_lora_trains_and_saves_the_shared_head_only_for_new_tokens(tmp_path, tiny):
    job = job_for(tmp_path, tiny, "granite-ctc", lora=LORA)
    command("train", job, *sets({"output_dir": "kept", "train.valid_at_start": False}))
    assert all(".lora_" in name for name in tensors(tmp_path / "kept"))

    command("train", job_for(tmp_path, tiny, "granite-ctc", "aé", lora=LORA))
    assert {name for name in tensors(tmp_path / "run") if ".lora_" not in name} == {
        "encoder.out.weight",
        "encoder.out.bias",
    }
    assert tensors(tmp_path / "run")["encoder.out.weight"][-1].any()

    again = {"output_dir": "again", "model.init_from": "run", "train.steps": 1}
    assert '["encoder.out", "encoder.out_mid"]' in refused("train", job, *sets({**again, "model.vocabulary": "new"}))
    command("train", job, *sets(again))
    assert events(tmp_path / "again", "valid")[0]["loss"] == events(tmp_path / "run", "average")[-1]["loss"]


@pytest.mark.parametrize("options", [{}, {"lora": LORA, "vocabulary": "new"}])
def test_freezing_the_encoder_does_not_silently_freeze_a_head_that_must_learn(tmp_path, tiny, options):
    job = job_for(tmp_path, tiny, "granite-ctc", freeze=["encoder"], **options)
    assert '["encoder.input_linear", "encoder.layers"]' in refused("train", job)
    job = job_for(tmp_path, tiny, "granite-ctc", freeze=["encoder.input_linear", "encoder.layers"], **options)
    command("train", job, "--set", "train.valid_at_start=false")
    assert tensors(tmp_path / "run", "optimizer")["encoder.out.weight.exp_avg"].any()


def test_a_frequency_mask_covers_the_same_bins_in_each_stacked_frame():
    torch.manual_seed(0)
    masked = spec_augment(torch.ones(8, 5, 80), torch.full((8,), 5), SpecAugmentSection(time_masks=0), filter_banks=4)
    banks = masked.view(8, 5, 4, 20)
    assert not banks.all() and (banks == banks[:, :, :1]).all()

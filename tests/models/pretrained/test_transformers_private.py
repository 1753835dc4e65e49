"""Each private name of transformers that the package uses still exists, and still does what the package relies on."""

import pytest
import torch
import transformers

from accel_asr.models.pretrained import transformers_private


@pytest.mark.parametrize(("name", "shape"), [("wav2vec2", (1, 5000)), ("parakeet", (1, 57, 80))])
def test_the_counted_frames_are_those_of_a_forward_pass(tiny, name, shape):
    model = transformers.AutoModelForCTC.from_pretrained(tiny[name])
    frames = model(torch.randn(shape)).logits.shape[1]
    assert transformers_private.count_output_frames(model, torch.tensor([shape[1]])).tolist() == [frames]


def test_only_customised_generation_settings_keep_their_own_fields_when_loaded(tmp_path):
    settings = transformers.GenerationConfig.from_model_config(transformers.WhisperConfig())
    settings.lang_to_id = {"<|de|>": 7}
    settings.save_pretrained(tmp_path / "derived")
    transformers_private.mark_as_customised(settings)
    settings.save_pretrained(tmp_path / "customised")
    assert not hasattr(transformers.GenerationConfig.from_pretrained(tmp_path / "derived"), "lang_to_id")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "customised").lang_to_id == {"<|de|>": 7}


def test_a_model_names_the_tensors_that_its_files_may_lack(tiny):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tiny["whisper"])
    assert not transformers_private.may_be_unsaved(model, "model.encoder.conv1.weight")
    model._keys_to_ignore_on_load_missing = {*model._keys_to_ignore_on_load_missing, r"conv1\."}
    assert transformers_private.may_be_unsaved(model, "model.encoder.conv1.weight")

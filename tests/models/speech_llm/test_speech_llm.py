from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional as F

from accel_asr.data.manifests import read_manifest
from accel_asr.models.pretrained.options import BeamSection
from tests.models.support import inputs_of, untrained


def test_the_loss_is_on_the_transcript_only(tmp_path, tiny):
    family, model = untrained(tiny.job(tmp_path, "speech-llm", {"model.prompt": "x<audio>y", "model.chat": True}))
    utterance = replace(read_manifest(tmp_path / "train.jsonl")[0], target="a<|end|>")
    inputs, spelled = inputs_of(family, [utterance]), family.tokenizer.decode
    assert spelled(inputs["tokens"][~inputs["is_speech"]]) == "U:xy<|end|>A:a<|end|>"
    assert spelled(inputs["targets"]) == "a<|end|><|end|>" and family.count(inputs) == len("a<|end|>") + 1

    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny["llama"], dtype=torch.float32)
    embedded = torch.nn.functional.pad(model.embed(inputs), (0, 0, 0, 1))
    labels = torch.cat([torch.full((embedded.shape[1] - 9,), -100), inputs["targets"]])
    torch.testing.assert_close(model(**inputs).loss / 9, reference(inputs_embeds=embedded, labels=labels[None]).loss)


@pytest.mark.parametrize("encoder", ["whisper-30", "wav2vec2", "parakeet"])
@torch.no_grad()
def test_neighbours_in_a_batch_change_no_result(tmp_path, tiny, encoder):
    family, model = untrained(tiny.job(tmp_path, "speech-llm", {"model.encoder": encoder}))
    utterances, greedy = read_manifest(tmp_path / "train.jsonl")[:4], BeamSection(method="greedy")
    together, alone = inputs_of(family, utterances), [inputs_of(family, [utterance]) for utterance in utterances]
    assert len(set(together["prompt_lengths"])) > 1
    torch.testing.assert_close(model(**together).loss, sum(model(**inputs).loss for inputs in alone))
    assert family.decode(model, together, greedy) == [family.decode(model, inputs, greedy)[0] for inputs in alone]


def test_attention_gets_masks_that_a_gpus_fused_kernels_take(tmp_path, tiny):
    family, model = untrained(tiny.job(tmp_path, "speech-llm", {"model.encoder": "whisper-30"}))
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        model(**inputs_of(family, read_manifest(tmp_path / "train.jsonl")[:4]))
    assert {mask.stride(-1) for call in attention.call_args_list if (mask := call.kwargs["attn_mask"]) is not None} == {
        1
    }

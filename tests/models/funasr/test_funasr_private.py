"""Fails when a release of FunASR drops or changes an undocumented name that `funasr_private.py` uses."""

import pytest
import torch

from accel_asr.models.funasr import funasr_private
from tests.models.funasr.small import auto_model

pytestmark = [pytest.mark.funasr, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*CUDA")]


@pytest.mark.parametrize(
    ("role", "name"),
    [
        ("model", "Paraformer"),
        ("encoder", "SANMEncoder"),
        ("decoder", "TransformerDecoder"),
        ("predictor", "CifPredictorV2"),
        ("specaug", "SpecAug"),
        ("normalize", "UtteranceMVN"),
        ("adaptor", "Transformer"),
        ("tokenizer", "CharTokenizer"),
    ],
)
def test_classes_are_registered_by_role(role, name):
    assert isinstance(funasr_private.registered_classes(role)[name], type)


def test_short_names_expand_to_the_repositories_of_each_hub():
    assert funasr_private.expand_model_name("paraformer-zh", "ms").startswith("iic/")
    assert funasr_private.expand_model_name("paraformer-zh", "hf").startswith("funasr/")
    assert funasr_private.expand_model_name("acme/model", "hf") == "acme/model"


def test_tokens_are_joined_into_words():
    funasr_private.import_funasr()
    assert funasr_private.join_tokens(["wo@@", "rd", "two"]) == "word two"


@pytest.mark.parametrize("name", ["CifPredictor", "CifPredictorV2"])
def test_predictors_call_the_wrapped_cif_only_within_the_context(name):
    predictor = funasr_private.registered_classes("predictor")[name](idim=4, l_order=1, r_order=1)
    calls = []

    def wrap(cif):
        def counted(*arguments):
            calls.append(name)
            return cif(*arguments)

        return counted

    def predict():
        predictor(torch.randn(1, 20, 4), torch.tensor([[3, 4]]), torch.ones(1, 1, 20))

    with funasr_private.wrap_cif(wrap):
        predict()
    predict()
    assert calls == [name]


def test_a_conformer_has_block_lists_a_ctc_layer_and_a_beam_search(small):
    model = auto_model(small["conformer"]).model
    assert funasr_private.is_block_list(model.encoder.encoders)
    assert funasr_private.find_ctc_output_layer(model).out_features == model.vocab_size
    names = list(model.state_dict())
    search = funasr_private.take_beam_search(model, beam=2)
    with torch.no_grad():
        assert search(x=torch.randn(3, 16))[0].yseq[0] == model.sos
    assert list(model.state_dict()) == names


def test_sensevoice_picks_its_queries_by_the_ids_of_its_tags(small):
    loaded = auto_model(small["sensevoice"])
    model, sentencepiece = loaded.model, funasr_private.find_sentencepiece(loaded.kwargs["tokenizer"])
    built_in = (model.lid_int_dict, model.textnorm_int_dict)
    tag_ids = {tag: sentencepiece.piece_to_id(f"<|{tag}|>") for tag in ("zh", "en", "withitn", "woitn")}
    funasr_private.set_tag_ids(model, tag_ids)
    assert len(model.lid_int_dict) == 2 and model.lid_int_dict.items() <= built_in[0].items()
    assert model.textnorm_int_dict == built_in[1]
    assert "auto" in funasr_private.language_queries(model)

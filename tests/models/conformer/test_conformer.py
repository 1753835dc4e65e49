import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch

from accel_asr.data.utterance import Utterance
from accel_asr.models.components.features import Statistics
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.components.vocabulary import BOUNDARY, build_vocabulary
from accel_asr.models.conformer import ConformerOptions, search
from accel_asr.models.conformer.family import STATISTICS_FILE, ConformerFamily
from accel_asr.models.conformer.options import SearchSection
from scripts import tones

TEXTS = ["a", "abc de", "", "edcbaa"]


def family_with(letters=tones.LETTERS, **options):
    family = ConformerFamily(ConformerOptions(**options), SpecAugmentSection())
    statistics = Statistics([10.0] * 80, [4.0] * 80).to_bytes()
    family.restore({**build_vocabulary([letters], "char", 0), STATISTICS_FILE: statistics})
    torch.manual_seed(0)
    return family


def inputs_of(family, texts):
    waves = [tones.speak(text).astype(np.float32) for text in texts]
    return family.collate([Utterance(text, "", text) for text in texts], waves)


@pytest.mark.parametrize(("size", "tokens", "millions"), [("tiny", 500, 1), ("base", 4233, 46), ("large", 5000, 120)])
def test_sizes_are_as_named(size, tokens, millions):
    family = family_with("".join(chr(0x4E00 + number) for number in range(tokens)), size=size)
    count = sum(parameter.numel() for parameter in family.build().parameters())
    assert count / 1e6 == pytest.approx(millions, rel=0.03)


@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 1, "ctc_weight": 1.0}, {"subsampling": 8, "ctc_weight": 0.0}, {"feature_mean": "utterance"}],
)
@torch.no_grad()
def test_padding_changes_no_loss_and_no_hypothesis(options):
    family = family_with(layers=2, **options)
    model = family.build().eval()
    if model.ctc is not None:
        model.ctc.bias.zero_()  # or every hypothesis would be empty
    together, apart = inputs_of(family, TEXTS), [inputs_of(family, [text]) for text in TEXTS]
    assert model(**together).loss.item() == pytest.approx(sum(model(**one).loss.item() for one in apart), rel=1e-5)
    assert set(model(**together).metrics) == set(family.metrics)
    for method in family.methods:
        settings = SearchSection(method=method, beam=3)
        assert family.decode(model, together, settings) == [family.decode(model, one, settings)[0] for one in apart]


def test_every_parameter_gets_a_gradient():
    family = family_with(layers=1)
    model = family.build()
    model(**inputs_of(family, TEXTS)).loss.backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.abs().sum() > 0] == []


@pytest.mark.parametrize("seed", range(4))
def test_prefix_beam_gives_the_sums_over_all_paths(seed):
    log_probs = torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
    wanted = defaultdict(float)
    for path in itertools.product(range(3), repeat=5):
        label = tuple(token for token, _ in itertools.groupby(path) if token)
        wanted[label] += math.exp(log_probs[range(5), path].sum())
    (found,) = search.ctc_prefix_beam(log_probs[None], [5], beam=100)
    assert {label: math.exp(score) for label, score in found} == pytest.approx(wanted, rel=1e-4)
    assert found[0][0] == max(wanted, key=wanted.get)


def test_greedy_merges_repeats_and_stops_at_the_length():
    log_probs = torch.nn.functional.one_hot(torch.tensor([[3, 3, 0, 3, 4, 5]])).float()
    assert search.ctc_greedy(log_probs, [5]) == [(3, 3, 4)]


@torch.no_grad()
def test_rescoring_weighs_ctc_against_the_decoder_token_by_token():
    family = family_with(layers=1)
    model, inputs = family.build().eval(), inputs_of(family, ["abc"])
    memory, inside = model.encode(inputs["waves"], inputs["frames"])
    candidates = [((3, 4, 5, 6), -1.0), ((4, 4), -2.0), ((), -30.0), ((5,), -9.0)]

    def attention(label):
        steps = [(torch.tensor([[BOUNDARY, *label[:n]]]), token) for n, token in enumerate([*label, BOUNDARY])]
        return sum(model.decoder(before, memory, inside)[0, -1].log_softmax(-1)[token] for before, token in steps)

    picks = set()
    for weight in (0.0, 0.5, 1.0):
        wanted = max(candidates, key=lambda one, weight=weight: weight * one[1] + (1 - weight) * attention(one[0]))[0]
        assert search.rescore(model.decoder, memory, inside, [candidates], weight) == [wanted]
        picks.add(wanted)
    assert len(picks) == 3


def test_intermediate_ctc_mixes_in_the_loss_of_the_lower_half_and_only_in_training():
    def network(**options):
        family = family_with(dropout=0.0, ctc_weight=1.0, **options)
        family.augment = SpecAugmentSection(enabled=False)
        return family.build(), inputs_of(family, TEXTS)

    (model, inputs), (lower, _) = network(layers=4, intermediate_ctc=0.25), network(layers=2)
    lower.load_state_dict(model.state_dict(), strict=False)
    trained, top = model(**inputs).loss.item(), model.eval()(**inputs).loss.item()
    assert trained == pytest.approx(0.75 * top + 0.25 * lower(**inputs).loss.item(), rel=1e-5) and trained != top

import itertools
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from accel_asr.data.utterance import Utterance
from accel_asr.models.components.ctc_search import Hypothesis
from accel_asr.models.components.features import SHERPA_FEATURES, Statistics
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.components.vocabulary import BLANK, BOUNDARY, build_vocabulary
from accel_asr.models.conformer import ConformerOptions, encoder, search, subsampling
from accel_asr.models.conformer.dropout import Dropout
from accel_asr.models.conformer.family import FEATURE_SETTINGS_FILE, STATISTICS_FILE, ConformerFamily
from accel_asr.models.conformer.options import SearchSection
from scripts import tones

TEXTS = ["a", "abc de", "", "edcbaa"]


def family_with(letters=tones.LETTERS, **options):
    family = ConformerFamily(ConformerOptions(**options), SpecAugmentSection())
    statistics = Statistics([10.0] * 80, [4.0] * 80).to_bytes()
    features = {STATISTICS_FILE: statistics, FEATURE_SETTINGS_FILE: SHERPA_FEATURES.to_bytes()}
    family.restore({**build_vocabulary([letters], "char", 0), **features})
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
    [
        {},
        {"subsampling": 1, "ctc_weight": 1.0},
        {"subsampling": 8, "ctc_weight": 0.0},
        {"feature_mean": "utterance"},
        {"attention": False},
    ],
)
@torch.no_grad()
def test_padding_changes_no_loss_and_no_hypothesis(options):
    family = family_with(layers=2, **options)
    model = family.build().eval()
    if model.ctc is not None:
        model.ctc.bias.zero_()  # or every hypothesis would be empty
    together, apart = inputs_of(family, TEXTS), [inputs_of(family, [text]) for text in TEXTS]
    assert model(**together).loss.item() == pytest.approx(sum(model(**row).loss.item() for row in apart), rel=1e-5)
    assert set(model(**together).metrics) == set(family.metrics)
    for method in family.methods:
        settings = SearchSection(method=method, beam=3)
        assert family.decode(model, together, settings) == [family.decode(model, row, settings)[0] for row in apart]


def test_every_parameter_gets_a_gradient():
    family = family_with(layers=1)
    model = family.build()
    model(**inputs_of(family, TEXTS)).loss.backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.abs().sum() > 0] == []


@torch.no_grad()
def test_rescoring_weighs_ctc_against_the_decoder_token_by_token():
    family = family_with(layers=1)
    model, inputs = family.build().eval(), inputs_of(family, ["abc"])
    encoded, frame_mask = model.encode(inputs["waves"], inputs["frames"])
    candidates = [
        Hypothesis((3, 4, 5, 6), -1.0, 0.0),
        Hypothesis((4, 4), -2.0, 0.0),
        Hypothesis((), -30.0, 0.0),
        Hypothesis((5,), -9.0, 0.0),
    ]

    def attention(label):
        steps = [(torch.tensor([[BOUNDARY, *label[:n]]]), token) for n, token in enumerate([*label, BOUNDARY])]
        return sum(model.decoder(before, encoded, frame_mask)[0, -1].log_softmax(-1)[token] for before, token in steps)

    picks = set()
    for weight in (0.0, 0.5, 1.0):
        scores = {label: weight * log_prob + (1 - weight) * attention(label) for label, log_prob, _ in candidates}
        wanted = max(scores, key=scores.get)
        assert search.rescore(model.decoder, encoded, frame_mask, [candidates], weight) == [wanted]
        picks.add(wanted)
    assert len(picks) == 3
    favoured = [*candidates, Hypothesis((6,), -40.0, 99.0)]
    assert search.rescore(model.decoder, encoded, frame_mask, [favoured], 0.0) == [(6,)]


@torch.no_grad()
def test_a_wide_attention_beam_finds_the_best_of_all_labels():
    """The decoder is a table of log-probabilities for each prefix, which must end after three tokens."""
    text_tokens, vocabulary_size = [1, 3, 4], 5
    labels = [label for length in range(4) for label in itertools.product(text_tokens, repeat=length)]
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        table = {label: 2 * torch.randn(vocabulary_size, generator=generator) for label in labels}
        for label, logits in table.items():
            logits[BOUNDARY] += 99 if len(label) == 3 else -3
            logits[BLANK] = -99

        def decoder(tokens, encoded, frame_mask, last_only, table=table):
            return torch.stack([table.get(tuple(row[1:]), table[()]) for row in tokens.tolist()])

        scores = {
            label: sum(table[label[:step]].log_softmax(0)[token] for step, token in enumerate([*label, BOUNDARY]))
            for label in labels
        }
        best = search.attention_beam(decoder, torch.zeros(2, 4, 1), torch.ones(2, 4, dtype=torch.bool), beam=40)
        assert best == [max(scores, key=scores.get)] * 2


def test_intermediate_ctc_mixes_in_the_loss_of_the_lower_half_and_only_in_training():
    def network(**options):
        family = family_with(dropout=0.0, ctc_weight=1.0, **options)
        family.augment = SpecAugmentSection(enabled=False)
        return family.build(), inputs_of(family, TEXTS)

    (model, inputs), (lower, _) = network(layers=4, intermediate_ctc=0.25), network(layers=2)
    lower.load_state_dict(model.state_dict(), strict=False)
    trained, top = model(**inputs).loss.item(), model.eval()(**inputs).loss.item()
    assert trained == pytest.approx(0.75 * top + 0.25 * lower(**inputs).loss.item(), rel=1e-5) and trained != top


def test_the_cpus_shortcuts_give_the_gradients_of_the_plain_layers():
    family = family_with(layers=1, dropout=0.0, subsampling_channels=128)
    family.augment = SpecAugmentSection(enabled=False)
    model, inputs = family.build(), inputs_of(family, [*TEXTS, "abcde" * 9])
    for layer in model.encoder.subsampling.convolutions[::2]:
        torch.nn.init.normal_(layer.bias, std=0.1)

    def gradients():
        return torch.autograd.grad(model(**inputs).loss / 100, list(model.parameters()))

    with mock.patch.object(subsampling._TwoConvolutions, "apply", wraps=subsampling._TwoConvolutions.apply) as fused:
        quick = gradients()
        model.eval()
        with mock.patch.object(encoder, "apply_to_real_frames", lambda layer, x, frame_mask: layer(x)):
            plain = gradients()
    assert fused.call_count == 1 and len(fused.call_args.args[0]) > subsampling._CHUNK_POSITIONS
    torch.testing.assert_close(quick, plain, rtol=1e-3, atol=1e-5)


CONVOLUTIONS_IN_BF16 = """
import torch
from accel_asr.models.conformer.encoder import Convolution

torch.manual_seed(0)
cases = [(1, 16, 15, 3, 200), (2, 144, 15, 3, 202), (6, 96, 15, 7, 222), (16, 256, 15, 1, 208), (32, 512, 31, 1, 352)]
for threads, width, kernel, rows, frames in [*cases, (1, 16, 13, 3, 200), (6, 96, 13, 7, 222)]:
    torch.set_num_threads(threads)
    module, x, mask = Convolution(width, kernel), torch.randn(rows, frames, width), torch.ones(rows, frames).bool()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        module(x, mask)
    with torch.autocast("cpu", torch.bfloat16):
        output = module(x, mask).float()
    output.sum().backward()
    torch.testing.assert_close(output, module(x, mask), atol=0.1, rtol=0)
"""


def test_the_convolution_finishes_in_bf16_with_any_number_of_threads():
    # Only another process can be stopped if it hangs inside oneDNN.
    assert subprocess.run([sys.executable, "-c", CONVOLUTIONS_IN_BF16], timeout=60).returncode == 0


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_fast_dropout_drops_its_share_independently_and_keeps_the_mean(share):
    torch.manual_seed(0)
    dropped = Dropout(ConformerOptions(dropout=share))(torch.ones(100_000, 6))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    assert dropped.mean(0).tolist() == pytest.approx([1] * 6, abs=0.012)
    assert (dropped.T.corrcoef() - torch.eye(6)).abs().max() < 0.015


def test_cr_ctc_averages_two_masked_views_and_adds_their_divergence():
    family = family_with(layers=1, dropout=0.0, ctc_weight=1.0, ctc_consistency=0.5)
    model, inputs = family.build(), inputs_of(family, TEXTS)
    frame_counts, label_lengths = inputs["lengths"]
    torch.manual_seed(1)
    encoded, _ = model.encode(inputs["waves"], inputs["frames"], views=2)
    first, second = model.ctc_log_probs(encoded).chunk(2)
    expected = 0
    for view, teacher in ((first, second.detach()), (second, first.detach())):
        ctc = F.ctc_loss(view.transpose(0, 1), inputs["labels"], frame_counts, label_lengths, reduction="sum")
        divergence = sum(
            (teacher.exp() * (teacher - view))[row, :count].sum() for row, count in enumerate(frame_counts)
        )
        assert divergence > 0
        expected += (ctc + 0.5 * divergence) / 2
    for spare_rows in (0, 2):
        torch.manual_seed(1)
        loss = model(**inputs, spare_rows=spare_rows).loss
        gradients = [torch.autograd.grad(each, model.ctc.weight, retain_graph=True) for each in (loss, expected)]
        torch.testing.assert_close((loss, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("attention", [True, False])
def test_only_attention_lets_the_first_frame_hear_the_end_of_an_utterance(attention):
    family = family_with(layers=1, attention=attention)
    model, inputs = family.build().eval(), inputs_of(family, ["abcde" * 5])
    changed = inputs["waves"].clone()
    changed[:, -4000:] = 0
    first, second = (model.encode(waves, inputs["frames"])[0][0, 0] for waves in (inputs["waves"], changed))
    assert torch.equal(first, second) != attention

"""The beam search against a sum over all paths, which scores each whole text with KenLM's own `score`."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from accel_asr.models.biasing.bias import Bias, load_bias
from accel_asr.models.biasing.options import BiasSection
from accel_asr.models.components.ctc_search import ctc_greedy, ctc_prefix_beam
from scripts.arpa import write_arpa

VOCABULARIES = {
    "letters": ("", " ", "A", "B"),
    "subwords": (" a", "b", " ab", "", ""),  # two ways to spell "ab", and a special token beside the blank
    "trailing-spaces": ("", "a ", "a", "b "),
}
FRAMES = 5


def random_log_probs(seed, tokens, frames=FRAMES):
    return (3 * torch.randn(frames, tokens, generator=torch.Generator().manual_seed(seed))).log_softmax(-1)


def text_of(tokens, texts):
    return " ".join("".join(texts[token] for token in tokens).lower().split())


def sum_over_all_paths(log_probs, texts):
    totals, rows = defaultdict(float), log_probs.tolist()
    for path in itertools.product(range(len(texts)), repeat=len(rows)):
        probability = math.exp(sum(row[token] for row, token in zip(rows, path, strict=True)))
        totals[text_of([token for token, _ in itertools.groupby(path)], texts)] += probability
    return {text: math.log(total) for text, total in totals.items()}


def search(log_probs, bias, beam=1000):
    (hypotheses,) = ctc_prefix_beam(log_probs[None], [len(log_probs)], beam, bias)
    return {text_of(hypothesis.tokens, bias.token_texts): hypothesis.score for hypothesis in hypotheses}


@pytest.mark.parametrize("texts", VOCABULARIES.values(), ids=VOCABULARIES)
def test_a_wide_beam_gives_the_sums_over_all_paths(texts):
    for seed in range(8):
        log_probs = random_log_probs(seed, len(texts))
        wanted, found = sum_over_all_paths(log_probs, texts), search(log_probs, Bias(texts))
        assert found == pytest.approx(wanted, abs=1e-4)
        assert next(iter(found)) == max(wanted, key=wanted.get)


@pytest.mark.parametrize("texts", VOCABULARIES.values(), ids=VOCABULARIES)
@pytest.mark.parametrize("hotwords", [None, ["a b", "AB"]])
def test_a_wide_beam_gives_those_sums_with_a_language_model(tmp_path, texts, hotwords):
    kenlm = pytest.importorskip("kenlm")
    file = write_arpa(["a b", "ab a", "ab ab b", "b", "aa b a", "a b"], tmp_path / "lm.arpa")
    model = kenlm.Model(str(file))
    bias = load_bias(BiasSection(lm=file, lm_weight=1.3, word_bonus=0.4, hotwords=hotwords, hotword_weight=0.7), texts)

    def score_text(text):
        words = text.split()
        unknown_letters = sum(len(word) for word in words if word not in model)
        score = 1.3 * (math.log(10) * model.score(text) - math.log(30) * unknown_letters) + 0.4 * len(words)
        found = words.count("ab") + list(itertools.pairwise(words)).count(("a", "b")) if hotwords else 0
        return score + found * 0.7 * (2 - math.log(2, 10))

    changed = 0
    for seed in range(8):
        log_probs = random_log_probs(seed, len(texts))
        acoustic = sum_over_all_paths(log_probs, texts)
        wanted = {text: log_prob + score_text(text) for text, log_prob in acoustic.items()}
        found = search(log_probs, bias)
        assert found == pytest.approx(wanted, abs=1e-3)
        assert next(iter(found)) == max(wanted, key=wanted.get)
        changed += max(wanted, key=wanted.get) != max(acoustic, key=acoustic.get)
    assert changed


def test_a_narrow_beam_never_counts_a_path_twice():
    texts = VOCABULARIES["letters"]
    for seed in range(10):
        log_probs = random_log_probs(seed, len(texts), frames=7) / 3
        wanted = sum_over_all_paths(log_probs, texts)
        assert all(score <= wanted[text] + 1e-4 for text, score in search(log_probs, Bias(texts), beam=3).items())


@pytest.mark.parametrize("beam", [1, 8])
@pytest.mark.parametrize("doubt", [8.0, 15.0])
def test_the_start_of_a_long_hotword_costs_no_later_word(doubt, beam):
    texts = ("", " ", *"abcdefghijklmnopqrstuvwxyz")
    spoken = "she moved to massachusetts last year with her two children"
    path = [token for letter in spoken for token in (texts.index(letter), 0)]
    logits = doubt * torch.eye(len(texts))[path] + random_log_probs(0, len(texts), len(path)) / 10
    bias = load_bias(BiasSection(hotwords=["Massachusetts General Hospital"]), texts)
    assert next(iter(search(logits.log_softmax(-1), bias, beam))) == spoken


def test_padding_and_values_that_are_no_number_do_no_harm():
    texts = VOCABULARIES["letters"]
    log_probs = torch.stack([random_log_probs(0, 4), random_log_probs(1, 4), torch.full((FRAMES, 4), math.nan)])
    before = log_probs.clone()
    short, empty, broken = ctc_prefix_beam(log_probs, [3, 0, FRAMES], 4, Bias(texts))
    assert [short] == ctc_prefix_beam(log_probs[:1, :3], [3], 4, Bias(texts))
    assert empty == [((), 0.0, 0.0)] and broken
    torch.testing.assert_close(log_probs, before, equal_nan=True)


def test_greedy_merges_repeats_and_stops_at_the_length():
    log_probs = torch.nn.functional.one_hot(torch.tensor([[3, 3, 5, 3, 0, 4]])).float()
    assert ctc_greedy(log_probs, [5], blank=5) == [(3, 3, 0)]

import itertools
import math
from collections import defaultdict

import pytest
import torch

from accel_asr.models.components.ctc_search import ctc_greedy, ctc_prefix_beam


@pytest.mark.parametrize("seed", range(4))
def test_prefix_beam_gives_the_sums_over_all_paths(seed):
    log_probs = torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
    wanted = defaultdict(float)
    for path in itertools.product(range(3), repeat=5):
        label = tuple(token for token, _ in itertools.groupby(path) if token)
        wanted[label] += math.exp(log_probs[range(5), path].sum())
    (hypotheses,) = ctc_prefix_beam(log_probs[None], [5], beam=100)
    assert {label: math.exp(score) for label, score in hypotheses} == pytest.approx(wanted, rel=1e-4)
    assert hypotheses[0].tokens == max(wanted, key=wanted.get)


def test_greedy_merges_repeats_and_stops_at_the_length():
    log_probs = torch.nn.functional.one_hot(torch.tensor([[3, 3, 0, 3, 4, 5]])).float()
    assert ctc_greedy(log_probs, [5]) == [(3, 3, 4)]

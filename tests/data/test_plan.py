import itertools
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.plan import Plan, StepShape
from accel_asr.job import DataSection

lengths = st.lists(st.floats(0.01, 40), min_size=1, max_size=80).map(np.array)
budgets = st.one_of(
    st.floats(0.5, 200).map(lambda seconds: DataSection(train=[Path("a")], batch_seconds=seconds)),
    st.integers(1, 20).map(lambda size: DataSection(train=[Path("a")], batch_size=size)),
)


@given(lengths, budgets, st.integers(1, 5))
def test_an_epoch_holds_each_utterance_once_within_the_budget(seconds, budget, epoch):
    plan = Plan(seconds, budget, [0.9, 1.0, 1.1])
    batches = list(plan.epoch(epoch))
    assert len(batches) == len(plan)
    assert sorted(row for batch in batches for row in batch.rows) == list(range(len(seconds)))
    for batch in batches:
        if budget.batch_size:
            assert 1 <= len(batch.rows) <= budget.batch_size
        elif len(batch.rows) != 1:
            assert 0 < seconds[batch.rows].max() / batch.speed * len(batch.rows) <= budget.batch_seconds + 1e-6


@given(lengths, budgets, st.integers(1, 7), st.integers(1, 4), st.integers(0, 80))
def test_dealing_from_any_position_on_any_ranks_follows_the_one_plan(seconds, budget, size, ranks, position):
    plan, shape = Plan(seconds, budget), StepShape(size, ranks)
    position = min(position, len(plan))
    dealt = list(itertools.takewhile(lambda batch: batch.epoch < 3, plan.deal(shape, 1, position)))
    assert [batch for batch in dealt if not batch.filler] == [*list(plan.epoch(1))[position:], *plan.epoch(2)]
    assert len(dealt) % shape.slots == 0
    for start in range(0, len(dealt), shape.slots):
        step = dealt[start : start + shape.slots]
        assert len({batch.epoch for batch in step}) == 1 and 1 <= sum(not batch.filler for batch in step) <= size


def test_batches_change_with_the_epoch_and_the_seed_and_pad_little():
    seconds = np.random.default_rng(0).uniform(1, 20, 5000)
    budget = DataSection(train=[Path("a")], batch_seconds=200.0)
    first, second, reseeded = (
        {frozenset(batch.rows) for batch in Plan(seconds, budget, seed=seed).epoch(epoch)}
        for seed, epoch in [(0, 1), (0, 2), (1, 1)]
    )
    assert len(first & second) < 3 and len(first & reseeded) < 3
    assert seconds.sum() / sum(seconds[list(rows)].max() * len(rows) for rows in first) > 0.94

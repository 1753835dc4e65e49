import itertools
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.sampling.plan import BatchPlan, StepShape, buckets_of
from accel_asr.data.sampling.pools import RowRange
from accel_asr.job import DataSection
from scripts.bench import material

lengths = st.lists(st.floats(0.01, 40), min_size=1, max_size=80).map(np.array)
budgets = st.one_of(
    st.floats(0.5, 200).map(lambda seconds: DataSection(train=[Path("a")], batch_seconds=seconds)),
    st.integers(1, 20).map(lambda size: DataSection(train=[Path("a")], batch_size=size)),
)


@given(lengths, budgets, st.integers(1, 5))
def test_an_epoch_holds_each_utterance_once_within_the_budget(seconds, budget, epoch):
    plan = BatchPlan(seconds, budget, [0.9, 1.0, 1.1])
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
    plan, shape = BatchPlan(seconds, budget), StepShape(size, ranks)
    position = min(position, len(plan))
    dealt = list(itertools.takewhile(lambda batch: batch.epoch < 3, plan.batches_for_rank(shape, 1, position)))
    assert [batch for batch in dealt if not batch.filler] == [*list(plan.epoch(1))[position:], *plan.epoch(2)]
    assert len(dealt) % shape.slots == 0
    for start in range(0, len(dealt), shape.slots):
        step = dealt[start : start + shape.slots]
        assert len({batch.epoch for batch in step}) == 1 and 1 <= sum(not batch.filler for batch in step) <= size


def test_batches_change_with_the_epoch_and_the_seed_and_pad_little():
    seconds = np.random.default_rng(0).uniform(1, 20, 5000)
    budget = DataSection(train=[Path("a")], batch_seconds=200.0)
    first, second, reseeded = (
        {frozenset(batch.rows) for batch in BatchPlan(seconds, budget, seed=seed).epoch(epoch)}
        for seed, epoch in [(0, 1), (0, 2), (1, 1)]
    )
    assert len(first & second) < 3 and len(first & reseeded) < 3
    assert seconds.sum() / sum(seconds[list(rows)].max() * len(rows) for rows in first) > 0.94


@st.composite
def mixtures(draw):
    """Lengths, and the stretches of some corpora, weighted and packed or not."""
    seconds = draw(lengths)
    edges = sorted({0, len(seconds), *draw(st.lists(st.integers(0, len(seconds)), max_size=6))})
    weights = st.sampled_from([1.0, 1.0, 2.0, 0.5, 0.3, 1.5])
    return seconds, [RowRange(*pair, draw(weights), draw(st.booleans())) for pair in itertools.pairwise(edges)]


@given(mixtures(), budgets, st.integers(1, 5), st.integers(0, 200))
def test_with_weights_slices_and_shards_each_utterance_has_its_share_within_the_budget(mixture, budget, slices, start):
    seconds, stretches = mixture
    plan = BatchPlan(seconds, budget, [0.9, 1.1], stretches=stretches, slices=slices)
    epochs = [list(plan.epoch(epoch)) for epoch in range(1, 6)]
    counts = np.array([np.bincount([r for b in batches for r in b.rows], minlength=len(seconds)) for batches in epochs])
    assert {len(batches) for batches in epochs} == {len(plan)} and set(counts.sum(1)) == {plan.utterances}
    for one in stretches:
        own = counts[:, one.start : one.stop]
        assert int(one.weight) <= own.min() and own.max() <= math.ceil(one.weight) and own.sum(0).all()
        assert abs(own[0].sum() - one.weight * own.shape[1]) <= slices
    for batch in itertools.chain(*epochs):
        fits = len(batch.rows) <= (
            budget.batch_size or budget.batch_seconds / seconds[batch.rows].max() * batch.speed + 1e-6
        )
        assert len(batch.rows) == 1 or (batch.rows and fits)
    assert list(plan.epoch(2, start)) == epochs[1][start:]


@given(mixtures(), budgets, st.integers(1, 4), st.integers(1, 6), st.integers(1, 5))
def test_steps_hold_the_same_micro_batches_at_any_world_size(mixture, budget, slices, size, ranks):
    plan = BatchPlan(mixture[0], budget, stretches=mixture[1], slices=slices)

    def steps(shape):
        dealt = list(itertools.takewhile(lambda batch: batch.epoch < 3, plan.batches_for_rank(shape, 1, 0)))
        return [[b for b in dealt[at : at + shape.slots] if not b.filler] for at in range(0, len(dealt), shape.slots)]

    assert steps(StepShape(size, ranks)) == steps(StepShape(size, 1))


def rows_of(batches):
    return [row for batch in batches for row in batch.rows]


SECONDS = np.random.default_rng(0).uniform(1, 20, 20_000)
BUDGET = DataSection(train=[Path("a")], batch_seconds=200.0)


def test_a_weight_of_a_half_shows_the_other_half_next_and_then_draws_anew():
    plan = BatchPlan(SECONDS, BUDGET, stretches=[RowRange(0, 20_000, 0.5)])
    first, second, third = (set(rows_of(plan.epoch(epoch))) for epoch in (1, 2, 3))
    assert len(first) == len(second) == 10_000 and not first & second and 4000 < len(first & third) < 6000


def test_each_slice_is_a_fixed_and_fair_part_and_their_order_changes():
    plan, orders = BatchPlan(SECONDS, BUDGET, stretches=[RowRange(0, 16_000), RowRange(16_000, 20_000)], slices=8), []
    for epoch in (1, 2):
        turns = itertools.groupby(plan.epoch(epoch), lambda batch: plan.slice_at(batch.epoch, batch.index + 1))
        orders.append([frozenset(rows_of(batches)) for _, batches in turns])
    assert len(orders[0]) == 8 and set(orders[0]) == set(orders[1]) and orders[0] != orders[1]
    assert all(0.18 < np.mean(np.array(list(rows)) >= 16_000) < 0.22 for rows in orders[0])


def test_shards_are_shuffled_and_read_a_few_at_a_time():
    plan = BatchPlan(
        SECONDS, BUDGET, stretches=[RowRange(at, at + 1000, is_shard=True) for at in range(0, 20_000, 1000)]
    )
    orders = []
    for epoch in (1, 2):
        batches = list(plan.epoch(epoch))
        assert all(
            batch.rows == sorted(batch.rows) and batch.rows[0] // 1000 == batch.rows[-1] // 1000 for batch in batches
        )
        shards = [batch.rows[0] // 1000 for batch in batches]
        assert max(len(set(shards[:at]) & set(shards[at:])) for at in range(len(shards))) == 4
        assert SECONDS.sum() / sum(SECONDS[batch.rows].max() * len(batch.rows) for batch in batches) > 0.92
        orders.append(list(dict.fromkeys(shards)))
    assert set(orders[0][:4]) != set(orders[1][:4])


def test_the_plans_memory_follows_the_slice_also_late_in_an_epoch():
    seconds, peaks = np.tile(SECONDS, 25), []
    for slices in (1, 10):
        tracemalloc.start()
        plan = BatchPlan(seconds, BUDGET, slices=slices)
        assert next(plan.epoch(1, len(plan) - 3)).index == len(plan) - 3
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] / 6


@pytest.mark.parametrize("budget", [250, 1000])
def test_padding_stays_under_a_tenth_on_25_hours_even_when_shapes_are_few(budget):
    seconds = np.array(material.clip_seconds(20_000))
    plan = BatchPlan(seconds, DataSection(train=[Path()], batch_seconds=budget), (0.9, 1.0, 1.1))
    shapes = [(len(one.rows), buckets_of(seconds[one.rows]).max()) for one in plan.epoch(1)]
    assert seconds.sum() > 24.9 * 3600 and len(set(shapes)) < 50
    assert 1 - seconds.sum() / sum(rows * plan.longest[bucket] for rows, bucket in shapes) < 0.1
    assert {bucket: max(rows for rows, its in shapes if its == bucket) for _, bucket in shapes} == {
        bucket: rows for bucket, rows in enumerate(plan.most_rows) if rows
    }

"""The batch plan, against naive references written here and against the plans of the released version."""

import hashlib
import itertools
import json
import math
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.sampling.plan import BatchBudget, BatchPlan, StepShape
from accel_asr.data.sampling.pools import RowRange
from scripts.bench import material

SECONDS = np.random.default_rng(0).uniform(1, 20, 20_000)
BUDGET = BatchBudget(max_seconds=200.0)

lengths = st.lists(st.floats(0.01, 40), min_size=1, max_size=80).map(np.array)
speed_lists = st.sampled_from([(1.0,), (0.9, 1.0, 1.1), (0.9, 1.1), (1.2,)])
budgets = st.one_of(
    st.builds(
        BatchBudget, max_seconds=st.floats(0.5, 200), speeds=speed_lists, min_row_seconds=st.sampled_from([0, 5])
    ),
    st.builds(BatchBudget, max_rows=st.integers(1, 20), speeds=speed_lists),
)


@st.composite
def mixtures(draw):
    """Draws lengths, and row ranges that cover them with various weights, in shards or not."""
    seconds = draw(lengths)
    edges = sorted({0, len(seconds), *draw(st.lists(st.integers(0, len(seconds)), max_size=6))})
    weights = st.sampled_from([1.0, 1.0, 2.0, 0.5, 0.3, 1.5])
    return seconds, [RowRange(*pair, draw(weights), draw(st.booleans())) for pair in itertools.pairwise(edges)]


def rows_of(batches):
    return [row for batch in batches for row in batch.rows]


def naive_bucket(seconds):
    """Buckets end at 0.1 s, and then at every 10% more."""
    bucket = 0
    edge = 0.1
    while seconds > edge:
        bucket += 1
        edge *= 1.1
    return bucket


def naive_batches(seconds, budget):
    """Adds the utterances to a micro-batch one by one, the shortest first, until the next would exceed the budget.

    Returns the buckets of each micro-batch's rows. A row takes up as much as the longest utterance of its bucket.
    """
    longest = defaultdict(float)
    for length in seconds:
        longest[naive_bucket(length)] = max(longest[naive_bucket(length)], length)
    batches = [[]]
    for bucket in sorted(map(naive_bucket, seconds)):
        if budget.max_rows:
            room = budget.max_rows
        else:
            padded_seconds = max(longest[bucket] / min(1, *budget.speeds), budget.min_row_seconds, 0.1)
            room = budget.max_seconds / padded_seconds
        if batches[-1] and len(batches[-1]) + 1 > room:
            batches.append([])
        batches[-1].append(bucket)
    return batches


def is_within_budget(batch, seconds, budget):
    """An utterance that is over the budget by itself gets a micro-batch of its own."""
    if budget.max_rows:
        return 1 <= len(batch.rows) <= budget.max_rows
    # A row may be played at its own speed instead of the drawn one.
    padded_seconds = max(seconds[batch.rows].max() / min(batch.speed, 1), budget.min_row_seconds)
    return len(batch.rows) == 1 or padded_seconds * len(batch.rows) <= budget.max_seconds + 1e-6


@given(lengths, budgets, st.integers(0, 9), st.integers(1, 5))
def test_an_epoch_is_what_greedy_packing_by_length_gives(seconds, budget, seed, epoch):
    plan = BatchPlan(seconds, budget, seed)
    batches = list(plan.epoch(epoch))
    expected = naive_batches(seconds, budget)
    assert sorted(sorted(naive_bucket(seconds[row]) for row in batch.rows) for batch in batches) == sorted(expected)
    assert sorted(rows_of(batches)) == list(range(len(seconds)))
    assert [batch.index for batch in batches] == list(range(len(expected)))
    assert len(plan) == len(expected)


@given(lengths, budgets)
def test_the_sizes_that_the_plan_announces_are_those_of_greedy_packing(seconds, budget):
    """Padded shapes and the memory probe rely on these, without going through an epoch."""
    max_rows = Counter()
    for buckets in naive_batches(seconds, budget):
        max_rows[buckets[-1]] = max(max_rows[buckets[-1]], len(buckets))
    longest = {naive_bucket(length): length for length in sorted(seconds)}

    plan = BatchPlan(seconds, budget)
    assert {bucket: rows for bucket, rows in enumerate(plan.max_rows) if rows} == max_rows
    assert {bucket: length for bucket, length in enumerate(plan.longest_seconds) if length} == longest
    padded = [rows * max(longest[bucket], budget.min_row_seconds) for bucket, rows in max_rows.items()]
    assert plan.max_padded_seconds == max(padded)


@given(mixtures(), budgets, st.integers(1, 5))
def test_with_weights_slices_and_shards_each_utterance_has_its_share_within_the_budget(mixture, budget, slices):
    seconds, row_ranges = mixture
    plan = BatchPlan(seconds, budget, row_ranges=row_ranges, slices=slices)
    epochs = [list(plan.epoch(epoch)) for epoch in range(1, 6)]
    uses = np.array([np.bincount(rows_of(batches), minlength=len(seconds)) for batches in epochs])  # [epoch, row]
    assert {len(batches) for batches in epochs} == {len(plan)}
    assert set(uses.sum(axis=1)) == {plan.utterances}
    for row_range in row_ranges:
        range_uses = uses[:, row_range.start : row_range.stop]
        assert math.floor(row_range.weight) <= range_uses.min() and range_uses.max() <= math.ceil(row_range.weight)
        assert range_uses.sum(axis=0).all()
        assert abs(range_uses[0].sum() - row_range.weight * range_uses.shape[1]) <= slices
    assert all(is_within_budget(batch, seconds, budget) for batch in itertools.chain(*epochs))


@given(mixtures(), budgets, st.integers(1, 5), st.integers(0, 200))
def test_starting_inside_an_epoch_gives_what_skipping_through_it_gives(mixture, budget, slices, start):
    seconds, row_ranges = mixture
    unbroken = list(BatchPlan(seconds, budget, 3, row_ranges, slices).epoch(2))
    assert list(BatchPlan(seconds, budget, 3, row_ranges, slices).epoch(2, start)) == unbroken[start:]


@given(mixtures(), budgets, st.integers(1, 4), st.integers(1, 7), st.integers(1, 5), st.integers(0, 80))
def test_any_number_of_ranks_takes_the_steps_that_one_process_would(
    mixture, budget, slices, step_size, world_size, position
):
    seconds, row_ranges = mixture
    plan = BatchPlan(seconds, budget, row_ranges=row_ranges, slices=slices)
    expected_steps = []
    for batches in (list(plan.epoch(1))[position:], list(plan.epoch(2))):
        expected_steps += [batches[start : start + step_size] for start in range(0, len(batches), step_size)]

    # The ranks take the stream in turns, as Accelerate deals it. Each makes as few passes in a step as will do.
    passes = next(count for count in itertools.count(1) if count * world_size >= step_size)
    shape = StepShape(step_size, world_size)
    streams = [
        itertools.islice(plan.batches_with_fillers(shape, 1, position), rank, None, world_size)
        for rank in range(world_size)
    ]
    for expected in expected_steps:
        step = [next(stream) for _ in range(passes) for stream in streams]
        assert [batch for batch in step if not batch.filler] == expected
        # A filler from another step could make this step's gradient non-finite.
        assert all(batch.rows in [real.rows for real in expected] for batch in step)


# The digests of the plans that version 0.1.0 makes. Runs that it stopped resume wrongly if these change.
RELEASED_PLANS = {
    "plain": ({"max_seconds": 90.0}, None, 1, "386288aeee51d123"),
    "fixed size": ({"max_rows": 7, "speeds": (0.9, 1.0, 1.1)}, None, 1, "3b9c78d884e6ad24"),
    "padded by the model": ({"max_seconds": 90.0, "min_row_seconds": 10.0}, None, 3, "1ffc88d88f5cba9c"),
    "weights and shards": (
        {"max_seconds": 90.0, "speeds": (0.9, 1.0, 1.1)},
        [(0, 900, 2.3, False), (900, 1000, 0.4, False), (1000, 5500, 1.5, True), (5500, 6000, 1.0, True)],
        2,
        "42bcf410357a3c0e",
    ),
}


@pytest.mark.parametrize("case", RELEASED_PLANS)
def test_the_plan_is_the_one_that_the_released_version_makes(case):
    limits, ranges, slices, expected = RELEASED_PLANS[case]
    seconds = 0.5 + np.arange(6000) * 7919 % 1999 / 100
    row_ranges = ranges and [RowRange(*fields) for fields in ranges]
    plan = BatchPlan(seconds, BatchBudget(**limits), 5, row_ranges, slices)
    batches = [[batch.rows, batch.speed] for epoch in (1, 2, 4) for batch in plan.epoch(epoch)]
    assert hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:16] == expected


def test_batches_change_with_the_epoch_and_the_seed_and_pad_little():
    seconds = SECONDS[:5000]
    first, second, reseeded = (
        {frozenset(batch.rows) for batch in BatchPlan(seconds, BUDGET, seed).epoch(epoch)}
        for seed, epoch in [(0, 1), (0, 2), (1, 1)]
    )
    assert len(first & second) < 3 and len(first & reseeded) < 3
    assert seconds.sum() / sum(seconds[list(rows)].max() * len(rows) for rows in first) > 0.94


def test_lengths_and_speeds_are_spread_evenly_over_an_epoch():
    batches = list(BatchPlan(SECONDS, BatchBudget(max_seconds=200.0, speeds=(0.9, 1.0, 1.1))).epoch(1))
    longest = [SECONDS[batch.rows].max() for batch in batches]
    speeds = [batch.speed for batch in batches]
    assert abs(np.corrcoef(range(len(batches)), longest)[0, 1]) < 0.1
    assert abs(np.corrcoef(speeds, longest)[0, 1]) < 0.1
    for speed in (0.9, 1.0, 1.1):
        assert speeds.count(speed) / len(batches) == pytest.approx(1 / 3, abs=0.05)


def test_a_weight_of_a_half_shows_the_other_half_next_and_then_draws_again():
    plan = BatchPlan(SECONDS, BUDGET, row_ranges=[RowRange(0, 20_000, 0.5)])
    first, second, third = (set(rows_of(plan.epoch(epoch))) for epoch in (1, 2, 3))
    assert len(first) == len(second) == 10_000 and not first & second and 4000 < len(first & third) < 6000


def test_each_slice_is_a_fixed_and_even_sample_and_their_order_changes():
    plan = BatchPlan(SECONDS, BUDGET, row_ranges=[RowRange(0, 16_000), RowRange(16_000, 20_000)], slices=8)
    orders = []
    for epoch in (1, 2):
        order = []
        by_slice = itertools.groupby(plan.epoch(epoch), lambda batch: plan.slice_at(batch.epoch, batch.index + 1))
        for number, (progress, batches) in enumerate(by_slice, 1):
            batches = list(batches)
            assert progress == (number, 8, batches[-1].index + 1)
            order.append(frozenset(rows_of(batches)))
        orders.append(order)
    assert len(orders[0]) == 8 and set(orders[0]) == set(orders[1]) and orders[0] != orders[1]
    assert all(0.18 < np.mean(np.array(list(rows)) >= 16_000) < 0.22 for rows in orders[0])


def test_shards_are_shuffled_and_read_a_few_at_a_time():
    shard_ranges = [RowRange(start, start + 1000, is_shard=True) for start in range(0, 20_000, 1000)]
    plan = BatchPlan(SECONDS, BUDGET, row_ranges=shard_ranges)
    orders = []
    for epoch in (1, 2):
        batches = list(plan.epoch(epoch))
        assert all(batch.rows == sorted(batch.rows) for batch in batches)
        assert all(batch.rows[0] // 1000 == batch.rows[-1] // 1000 for batch in batches)
        shards = [batch.rows[0] // 1000 for batch in batches]
        open_shards = [len(set(shards[:position]) & set(shards[position:])) for position in range(len(shards))]
        assert max(open_shards) == 4
        assert SECONDS.sum() / sum(SECONDS[batch.rows].max() * len(batch.rows) for batch in batches) > 0.92
        orders.append(list(dict.fromkeys(shards)))
    assert set(orders[0][:4]) != set(orders[1][:4])


def test_the_plans_memory_follows_the_slice_also_late_in_an_epoch():
    seconds = np.tile(SECONDS, 25)
    peaks = []
    for slices in (1, 10):
        tracemalloc.start()
        plan = BatchPlan(seconds, BUDGET, slices=slices)
        assert next(plan.epoch(1, len(plan) - 3)).index == len(plan) - 3
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] / 6


@pytest.mark.parametrize("max_seconds", [250, 1000])
def test_padding_stays_under_a_tenth_on_25_hours_even_when_shapes_are_few(max_seconds):
    seconds = np.array(material.clip_seconds(20_000))
    assert seconds.sum() > 24.9 * 3600
    longest = {naive_bucket(length): length for length in sorted(seconds)}
    batches = BatchPlan(seconds, BatchBudget(max_seconds, speeds=(0.9, 1.0, 1.1))).epoch(1)
    shapes = [(len(batch.rows), longest[naive_bucket(seconds[batch.rows].max())]) for batch in batches]
    assert len(set(shapes)) < 50
    assert 1 - seconds.sum() / sum(rows * padded_seconds for rows, padded_seconds in shapes) < 0.1

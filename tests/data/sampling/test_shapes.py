import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.sampling.plan import BatchBudget, BatchPlan
from accel_asr.data.sampling.shapes import PaddedShapes, Shape
from scripts.bench.material import clip_seconds

RATE, SPEEDS = 16_000, [0.9, 1.0, 1.1]


def padded_epoch(seconds, budget, speeds, max_shapes):
    """Returns the plan's shapes, and for each micro-batch its shape before and after padding."""
    plan = BatchPlan(seconds, BatchBudget(**budget, speeds=speeds))
    shapes = PaddedShapes.of(plan, speeds, RATE, max_shapes)
    unpadded = [
        Shape(round(seconds[batch.rows].max() / batch.speed * RATE), len(batch.rows)) for batch in plan.epoch(1)
    ]
    return shapes, [(shape, shapes.fit(*shape)) for shape in unpadded]


@given(
    st.lists(st.floats(0.05, 40), min_size=1, max_size=300),
    st.one_of(st.builds(dict, max_seconds=st.floats(1, 300)), st.builds(dict, max_rows=st.integers(1, 40))),
    st.sampled_from([[1.0], SPEEDS, [1.2]]),
    st.sampled_from([None, 1, 4, 16]),
)
def test_every_micro_batch_fits_one_of_the_shapes(seconds, budget, speeds, max_shapes):
    shapes, pairs = padded_epoch(np.array(seconds), budget, speeds, max_shapes)
    assert all(padded.samples > unpadded.samples and padded.rows >= unpadded.rows for unpadded, padded in pairs)
    if max_shapes is None:
        assert all(padded.rows == unpadded.rows for unpadded, padded in pairs)
    else:
        assert {padded for _, padded in pairs} <= set(shapes.shapes) and len(shapes.shapes) <= max_shapes


@pytest.mark.parametrize(("max_shapes", "expected_max", "max_growth"), [(None, 150, 1.01), (16, 16, 1.3)])
def test_a_usual_corpus_takes_few_shapes_and_little_more_room(max_shapes, expected_max, max_growth):
    _, pairs = padded_epoch(np.array(clip_seconds(20_000)), {"max_seconds": 250.0}, SPEEDS, max_shapes)
    assert len({padded for _, padded in pairs}) <= expected_max < len({unpadded for unpadded, _ in pairs})
    assert sum(padded.size for _, padded in pairs) <= max_growth * sum(unpadded.size for unpadded, _ in pairs)


def test_audio_that_is_longer_than_its_manifest_said_keeps_its_own_shape():
    assert PaddedShapes([Shape(100, 4)], adds_rows=True).fit(120, 2) == Shape(120, 2)

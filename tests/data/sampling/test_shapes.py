import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.data.sampling.shapes import PaddedShapes, Shape
from accel_asr.job import DataSection
from scripts.bench.material import clip_seconds

RATE, SPEEDS = 16_000, [0.9, 1.0, 1.1]


def padded_epoch(seconds, budget, speeds, most):
    """Each micro-batch's own shape, and the one that it is padded to."""
    plan = BatchPlan(seconds, DataSection.model_construct(**budget), speeds)
    shapes = PaddedShapes.of(plan, speeds, RATE, most)
    own = [Shape(round(seconds[one.rows].max() / one.speed * RATE), len(one.rows)) for one in plan.epoch(1)]
    return shapes, [(shape, shapes.fit(*shape)) for shape in own]


@given(
    st.lists(st.floats(0.05, 40), min_size=1, max_size=300),
    st.one_of(st.builds(dict, batch_seconds=st.floats(1, 300)), st.builds(dict, batch_size=st.integers(1, 40))),
    st.sampled_from([[1.0], SPEEDS, [1.2]]),
    st.sampled_from([None, 1, 4, 16]),
)
def test_every_micro_batch_fits_one_of_the_shapes(seconds, budget, speeds, most):
    shapes, pairs = padded_epoch(np.array(seconds), budget, speeds, most)
    assert all(padded.samples > own.samples and padded.rows >= own.rows for own, padded in pairs)
    if most is None:
        assert all(padded.rows == own.rows for own, padded in pairs)
    else:
        assert {padded for _, padded in pairs} <= set(shapes.shapes) and len(shapes.shapes) <= most


@pytest.mark.parametrize(("most", "most_shapes", "most_growth"), [(None, 150, 1.01), (16, 16, 1.3)])
def test_a_usual_corpus_takes_few_shapes_and_little_more_room(most, most_shapes, most_growth):
    _, pairs = padded_epoch(np.array(clip_seconds(20_000)), {"batch_seconds": 250.0}, SPEEDS, most)
    assert len({padded for _, padded in pairs}) <= most_shapes < len({own for own, _ in pairs})
    assert sum(padded.size for _, padded in pairs) <= most_growth * sum(own.size for own, _ in pairs)


def test_audio_that_is_longer_than_its_manifest_said_keeps_its_own_shape():
    assert PaddedShapes([Shape(100, 4)], adds_rows=True).fit(120, 2) == Shape(120, 2)

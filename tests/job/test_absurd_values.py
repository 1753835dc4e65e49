"""A job with values that no machine could hold is refused by its key."""

from pathlib import Path

import pytest

from tests.support import refused, write_job


@pytest.mark.parametrize(
    "setting",
    [
        "decode.beam=1000000000",
        "model.layers=100000000",
        "model.width=1000000",
        "model.feed_forward=1000000000",
        "model.kernel=100000001",
        "augment.time_masks=1000000000",
        "train.accumulate=1000000000",
        "train.batches_per_step=1000000000",
        "seed=" + "[" * 5000,
    ],
    ids=lambda setting: setting[:30],
)
def test_an_absurd_number_is_refused_by_its_key(tmp_path, setting):
    assert setting.partition("=")[0] in refused("train", write_job(tmp_path), "--set", setting)


def test_a_model_that_no_machine_holds_is_refused_by_its_keys(tmp_path):
    assert "Lower model.width" in refused("train", write_job(tmp_path, {"model.width": 60_000, "model.layers": 1000}))


@pytest.mark.parametrize("text", ["a = " + "[" * 5000, "a." * 2000 + "a = 1", "seed = " + "9" * 5000], ids=len)
def test_a_job_that_python_could_not_hold_is_named(text):
    Path("job.toml").write_text(text)
    assert refused("train", "job.toml").startswith("Error: job.toml: ")

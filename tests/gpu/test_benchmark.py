"""The benchmark's trainers really train on CUDA, at a size that takes seconds."""

import pytest

from scripts import benchmark
from tests.gpu.support import IS_SIMULATED, as_a_t4
from tests.scripts.test_benchmark import measure_one_case

pytestmark = pytest.mark.matrix

STATE_BYTES_PER_PARAMETER = 16  # an fp32 weight, its gradient, and Adam's two moments


@pytest.mark.skipif(not IS_SIMULATED, reason="it sets the simulated device's capability")
@pytest.mark.parametrize(
    ("case", "asked_for", "expected"),
    [
        (benchmark.Case("micro", batch=2, clips=3, target=1.0, whisper_window="trimmed"), None, "fp16"),
        # The simulated device would take many minutes for this one in fp16.
        (benchmark.Case("base", batch=8, clips=3, target=1.0), "fp32", "fp32"),
    ],
    ids=["whisper", "conformer"],
)
def test_on_a_t4_both_trainers_hold_their_state_on_the_gpu(tmp_path, capfd, case, asked_for, expected):
    with pytest.MonkeyPatch.context() as patch, as_a_t4():
        patch.setenv("FAKE_CUDA_CAPABILITY", "7.5")
        result, start = measure_one_case(case, tmp_path, capfd, asked_for)
    assert (start["device"], start["precision"], start["compile"]) == ("cuda", expected, False)
    assert result["precision"] == expected
    assert result["peak_bytes"] > STATE_BYTES_PER_PARAMETER * result["parameters"]
    assert result["peer_peak_bytes"] > STATE_BYTES_PER_PARAMETER * result["peer_parameters"]

"""Carries a model's loss and metrics as sums and counts, so that a mean over any batches or ranks is exact."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from accel_asr.errors import RunError
from accel_asr.models.family import Output


def count_key(name: str) -> str:
    """Returns the key that holds the count for the sum called `name`."""
    return f"{name}/count"


def sums_from_output(output: Output, target_count: int, metrics: Sequence[str]) -> dict[str, Any]:
    """Flattens a model's output into entries such as `loss`, `loss/count`, `acc` and `acc/count`.

    `output.loss` is a sum over `target_count` targets, such as tokens. `metrics` are the names of the other metrics
    that the model's family (its kind, such as Whisper) has declared. Tensors stay on their device.

    Training adds up only the declared names. Any other metric would be lost silently, so it is an error.
    """
    if undeclared := output.metrics.keys() - set(metrics):
        raise RunError(
            f'The model returned the metric "{min(undeclared)}", which its family\'s `metrics` does not list.'
        )
    sums = {}
    for name, (total, count) in {"loss": (output.loss, target_count), **output.metrics}.items():
        sums[name] = _detach(total)
        sums[count_key(name)] = _detach(count)
    return sums


def _detach(value: Tensor | int) -> Tensor | int:
    return value.detach() if isinstance(value, Tensor) else value


def means_from_sums(sums: Mapping[str, float], metrics: Sequence[str]) -> dict[str, float | None]:
    """Divides each sum by its count. A mean with no count is None.

    `acc`, the decoder's token accuracy, is always in the result, because docs/commands.md promises it in every `train`
    and `valid` line of `metrics.jsonl`. It is None for a model that has no accuracy, such as a pure CTC model.
    """
    means: dict[str, float | None] = {}
    for name in ("loss", "acc", *metrics):
        count = sums.get(count_key(name))
        means[name] = sums[name] / count if count else None
    return means

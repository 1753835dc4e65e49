"""The weight of each sign of a wrong transcript, as `scripts.raw_data.fit_audit` wrote it."""

from collections.abc import Mapping, Sequence

# A sign has a weight for each kind of wrong transcript: swapped, halved, added, dropped, replaced.
Table = Mapping[str, Sequence[float]]

WITH_MODEL_SIGNS: Table = {
    "disagreement": (0.58, 0.75, -0.13, 0.06, -0.11),
    "extra": (0.88, -2.45, 2.48, -2.53, -0.16),
    "missing": (0.19, 3.08, -0.43, 3.81, 0.16),
    "length_ratio": (1.81, 3.31, 0.3, 2.62, 0.05),
    "length": (0.31, -2.45, 1.56, -0.18, 1.79),
    "doubt": (-1.64, -0.18, -2.23, -1.03, -0.99),
    "rejection": (2.52, 0.83, 2.03, 1.34, 3.1),
    "crowding": (1.72, -0.24, 2.4, 1.28, 1.26),
    "surely_missing": (0.1, 1.5, -1.35, 1.51, -0.46),
    "surely_different": (1.03, 0.27, 0.57, -0.13, 3.29),
    "bias": (-11.42, -1.95, -16.62, -10.24, -13.75),
}
TEXT_ONLY: Table = {
    "disagreement": (2.04, 0.9, -0.6, -0.38, 4.98),
    "extra": (1.61, -2.45, 4.3, -2.39, 0.47),
    "missing": (0.73, 4.52, -2.21, 5.0, 0.05),
    "length_ratio": (2.64, 3.59, 1.88, 2.27, 0.01),
    "length": (-0.04, -2.78, 0.64, -0.28, 1.48),
    "bias": (-7.82, -1.26, -9.74, -8.65, -8.33),
}

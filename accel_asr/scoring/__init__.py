"""Text normalisation, error rates and alignments. Checkpoints and families need them, so they lie below both."""

from accel_asr.scoring.rates import (
    RATES,
    UNITS,
    VERSION,
    differs_from_version_1,
    error_rates,
    errors_of,
    has_words,
    is_unspaced,
    join,
    normalize,
    normalize_pair,
)

__all__ = [
    "RATES",
    "UNITS",
    "VERSION",
    "differs_from_version_1",
    "error_rates",
    "errors_of",
    "has_words",
    "is_unspaced",
    "join",
    "normalize",
    "normalize_pair",
]

"""Scores transcripts against their references. It uses no model and no torch, so it is quick to import anywhere.

Start with `rates.py`, which computes the error rates. Most callers need only the names that are exported here.

- `normalization.py` removes the differences that are not errors, such as case and punctuation.
- `unspaced.py` handles the scripts that put no spaces between words, such as Chinese and Thai.
- `alignment.py` aligns one hypothesis with its reference.
- `breakdown.py` breaks a set's errors down by type, speaker and length.
- `hotwords.py` gives the recall of hotwords, and their false alarms.
- `style.py` measures how often hypotheses have capitals and punctuation.
- `version_1.py` tells whether the first release would have normalised a text differently.
"""

from accel_asr.scoring.normalization import has_words, normalize, normalize_pair
from accel_asr.scoring.rates import RATES, UNITS, VERSION, error_rates, errors_of
from accel_asr.scoring.style import style_shares
from accel_asr.scoring.unspaced import is_unspaced, join
from accel_asr.scoring.version_1 import differs_from_version_1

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
    "style_shares",
]

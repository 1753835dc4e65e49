import pytest

from accel_asr.errors import UserError
from accel_asr.utils.patterns import select

NAMES = ["llm.0.weight", "llm.1.bias", "llm_proj.weight", "ctc.bias"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("llm", NAMES[:2]), ("llm.", NAMES[:2]), ("llm*", NAMES[:3]), ("*.bias", NAMES[1::2]), ("llm.*.bias", NAMES[1:2])],
)
def test_patterns_match_at_dots(pattern, expected):
    assert select([pattern], {name: name for name in NAMES}, "model.freeze") == set(expected)


@pytest.mark.parametrize("pattern", ["ll", "module.llm", "weight", "llm.[01]"])
def test_a_pattern_that_matches_nothing_is_an_error(pattern):
    with pytest.raises(UserError, match=r"model\.freeze.*matches no tensor.*llm, llm_proj, ctc"):
        select([pattern], {name: name for name in NAMES}, "model.freeze")

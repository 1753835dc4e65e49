import jiwer
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.scoring.alignment import align

TEXTS = st.lists(st.sampled_from(["a", "b", "cc"]), max_size=8).map(" ".join)


@given(TEXTS.filter(bool), TEXTS)
def test_an_alignment_holds_both_texts_and_has_as_many_errors_as_jiwer_finds(reference, hypothesis):
    operations, reference_words, hypothesis_words = zip(*align(reference, hypothesis, "basic"), strict=True)
    assert " ".join(filter(None, reference_words)) == reference
    assert " ".join(filter(None, hypothesis_words)) == hypothesis
    expected = jiwer.process_words(reference, hypothesis)
    errors = sum(operation != "equal" for operation in operations)
    assert errors == expected.substitutions + expected.deletions + expected.insertions

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from accel_asr import scoring
from accel_asr.models.transcript import Transcript, Word
from accel_asr.reporting.subtitle_lines import make_cues
from accel_asr.reporting.transcripts import Format, format_transcript


def spoken(texts, pauses):
    words = []
    for text, pause in zip(texts, pauses, strict=False):
        start = (words[-1].end if words else 0) + pause
        words.append(Word(text, start, start + 0.25))
    text = scoring.join(word.word for word in words)
    return Transcript(text, [(words[0].start, words[-1].end, text)], words)


@given(
    st.lists(st.sampled_from(["a", "word,", "ends.", "extraordinarily", "我", "们。"]), min_size=1, max_size=80),
    st.lists(st.sampled_from([0, 0, 0, 0.1, 0.6, 4]), min_size=80, max_size=80),
)
def test_subtitles_hold_every_word_in_two_short_lines_and_never_overlap(texts, pauses):
    cues = make_cues(spoken(texts, pauses))
    assert "".join("".join(text.split()) for _, _, text in cues) == "".join(texts)
    times = [time for start, end, _ in cues for time in (start, end)]
    assert times == sorted(times)
    for start, end, text in cues:
        lines = text.split("\n")
        assert 0 < end - start <= 7 + 1e-9 and len(lines) <= 2 and max(map(cell_len, lines)) <= 42


def test_a_subtitle_ends_with_its_sentence_and_its_lines_are_even():
    text = "The first of these two sentences is quite a long one. The second is not much shorter than it."
    srt = format_transcript("", spoken(text.split(), [0] * 99), Format.SRT, with_words=False)
    assert srt == (
        "1\n00:00:00,000 --> 00:00:02,750\nThe first of these two\nsentences is quite a long one.\n\n"
        "2\n00:00:02,750 --> 00:00:04,750\nThe second is not much shorter than it.\n"
    )


def test_segments_keep_their_own_times():
    words = [Word("a", 0.9, 1.0), Word("b", 1.0, 2.6), Word("c", 2.6, 3.0)]
    segments = [(0.5, 2.0, "a b"), (2.5, 3.5, "c")]
    assert make_cues(Transcript("a b c", segments, words)) == make_cues(Transcript("a b c", segments)) == segments

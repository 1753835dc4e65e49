import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_asr import scoring
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.long_audio import Pieces
from accel_asr.data.utterance import Utterance
from scripts import tones
from tests.support import EAGER_CONFORMER, LEARNT, command, write_easy_corpus, write_job

RATE = 8000


def cut(utterance, longest):
    return Pieces.cut(Corpus.measured([utterance]), longest, longest).corpus.utterances


@settings(max_examples=25)
@given(st.integers(0, 999), st.floats(5, 12), st.sampled_from([None, 3.3]))
def test_pieces_cover_the_recording_and_no_cut_falls_in_a_word(seed, longest, offset):
    random, parts = np.random.default_rng(seed), []
    for _ in range(30):
        word = random.normal(0, random.uniform(0.03, 0.2), round(random.uniform(0.3, 1.5) * RATE))
        word[1000:1400] = 0  # the closure of a stop consonant
        parts += [word, np.zeros(round(random.uniform(0.2, 0.5) * RATE))]
    speech = np.concatenate([np.full(len(part), part.any()) for part in parts])
    soundfile.write("long.wav", np.concatenate(parts) + random.normal(0.01, 0.002, len(speech)), RATE)
    pieces = cut(Utterance("k", "long.wav", offset=offset), longest)
    ends = [piece.offset + piece.duration for piece in pieces]
    assert [piece.offset for piece in pieces] == pytest.approx([offset or 0, *ends[:-1]])
    assert ends[-1] == pytest.approx(len(speech) / RATE) and all(0.4 < piece.duration <= longest for piece in pieces)
    assert not any(speech[round(end * RATE)] for end in ends[:-2])  # the last cut must leave half a second


def test_memory_does_not_grow_with_the_recording():
    with soundfile.SoundFile("hour.wav", "w", RATE, 1) as file:
        for _ in range(60):
            file.write(np.zeros(60 * RATE))
    tracemalloc.start()
    pieces = cut(Utterance("k", "hour.wav"), 30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(pieces) == 121 and peak < 10_000_000  # the whole would take 115 MB


def test_a_long_recording_is_transcribed_and_scored_as_its_sentences_are(tmp_path):
    write_easy_corpus(tmp_path)
    command("train", write_job(tmp_path, LEARNT | EAGER_CONFORMER))
    sentences = tones.texts(60, seed=5)
    pause = np.random.default_rng(0).normal(0, 0.003, 4000)
    soundfile.write(
        "long.wav", np.concatenate([wave for text in sentences for wave in (tones.speak(text), pause)]), 16000
    )
    (text,) = command("transcribe", "run", "long.wav").out.splitlines()
    assert scoring.error_rates([("".join(sentences).replace(" ", ""), text.replace(" ", ""))], "none")["cer"] < 25
    (tmp_path / "long.jsonl").write_text(json.dumps({"source": "long.wav", "target": text}))
    scores = json.loads(command("evaluate", "run", "long.jsonl", "--json").out)
    assert (scores["cer"], scores["utterances"], scores["loss"]) == (0, 1, None)


def test_a_stop_need_not_wait_until_all_recordings_are_cut():
    soundfile.write("a.wav", np.zeros(8000 * 9), 8000)
    before_cutting = mock.Mock(side_effect=[None, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        Pieces.cut(Corpus.measured([Utterance("a", "a.wav")] * 3), 4, 4, before_cutting)
    assert before_cutting.call_count == 2

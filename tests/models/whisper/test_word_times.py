import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.utterance import Utterance
from accel_asr.models.whisper import word_times
from tests import voice
from tests.models.support import untrained


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_warping_finds_the_best_of_all_rising_paths(positions, frames, seed):
    attention = np.random.default_rng(seed).normal(size=(positions, frames)).astype(np.float32)

    def collected(starts):
        return sum(
            row[start:end].sum() for row, start, end in zip(attention, starts, [*starts[1:], frames], strict=True)
        )

    later_starts = itertools.combinations_with_replacement(range(frames + 1), positions - 1)
    best = max(collected([0, *starts]) for starts in later_starts)
    assert collected(word_times.warp(attention)) == pytest.approx(best, abs=1e-5)


def test_the_attention_and_the_probabilities_are_those_of_transformers(tmp_path, tiny, monkeypatch):
    family, model = untrained(tiny.job(tmp_path, "whisper", {"model.pretrained": "whisper-30"}))
    weights = []
    sharpen = word_times._sharpen
    monkeypatch.setattr(word_times, "_sharpen", lambda heads: weights.append(heads) or sharpen(heads))
    inputs = family.collate([Utterance("a", "a", "ab cd")], [voice.talk(1.0)])
    with torch.no_grad():
        (transcript,) = family.align(model, inputs)
        model.hf_model.set_attn_implementation("eager")
        tokens = inputs["tokens"]
        output = model.hf_model(encoder_outputs=(inputs["encoded"],), decoder_input_ids=tokens, output_attentions=True)

    expected = output.cross_attentions[-1][0, :, 3:, :50]  # from the end of the prefix, over the second of audio
    torch.testing.assert_close(weights[-1], expected / expected.sum(-1, keepdim=True))
    end = family.vocabulary.end
    targets = [*tokens[0, 4:].tolist(), end]
    log_probs = output.logits[0, 3:, : end + 1].log_softmax(-1)[range(len(targets)), targets]
    # The first token is the space before the text. The end token counts towards the last word.
    assert np.log([word.confidence for word in transcript.words]).sum() == pytest.approx(
        log_probs[1:].sum().item(), rel=1e-4
    )


def test_a_word_leaves_the_silence_beside_it(tmp_path, tiny, monkeypatch):
    family, model = untrained(tiny.job(tmp_path, "whisper", {"model.pretrained": "whisper-30"}))
    wave = np.concatenate([voice.hiss(2), voice.talk(1), voice.hiss(2)])
    monkeypatch.setattr(word_times, "warp", lambda attention: np.array([0] * (len(attention) - 1) + [250]))
    with torch.no_grad():
        (transcript,) = family.align(model, family.collate([Utterance("a", "a", "a")], [wave]))
    (word,) = transcript.words
    assert (word.start, word.end) == pytest.approx((2, 3), abs=0.2)

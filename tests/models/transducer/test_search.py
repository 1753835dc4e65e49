"""Greedy decoding against transformers, beam search against every path, and the times and scores of both."""

import math
from collections import defaultdict

import pytest
import torch
import transformers

from accel_asr.models.biasing.bias import Bias
from accel_asr.models.biasing.hotwords import Hotword, HotwordScorer
from accel_asr.models.components.specaugment import SpecAugmentSection
from accel_asr.models.pretrained.encoder_inputs import EncoderRunner
from accel_asr.models.transducer.beam_search import beam_search
from accel_asr.models.transducer.greedy_search import greedy_search
from accel_asr.models.transducer.network import Network
from accel_asr.models.transducer.word_times import Token, to_transcript
from tests.models.tiny import random_transducer

pytestmark = pytest.mark.parametrize("kind", ["tdt", "rnnt"])
NO_BIAS = Bias(("a",) * 12)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def network_of(kind, tokens, seed, **settings):
    torch.manual_seed(seed)
    model = random_transducer(kind, tokens, **settings).eval()
    runner = EncoderRunner(model.config, transformers.ParakeetFeatureExtractor(), 0.04, SpecAugmentSection())
    return Network(model, runner).eval()


def test_greedy_gives_the_tokens_frames_and_durations_of_transformers(kind):
    network = network_of(kind, 12, seed=1)
    model, features = network.hf_model, torch.randn(4, 90, 80)
    mask = (torch.arange(90) < torch.tensor([[90], [3], [41], [70]])).long()
    encoded = model.get_audio_features(features, mask)
    rows = greedy_search(network, encoded.pooler_output, encoded.attention_mask.sum(1).tolist())
    assert len({token.id for row in rows for token in row}) > 2
    for row, tokens in enumerate(rows):
        suppressed = list(range(12, 17)) if kind == "tdt" else None
        settings = {"decoder_start_token_id": 11, "suppress_tokens": suppressed, "max_new_tokens": 999}
        output = model.generate(features[[row]], attention_mask=mask[[row]], **settings)
        moves = output.durations[0]
        steps = zip(output.sequences[0].tolist(), (moves.cumsum(0) - moves).tolist(), moves.tolist(), strict=True)
        expected = [(token, frame, moved if kind == "tdt" else 0) for token, frame, moved in steps if token != 11]
        assert [token[:3] for token in tokens] == expected


@pytest.mark.parametrize("search", [greedy_search, lambda *arguments: beam_search(*arguments, 3, NO_BIAS)])
def test_a_search_ignores_its_batch_and_gives_the_models_own_scores(kind, search):
    network = network_of(kind, 12, seed=1, max_symbols_per_step=3)
    encoded, frames = 2 * torch.randn(3, 9, 16), [9, 1, 5]
    rows = search(network, encoded, frames)
    assert rows[0] and rows[2]
    for row, tokens in enumerate(rows):
        (alone,) = search(network, encoded[[row], : frames[row]], [frames[row]])
        assert [token[:3] for token in tokens] == [token[:3] for token in alone]
        decoded = network.decoder(torch.tensor([[11, *(token.id for token in tokens)]]))[0]
        for written, token in enumerate(tokens):
            logits = network.hf_model.joint(decoded[written], encoded[row, token.frame])[:12]
            assert token.score == pytest.approx(logits.log_softmax(0)[token.id].item(), abs=1e-4)


@pytest.mark.parametrize("search", [greedy_search, lambda *arguments: beam_search(*arguments, 2, NO_BIAS)])
def test_a_model_that_never_moves_on_is_made_to(kind, search):
    network = network_of(kind, 12, seed=0, max_symbols_per_step=3)
    network.joint.head.bias[[4, 12] if kind == "tdt" else 4] = 100
    (tokens,) = search(network, torch.zeros(1, 2, 16), [2])
    assert [(token.id, token.frame) for token in tokens] == [(4, 0)] * 3 + [(4, 1)] * 3


def probabilities_of_all_texts(network, encoded):
    """Walks every path on which a decoder can go, with at most two tokens on a frame."""
    totals, blank = defaultdict(float), network.blank

    def walk(text, frame, on_frame, probability):
        if frame >= len(encoded):
            totals[text] += probability
            return
        logits = network.hf_model.joint(network.decoder(torch.tensor([[blank, *text]]))[0, -1], encoded[frame])
        durations = list(enumerate(logits[blank + 1 :].softmax(0).tolist())) or [(0, 1.0)]
        for token, token_share in enumerate(logits[: blank + 1].softmax(0).tolist()):
            for duration, share in durations:
                moved = max(duration, token == blank or on_frame == 1)
                longer = text if token == blank else (*text, token)
                walk(longer, frame + moved, 0 if moved else 1, probability * token_share * share)

    walk((), 0, 0, 1.0)
    return totals


def test_a_wide_beam_finds_the_likeliest_text_where_greedy_does_not(kind):
    network = network_of(kind, 3, seed=0, max_symbols_per_step=2, **({"durations": [0, 1, 2]} if kind == "tdt" else {}))
    network.joint.head.weight *= 0.3
    encoded = torch.randn(6, 2, 16)
    best = []
    for row in encoded:
        totals = probabilities_of_all_texts(network, row)
        assert sum(totals.values()) == pytest.approx(1)
        best.append(max(totals, key=totals.get))
    by_beam, by_greedy = (
        [tuple(token.id for token in row) for row in rows]
        for rows in (beam_search(network, encoded, [2] * 6, 100, NO_BIAS), greedy_search(network, encoded, [2] * 6))
    )
    assert by_beam == best != by_greedy


def test_a_wide_beam_finds_the_best_text_with_hotwords(kind):
    network = network_of(kind, 3, seed=0, max_symbols_per_step=2, **({"durations": [0, 1, 2]} if kind == "tdt" else {}))
    network.joint.head.weight *= 0.3
    encoded, texts = torch.randn(6, 2, 16), (" a", "B", "")
    bias = Bias(texts, [HotwordScorer([Hotword("ab", "")], weight=1.5)])
    best, unbiased = [], []
    for row in encoded:
        totals = probabilities_of_all_texts(network, row)
        counts = {text: "".join(texts[token] for token in text).split().count("aB") for text in totals}
        best.append(max((math.log(totals[text]) + 3 * counts[text], text) for text in totals)[1])
        unbiased.append(max(totals, key=totals.get))
    rows = beam_search(network, encoded, [2] * 6, 100, bias)
    assert [tuple(token.id for token in row) for row in rows] == best != unbiased


def test_words_get_the_times_and_the_probabilities_of_their_tokens(kind, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny[kind])
    tokenizer.add_tokens([".", "我", "们"])
    written = [("▁a", 1, 2, 0.9), ("bc", 3, 2, 0.4), ("▁", 6, 0, 0.5), ("<unk>", 6, 1, 0.1), ("▁a", 8, 0, 1.0)]
    written += [(".", 12, 1, 0.25), ("我", 13, 1, 0.3), ("们", 14, 4, 0.7)]
    tokens = [Token(tokenizer.convert_tokens_to_ids(text), *times, math.log(share)) for text, *times, share in written]
    transcript = to_transcript(tokens, tokenizer, frame_seconds=0.1, seconds=1.6)
    assert transcript.text == "abc a.我们" and [word.word for word in transcript.words] == ["abc", "a.", "我", "们"]
    # Tokens without text count towards the word before them, and punctuation does not.
    expected = [(0.1, 0.5, 0.9 * 0.4 * 0.5 * 0.1), (0.8, 0.9, 1.0), (1.3, 1.4, 0.3), (1.4, 1.6, 0.7)]
    assert [word[1:] for word in transcript.words] == [pytest.approx(word) for word in expected]
    assert transcript.confidence == pytest.approx(sum(confidence for *_, confidence in expected) / 4)
    assert to_transcript([], tokenizer, 0.1, 1.0).confidence is None

    pieces = ["▁", *"है", "▁", *"น้า", "▁a", "\ufffd"]  # a vowel sign, a tone mark, and what looks like half a character
    tokenizer.add_tokens([piece for piece in pieces if "▁" not in piece])
    tokens = [Token(token, frame, 0, 0.0) for frame, token in enumerate(tokenizer.convert_tokens_to_ids(pieces))]
    words = [word[:3] for word in to_transcript(tokens, tokenizer, 1, 99).words]
    assert words == [("है", 1, 3), ("น้", 4, 6), ("า", 6, 7), ("a\ufffd", 7, 8)]

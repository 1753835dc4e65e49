"""Makes up texts, and what a model might hear when they are read aloud."""

import random

from accel_asr.inference.aligning.segments import cut_recording
from accel_asr.inference.heard import Heard
from accel_asr.inference.matching.words import SpelledText
from accel_asr.models.transcript import Transcript, Word

LETTERS = "eeettaaooiinnsshrdlcumwfgypbvk"
WORD_SECONDS = 0.3


def sentences(count, seed=0, vocabulary_size=2000):
    """Sentences of made-up words, of which a few are very common, as in a language."""
    generator = random.Random(seed)
    words = ["".join(generator.choices(LETTERS, k=generator.randint(2, 8))) for _ in range(vocabulary_size)]
    weights = [1 / rank for rank in range(1, vocabulary_size + 1)]
    return [" ".join(generator.choices(words, weights, k=generator.randint(6, 25))) for _ in range(count)]


def mishear(word, generator, share):
    return "".join(generator.choice(LETTERS) if generator.random() < share else letter for letter in word)


def read_aloud(spoken, error_share=0.0, pause=0.6):
    """Returns the hypothesis, and the times of each sentence. `error_share` of the letters are wrong."""
    generator = random.Random(0)
    words, times, now = [], [], 0.0
    for sentence in spoken:
        start = now = now + pause
        for word in sentence.split():
            words.append(Word(mishear(word, generator, error_share), now, now + WORD_SECONDS - 0.04, 0.9))
            now += WORD_SECONDS
        times.append((start, now))
    return Transcript(" ".join(word.word for word in words), words=words), times


def align_text(text, spoken, max_seconds=30.0, **reading):
    """Returns the cut recording, and the times of each spoken sentence."""
    hypothesis, times = read_aloud(spoken, **reading)
    recording = (0.0, times[-1][1] + 1 if times else 1.0)
    return cut_recording(SpelledText.of(text, None), Heard.of(hypothesis, None), times, recording, max_seconds), times

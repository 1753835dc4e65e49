"""Fits the weights of `accel_asr/inference/auditing/suspicion.py`, and prints them. It reads no test split.

python -m scripts.raw_data.fit_audit [--precision P]
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance
from accel_asr.inference.auditing.evidence import Evidence, decode_without_text, gather_evidence
from accel_asr.inference.recognizer import Recognizer, decoding_ranks
from scripts.raw_data import material
from scripts.raw_data.corruptions import Corruption, can_corrupt, corrupt


class Example(NamedTuple):
    """A row on which the model disagrees with the transcript."""

    key: str
    corruption: Corruption | None  # None for a right transcript
    evidence: Evidence


def read_corpora() -> list[list[Utterance]]:
    corpora = (material.read_split("speechocean", "valid"), material.read_split("librispeech", "train")[::2])
    return [list(filter(can_corrupt, clips)) for clips in corpora]


def gather_examples(model: material.Model, clips: Sequence[Utterance]) -> Iterator[Example]:
    """Audits each clip with its right transcript, and with a wrong one."""
    generator = random.Random(model.name)
    kinds = list(itertools.islice(itertools.cycle(Corruption), len(clips)))
    generator.shuffle(kinds)
    right = Corpus.measured(clips)
    wrong_clips = [corrupt(clip, kind, clips, generator) for clip, kind in zip(clips, kinds, strict=True)]
    with closing(decoding_ranks([])) as ranks:
        recognizer = Recognizer.load(model.name, model.settings, None, ranks, "audit")
        decoded = decode_without_text(recognizer, right, recognizer.progress("Decoding", float(right.seconds.sum())))
        for row, evidence in gather_evidence(recognizer, right, decoded).items():
            yield Example(clips[row].key, None, evidence)
        for row, evidence in gather_evidence(recognizer, Corpus(wrong_clips, right.seconds), decoded).items():
            yield Example(clips[row].key, kinds[row], evidence)

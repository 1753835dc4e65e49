"""Whisper is trained on examples without speech, and so writes nothing for silence."""

import json

import numpy as np
import pytest
import soundfile
import torch

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import read_manifest
from accel_asr.data.sampling.batches import Batches, TrainingBatches
from accel_asr.data.sampling.plan import MicroBatch
from tests.models.support import untrained
from tests.support import command
from tests.voice import RATE


def whisper_batches(tmp_path, tiny, settings=None):
    family, _ = untrained(tiny.job(tmp_path, "whisper", settings))
    corpus = Corpus.measured(read_manifest(tmp_path / "train.jsonl"))
    return family, corpus, [MicroBatch(1, index, list(range(8))) for index in range(80)]


def test_a_job_written_by_hand_trains_whisper_on_examples_without_speech(tmp_path, tiny):
    family, corpus, plans = whisper_batches(tmp_path, tiny)
    batches = [TrainingBatches(corpus, family, 0)[plan].inputs for plan in plans]
    added = [len(inputs["waves"]) - 8 for inputs in batches]
    assert sum(added) == pytest.approx(80 * 8 * family.augment.no_speech_share, rel=0.4)
    for inputs, count in zip(batches, added, strict=True):
        assert (inputs["targets"] == family.vocabulary.no_speech).sum() == count
    again = TrainingBatches(corpus, family, 0)[plans[added.index(1)]].inputs
    assert torch.equal(again["waves"], batches[added.index(1)]["waves"]), "they follow the position"
    assert family.vocabulary.end not in family.text_settings.suppressed.at_start, "or it could never write nothing"
    assert all(len(Batches(corpus, family)[plan].inputs["waves"]) == 8 for plan in plans), "validation has none"
    waves = [audio_io.load(utterance, RATE) for utterance in corpus.utterances[:8]]
    assert len(family.collate_largest(corpus.utterances[:8], waves)["waves"]) == 8 + max(added)


def test_a_tuned_whisper_writes_nothing_for_silence(tmp_path, tiny):
    more = {"train.epochs": 25, "optim.lr": 3e-3, "train.valid_every": 9999, "augment.no_speech_share": 0.3}
    command("train", tiny.job(tmp_path, "whisper", {**more, "data.valid": None}))
    soundfile.write("zeros.wav", np.zeros(RATE), RATE)
    lines = command("transcribe", "run", "zeros.wav", "train/0.wav", "--json").out.splitlines()
    assert [bool(json.loads(line)["text"]) for line in lines] == [False, True]

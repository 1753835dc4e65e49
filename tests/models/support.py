"""Helpers that load the family and the model of a job or a run, and that run the code on a model card."""

import contextlib
import re

import soundfile
import torch

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import read_manifest
from accel_asr.data.manifests.reading import ManifestOptions
from accel_asr.engine.ranks import Ranks
from accel_asr.inference.loading import load_model, open_model
from accel_asr.job.source import JobSource
from accel_asr.models.resolution import family_of, resolve_job
from tests.support import command

CPU = torch.device("cpu")


def untrained(job_file):
    """Returns the family and the model that a job starts with."""
    job = resolve_job(JobSource(job_file))
    family, utterances = family_of(job), read_manifest(job.data.train[0], ManifestOptions.of(job.data))
    family.restore(family.fit(Corpus.measured(utterances), 0, {}))
    torch.manual_seed(0)
    return family, load_model(family, None, None, CPU)


def trained(path):
    with contextlib.closing(Ranks()) as ranks:
        found = open_model(str(path), [], ranks)
    return found.family, load_model(found.family, found.checkpoint, None, CPU)


def inputs_of(family, utterances):
    return family.collate(utterances, [audio_io.load(utterance, family.sample_rate) for utterance in utterances])


def transcripts(model, files, *more):
    return command("transcribe", model, *files, *more).out.splitlines()


def card_code(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    return code


def by_the_card(folder, file):
    """Runs the Python on an export's model card on an audio file, and returns the text."""
    names = {"folder": str(folder), "wave": soundfile.read(file, dtype="float32")[0]}
    exec(card_code(folder), names)
    return " ".join(names["text"].split())

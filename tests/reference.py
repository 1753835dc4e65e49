"""A plain PyTorch loop to compare ours with: no Accelerate, no micro-batches, one mean over each whole step."""

import torch

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests import read_manifest
from accel_asr.data.sampling.plan import BatchBudget, BatchPlan
from accel_asr.job.source import JobSource
from accel_asr.models.resolution import family_of, resolve_job
from accel_asr.utils.seeding import Stream, seed_everything
from scripts import tones
from tests.support import events, tensors, write_job

LR, CLIP, WARMUP, EPOCHS, WINDOW = 0.2, 1.0, 3, 2, 4


def uneven_job(folder):
    """Clips of 1 to 40 tokens in 10 micro-batches: two whole steps of 4, and a short one."""
    tones.write_corpus(folder / "uneven.jsonl", [("abcde" * 8)[:length] for length in (*range(1, 37, 2), 40)])
    settings = {"data.train": "uneven.jsonl", "data.valid": None, "data.batch_size": 2, "train.epochs": EPOCHS}
    optim = {"name": "sgd", "lr": LR, "clip_norm": CLIP, "schedule": "constant", "warmup_steps": WARMUP}
    quiet = {"model.dropout": 0.0, "augment.enabled": False, "optim.weight_decay": 0.0}
    return write_job(folder, settings | quiet | {f"optim.{key}": value for key, value in optim.items()}, "uneven.toml")


def plain_loop(path):
    """Returns the weights, and the rate, loss and gradient norm of each step."""
    job = resolve_job(JobSource(path))
    family, utterances = family_of(job), read_manifest(job.data.train[0])
    corpus = Corpus.measured(utterances)
    family.restore(family.fit(corpus, job.seed, {}))
    seed_everything(job.seed, Stream.WEIGHTS)
    model, steps = family.build(), []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for epoch in range(1, EPOCHS + 1):
        batches = list(BatchPlan(corpus.seconds, BatchBudget.of(job.data)).epoch(epoch))
        for start in range(0, len(batches), WINDOW):
            in_step = [utterances[row] for batch in batches[start : start + WINDOW] for row in batch.rows]
            inputs = family.collate(in_step, [audio_io.load(utterance, 16_000) for utterance in in_step])
            loss = model(**inputs).loss / sum(len(utterance.target) + 1 for utterance in in_step)
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.param_groups[0]["lr"] = rate = LR * min(1, (len(steps) + 1) / WARMUP)
            optimizer.step()
            steps.append([rate, loss.item(), norm.item()])
    assert any(norm > CLIP for *_, norm in steps), "clipping must come into play"
    return model.state_dict(), steps


def assert_follows_the_plain_loop(run, job):
    weights, steps = plain_loop(job)
    logged = [[line["lr"], line["loss"], line["grad_norm"]] for line in events(run, "train")]
    torch.testing.assert_close(torch.tensor(logged), torch.tensor(steps), rtol=1e-4, atol=0)
    torch.testing.assert_close(tensors(run), dict(weights), rtol=0, atol=1e-5)

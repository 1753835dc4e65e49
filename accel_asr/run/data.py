"""A run's data: read, measured, filtered and planned."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from accel_asr import disk, scoring
from accel_asr.checkpoint.folder import check_asset_names
from accel_asr.data.corpus import Corpus, Index, index_name, measure_all
from accel_asr.data.manifest import read_manifest
from accel_asr.data.plan import Plan
from accel_asr.data.selection import LeftOut, length_limits
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.changes import updated
from accel_asr.models.family import Family
from accel_asr.run.folder import INDEX

_SAMPLED_TEXTS = 2000


class Indexer:
    """Measures audio on the main rank. A run keeps the lengths, so that a resume opens no file before it needs it."""

    def __init__(self, ranks: Ranks, audio_root: Path | None, run: Path | None = None) -> None:
        self._ranks, self._audio_root, self._run = ranks, audio_root, run
        self._indexes: dict[str, Index] = {}

    def read(self, manifests: Sequence[Path]) -> Corpus:
        utterances = [one for path in manifests for one in read_manifest(path, self._audio_root)]
        name = index_name(utterances)
        if len(set(self._ranks.collect(name))) > 1:
            raise UserError(f"{manifests[0]} differs between the machines. All ranks must read the same data.")

        def kept_or_measured() -> Index:
            index = self._kept(name)
            # Where all the audio is gone, as on a disk that is not mounted, measuring says so before any step.
            if (
                index is not None
                and index.shape == (len(utterances), 3)
                and any(one.path.exists() for one in utterances)
            ):
                return index
            return measure_all(utterances)

        self._indexes[name] = self._ranks.on_main(kept_or_measured)
        return Corpus(utterances, self._indexes[name])

    def _kept(self, name: str) -> Index | None:
        try:
            return np.load(self._run / INDEX / f"{name}.npy", allow_pickle=False) if self._run else None
        except (OSError, ValueError, EOFError):
            return None

    def keep(self, run: Path) -> None:
        (run / INDEX).mkdir(exist_ok=True)
        for path in (run / INDEX).glob(f"{'[0-9a-f]' * 32}.npy"):
            if path.stem not in self._indexes:
                path.unlink()
        for name, index in self._indexes.items():
            content, path = io.BytesIO(), run / INDEX / f"{name}.npy"
            np.save(content, index, allow_pickle=False)
            if not path.exists() or path.read_bytes() != content.getvalue():
                disk.write_file(path, content.getvalue())


@dataclass(frozen=True)
class Data:
    train: Corpus
    left_out: LeftOut
    valid: dict[str, Corpus]
    test: dict[str, Corpus]
    assets: Mapping[str, bytes]
    plan: Plan
    digests: dict[str, str]


def prepare_data(
    job: Job, family: Family, indexer: Indexer, ranks: Ranks, assets: Mapping[str, bytes], fit: bool
) -> Data:
    """Gives the family its assets too. With `fit`, those that are not in `assets` are derived from the data."""
    everything = indexer.read(job.data.train)
    valid, test = (
        {name: indexer.read([path]) for name, path in sets.items()} for sets in (job.data.valid, job.data.test)
    )
    if job.data.hold_out:
        everything, valid["valid"] = everything.hold_out(job.data.hold_out)

    left_out = LeftOut()
    train = left_out.filter(everything, length_limits(job.data))
    if fit:
        assets = ranks.on_main(lambda: {**family.fit(train, job.seed, assets), **assets})
        check_asset_names(assets)
    family.restore(assets)
    for corpus in (train, *valid.values(), *test.values()):
        family.check(corpus)
    train = left_out.filter(train, family.problem)

    speeds = job.augment.active_speeds
    digests = {
        "train": train.digest,
        "plan": _digest([job.data.batch_seconds, job.data.batch_size, speeds]),
        **{f"valid/{name}": corpus.digest for name, corpus in valid.items()},
        **{f"test/{name}": corpus.digest for name, corpus in test.items()},
    }
    plan = Plan(train.seconds, job.data, speeds, job.seed, family.least_seconds)
    return Data(train, left_out, valid, test, assets, plan, digests)


def settled(job: Job, data: Data) -> Job:
    """The job with what "auto" means for this data."""
    if job.checkpoint.metric == "auto":
        utterances = next(iter(data.valid.values()), data.train).utterances
        text = " ".join(one.target for one in utterances[:: len(utterances) // _SAMPLED_TEXTS + 1])
        job = updated(job, "checkpoint", metric="cer" if scoring.is_unspaced(text) else "wer")
    if job.decode.piece_seconds == "auto":
        # A model does poorly on audio much longer than any that it was trained on.
        job = updated(job, "decode", piece_seconds=float(np.ceil(data.train.seconds.max()).clip(5, 30)))
    return job


def _digest(settings: object) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

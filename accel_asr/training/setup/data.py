"""A run's data: indexed, filtered and planned."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from accel_asr import scoring
from accel_asr.checkpoint.folder import check_asset_names
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.sampling.plan import BatchPlan
from accel_asr.data.sampling.pools import RowRange, row_ranges
from accel_asr.data.sampling.selection import LeftOut, Selection
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import DataSection, Job
from accel_asr.job.changes import updated
from accel_asr.models.family import Family
from accel_asr.models.registry import restore_assets
from accel_asr.utils import disk
from accel_asr.utils.terminal import show_progress

_SAMPLED_TEXTS = 2000
_CACHED_FROM = 50_000  # rows. Fewer are judged in a second.


@dataclass(frozen=True)
class Data:
    train: Corpus
    left_out: LeftOut
    valid: dict[str, Corpus]
    test: dict[str, Corpus]
    assets: Mapping[str, bytes]
    plan: BatchPlan
    digests: dict[str, str]
    audio_digests: dict[str, str]  # of the sets' audio, under the same names
    stretches: list[RowRange]

    @property
    def sets(self) -> list[Corpus]:
        return [self.train, *self.valid.values(), *self.test.values()]

    def replanned(self, job: Job, family: Family) -> "Data":
        """For another batch budget."""
        plan, digest = _planned(job, family, self.train, self.stretches)
        return replace(self, plan=plan, digests={**self.digests, "plan": digest})


def prepare_data(
    job: Job, family: Family, indexer: Indexer, ranks: Ranks, assets: Mapping[str, bytes], fit: bool
) -> Data:
    """Gives the family its assets too. With `fit`, those that are not in `assets` are derived from the data."""
    settings, everything = job.data, indexer.training_rows()
    valid_rows = {name: indexer.scored_rows(path) for name, path in settings.valid.items()}
    test_rows = {name: indexer.scored_rows(path) for name, path in settings.test.items()}
    scored = Rows([rows.indexes[0] for rows in (*valid_rows.values(), *test_rows.values())])

    @cache
    def without_a_model() -> Selection:
        selection = Selection.before_model_checks(everything, scored, settings)
        selection.left_out.refuse_too_many(len(selection.rows), settings.max_left_out)
        return selection

    def judged() -> Selection:
        family.check((selection := without_a_model()).train)
        return selection.filtered_by_model(family.problem, indexer.cache)

    if fit:
        assets = ranks.on_main(lambda: {**family.fit(without_a_model().train, job.seed, assets), **assets})
        check_asset_names(assets)
    restore_assets(family, assets, job)
    if len(everything) < _CACHED_FROM:
        selection = judged()
    else:
        folder = _selection_folder(job, family, assets, everything, scored)
        ranks.on_main(lambda: _kept(folder, everything, judged).digest)
        selection = _kept(folder, everything, judged)
    without_a_model.cache_clear()
    selection.left_out.refuse_too_many(len(selection.rows), settings.max_left_out)
    if settings.hold_out:
        valid_rows["valid"] = selection.held
    valid = {name: Corpus.of(rows) for name, rows in valid_rows.items()}
    test = {name: Corpus.of(rows) for name, rows in test_rows.items()}
    for corpus in (*valid.values(), *test.values()):
        family.check(corpus)

    stretches = row_ranges(selection.rows, [one.weight for one in settings.corpora])
    plan, plan_digest = _planned(job, family, selection.train, stretches)
    digests = {
        "train": selection.digest,
        "plan": plan_digest,
        **{f"valid/{name}": corpus.digest for name, corpus in valid.items()},
        **{f"test/{name}": corpus.digest for name, corpus in test.items()},
    }
    audio_digests = {
        "train": selection.rows.audio_digest,
        **{f"valid/{name}": rows.audio_digest for name, rows in valid_rows.items()},
        **{f"test/{name}": rows.audio_digest for name, rows in test_rows.items()},
    }
    if any(theirs != (digests, audio_digests) for theirs in ranks.all_gather((digests, audio_digests))):
        raise UserError("The data differs between the machines. All ranks must read the same manifests and audio.")
    return Data(selection.train, selection.left_out, valid, test, assets, plan, digests, audio_digests, stretches)


def validation_rows(settings: DataSection, indexer: Indexer) -> dict[str, Rows]:
    """The validation sets alone. The training data is read only if they are held out of it."""
    if not settings.hold_out:
        return {name: indexer.scored_rows(path) for name, path in settings.valid.items()}
    scored = Rows([indexer.scored_rows(path).indexes[0] for path in settings.test.values()])
    return {"valid": Selection.before_model_checks(indexer.training_rows(), scored, settings).held}


def _planned(job: Job, family: Family, train: Corpus, stretches: list[RowRange]) -> tuple[BatchPlan, str]:
    settings, speeds = job.data, job.augment.active_speeds
    is_plain = settings.slices == 1 and all(one.weight == 1 and not one.is_shard for one in stretches)
    pools = [] if is_plain else [settings.slices, *map(astuple, stretches)]
    plan = BatchPlan(train.seconds, settings, speeds, job.seed, family.least_seconds, stretches, settings.slices)
    return plan, _digest([settings.batch_seconds, settings.batch_size, speeds, *pools])


def _selection_folder(job: Job, family: Family, assets: Mapping[str, bytes], everything: Rows, scored: Rows) -> Path:
    """Named for all that a family's verdicts can depend on, its own code included."""
    code = {Path(inspect.getfile(kind)) for kind in type(family).__mro__ if issubclass(kind, Family)}
    contents = [*(assets[name] for name in sorted(assets)), *(path.read_bytes() for path in sorted(code))]
    facts = [
        [index.folder.name for index in (*everything.indexes, *scored.indexes)],
        job.data.model_dump(include={"min_seconds", "max_seconds", "hold_out", "hold_out_by", "allow_overlap"}),
        job.model.model_dump(mode="json"),
        [hashlib.sha256(content).hexdigest() for content in contents],
    ]
    return everything.indexes[0].folder / f"selection-{_digest(facts)[:24]}"


def _kept(folder: Path, everything: Rows, select: Callable[[], Selection]) -> Selection:
    with disk.lock(Path(f"{folder}.lock")):
        if (selection := Selection.load(folder, everything)) is None:
            show_progress(f"Checking {len(everything):,} utterances against the model. Later starts will not need to.")
            select().save(folder)
            selection = Selection.load(folder, everything)
    assert selection is not None
    return selection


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

"""Reads a job's manifests, leaves out the rows that cannot be trained on, and plans the micro-batches.

A row is one utterance. Each manifest is read through an index, which is a cache on disk of its parsed rows. The family
is the code for one kind of model, such as Whisper.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Self, TypeVar

from accel_asr.checkpoint.folder import check_asset_names
from accel_asr.data.augment.augmenter import Augmenter
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.index.rows import Rows
from accel_asr.data.sampling.left_out import LeftOut
from accel_asr.data.sampling.plan import BatchBudget, BatchPlan
from accel_asr.data.sampling.pools import RowRange, row_ranges
from accel_asr.data.sampling.selection import Selection
from accel_asr.data.sampling.worst_case import WorstCaseBatches
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.job import Job
from accel_asr.job.changes import replace_keys
from accel_asr.models.family import Family
from accel_asr.models.resolution import restore_assets
from accel_asr.training.setup.selection_cache import json_digest, load_or_select, selection_folder

_MIN_CACHED_ROWS = 50_000  # the selection of fewer rows is not cached, since checking them takes about a second

T = TypeVar("T")


@dataclass(frozen=True)
class InitialAssets:
    """The assets that exist before the data is read. Assets are a family's files, such as its vocabulary."""

    files: Mapping[str, bytes]  # from the checkpoint or from `model.init_from`, by file name
    are_complete: bool  # False for a new run, whose family derives the missing ones from the training data


@dataclass(frozen=True)
class RunData:
    """The sets of a run, and the plan of its training micro-batches."""

    train: Corpus
    valid: dict[str, Corpus]
    test: dict[str, Corpus]
    left_out: LeftOut  # the rows of the training manifests that are not in `train`
    assets: Mapping[str, bytes]
    batch_plan: BatchPlan
    row_ranges: list[RowRange]  # where each manifest or shard lies in `train`
    augmenter: Augmenter | None  # None without noise, rooms or telephone lines
    worst_case: WorstCaseBatches  # finds the micro-batches that need the most memory
    # A resume compares these digests with the checkpoint's. Their keys are "train", "valid/NAME" and "test/NAME",
    # and "augment.noise" and "augment.impulses" for those recordings.
    digests: dict[str, str]  # hashes of each set's rows, and under the key "plan" a hash of the batching settings
    audio_digests: dict[str, str]

    @property
    def named_sets(self) -> dict[str, Corpus]:
        """Every set, under its key in `digests`."""
        return {"train": self.train, **_by_digest_key(self.valid, self.test)}

    @property
    def ranking_set(self) -> Corpus | None:
        """The validation set whose scores rank the checkpoints."""
        return next(iter(self.valid.values()), None)

    def with_batch_seconds(self, seconds: float, job: Job, family: Family) -> Self:
        """Returns the same data, planned for another `data.batch_seconds`."""
        resized = replace_keys(job, "data", batch_seconds=seconds)
        batch_plan, digest = _plan_batches(resized, family, self.train, self.row_ranges)
        return replace(self, batch_plan=batch_plan, digests={**self.digests, "plan": digest})


def build_data(job: Job, family: Family, indexer: Indexer, ranks: Ranks, initial: InitialAssets) -> RunData:
    """Returns the run's data, and gives the family its assets. All ranks call this together."""
    all_train_rows = indexer.training_rows()
    valid_rows = {name: indexer.scored_rows(path) for name, path in job.data.valid.items()}
    test_rows = {name: indexer.scored_rows(path) for name, path in job.data.test.items()}
    # Each validation or test set is one manifest, and so has exactly one index.
    scored_rows = Rows([rows.indexes[0] for rows in (*valid_rows.values(), *test_rows.values())])

    selector = _RowSelector(job, family, indexer, all_train_rows, scored_rows)
    assets = initial.files
    if not initial.are_complete:
        assets = ranks.on_main(partial(selector.fit_assets, initial.files))
        check_asset_names(assets)
    restore_assets(family, assets, job)
    augmenter = Augmenter.of(job.augment, job.data, job.seed, family.sample_rate, ranks.on_main)
    selection = selector.select(assets, ranks)
    del selector  # it caches its first pass, whose arrays are large for a large corpus

    if job.data.hold_out:
        valid_rows["valid"] = selection.held  # the rows that were held out of the training manifests
    valid = {name: Corpus.of(rows) for name, rows in valid_rows.items()}
    test = {name: Corpus.of(rows) for name, rows in test_rows.items()}
    for corpus in (*valid.values(), *test.values()):
        family.check(corpus)  # raises if the model cannot take this data

    ranges = row_ranges(selection.rows, [manifest.weight for manifest in job.data.corpora])
    batch_plan, plan_digest = _plan_batches(job, family, selection.train, ranges)
    digests = {"train": selection.digest, "plan": plan_digest}
    digests |= {key: corpus.digest for key, corpus in _by_digest_key(valid, test).items()}
    audio_digests = {"train": selection.rows.audio_digest}
    audio_digests |= {key: rows.audio_digest for key, rows in _by_digest_key(valid_rows, test_rows).items()}
    if augmenter is not None:
        digests |= {key: json_digest(sounds.names_and_lengths) for key, sounds in augmenter.sounds_by_key.items()}
    if any(on_rank != (digests, audio_digests) for on_rank in ranks.all_gather((digests, audio_digests))):
        raise UserError("The data differs between the machines. All ranks must read the same manifests and audio.")
    return RunData(
        train=selection.train,
        valid=valid,
        test=test,
        left_out=selection.left_out,
        assets=assets,
        batch_plan=batch_plan,
        row_ranges=ranges,
        augmenter=augmenter,
        worst_case=WorstCaseBatches(selection.train),
        digests=digests,
        audio_digests=audio_digests,
    )


@dataclass(frozen=True)
class _RowSelector:
    """Chooses the training rows in two passes.

    The first needs no model. The family then derives its assets, such as the vocabulary, from the rows that are left.
    The second pass leaves out the rows that the model cannot train on, which the family can tell only with its assets.
    """

    job: Job
    family: Family
    indexer: Indexer
    train_rows: Rows
    scored_rows: Rows  # the rows of the validation and test sets, whose audio is kept out of training

    @cached_property
    def _first_pass(self) -> Selection:
        """The rows that are left after the length limits, the hold-out and the check for overlap."""
        selection = Selection.before_model_checks(self.train_rows, self.scored_rows, self.job.data)
        selection.left_out.refuse_too_many(len(selection.rows), self.job.data.max_left_out)
        return selection

    def _second_pass(self) -> Selection:
        self.family.check(self._first_pass.train)  # raises if the model cannot take this data at all
        return self._first_pass.filtered_by_model(self.family.problem, self.indexer.cache)

    def fit_assets(self, inherited: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns the inherited assets together with those that the family derives from the data."""
        return {**self.family.fit(self._first_pass.train, self.job.seed, inherited), **inherited}

    def select(self, assets: Mapping[str, bytes], ranks: Ranks) -> Selection:
        """Returns the rows that pass both passes. The family must have been given its assets."""
        if len(self.train_rows) < _MIN_CACHED_ROWS:
            selection = self._second_pass()
        else:
            folder = selection_folder(self.job, self.family, assets, self.train_rows, self.scored_rows)
            # The main rank fills the cache first, so that the ranks which share its disk only have to load it.
            # `on_main` sends the function's result to all ranks, so it returns the digest and not the whole selection.
            ranks.on_main(lambda: load_or_select(folder, self.train_rows, self._second_pass).digest)
            selection = load_or_select(folder, self.train_rows, self._second_pass)
        selection.left_out.refuse_too_many(len(selection.rows), self.job.data.max_left_out)
        return selection


def _by_digest_key(valid: Mapping[str, T], test: Mapping[str, T]) -> dict[str, T]:
    valid_by_key = {f"valid/{name}": value for name, value in valid.items()}
    test_by_key = {f"test/{name}": value for name, value in test.items()}
    return valid_by_key | test_by_key


def _plan_batches(job: Job, family: Family, train: Corpus, ranges: list[RowRange]) -> tuple[BatchPlan, str]:
    """Returns the batch plan, and a digest of the settings that it follows from."""
    settings = job.data
    speeds = job.augment.active_speeds
    budget = BatchBudget.of(settings, speeds, family.least_seconds)
    batch_plan = BatchPlan(train.seconds, budget, job.seed, ranges, settings.slices)
    # Checkpoints store this digest, and a resume takes any other value for changed batches. So its inputs must stay as
    # they are, including the rule that the slices and ranges are added only if the job uses slices, weights or shards.
    inputs: list[object] = [settings.batch_seconds, settings.batch_size, speeds]
    if settings.slices > 1 or any(row_range.weight != 1 or row_range.is_shard for row_range in ranges):
        inputs += [settings.slices, *map(astuple, ranges)]
    return batch_plan, json_digest(inputs)

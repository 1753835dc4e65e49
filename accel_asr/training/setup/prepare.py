"""Builds and checks everything that a session needs, before anything is written to the run's folder.

So a mistake in the job, the data or the flags leaves the folder as it was. All ranks run this together.

A session is one launch of `train` or `resume`. Its `State` holds the counters and scores that a checkpoint stores. The
"ranking" orders the checkpoints by validation score, and restarting it forgets the validations so far. The "family" is
the code for one kind of model, such as Whisper.
"""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from rich.filesize import decimal

from accel_asr.checkpoint.blend import NO_BASE
from accel_asr.checkpoint.saver import fits_a_host_copy
from accel_asr.checkpoint.state import State
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.index.rows import Rows
from accel_asr.data.sampling.loader import largest_batch_bytes, shared_memory_warning, worker_count
from accel_asr.engine import devices, launcher
from accel_asr.engine.base import Engine
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.start import set_threads, start_engine
from accel_asr.errors import UserError
from accel_asr.inference.text_warnings import garbled_text_warnings, wordless_set_warnings
from accel_asr.models.family import Family
from accel_asr.models.ineffective_keys import ineffective_key_warnings
from accel_asr.models.key_rules import LaunchFacts, RunFacts
from accel_asr.models.resolution import family_of
from accel_asr.reporting.trackers import check_trackers
from accel_asr.run_dir.indexes import read_index_names
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.startup import require_shared
from accel_asr.training.progress import schedule_length
from accel_asr.training.resume import data_changes
from accel_asr.training.resume.reading_changes import find_reread_rows
from accel_asr.training.resume.scoring_changes import apply_scoring_changes
from accel_asr.training.resume.start_plan import StartFlags, StartPlan
from accel_asr.training.resume.step_size import record_step_size, share_step_between_ranks
from accel_asr.training.setup.batch_budget import find_largest_budget, require_batches_to_fit
from accel_asr.training.setup.compiling import CompileChoice, choose_compiling, is_compiling_worthwhile
from accel_asr.training.setup.data import InitialAssets, RunData, build_data
from accel_asr.training.setup.device_use import DeviceUse
from accel_asr.training.setup.memory_probe import MemoryProbe
from accel_asr.training.setup.model import BuiltModel, build_new_model, build_resumed_model
from accel_asr.training.setup.plan import RunPlan, plan_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A session's parts. The model is kept apart from them, so that it can be freed before the result is tested."""

    start: StartPlan
    flags: StartFlags
    plan: RunPlan
    state: State
    family: Family
    data: RunData
    engine: Engine
    device_use: DeviceUse
    saves_in_background: bool
    index_names: list[str]  # the names of the indexes, which cache the parsed manifests, that the data is read through
    # These are shown once the run's log is open.
    notes: list[str]
    warnings: list[str]

    @property
    def run_dir(self) -> RunDir:
        return RunDir(self.plan.job.output_dir)


def prepare_run(
    start: StartPlan, flags: StartFlags, ranks: Ranks, cleanup: ExitStack
) -> tuple[PreparedRun, BuiltModel]:
    """Returns the session's parts and its model. The engine stays open until `cleanup` closes."""
    job = start.job
    flags = _with_unsaved_restart(flags, start)
    require_shared(RunDir(job.output_dir), ranks)  # every rank must see the same folder
    ranks.on_main(lambda: check_trackers(job.log.trackers))
    set_threads(job.train)
    state = start.checkpoint.state.model_copy(deep=True) if start.checkpoint else State()
    setup = _Setup(start, flags, ranks, family_of(job), state)

    record_step_size(job.train, state, start.changed_keys, ranks.world_size)
    step_shape, uneven_step_warnings = share_step_between_ranks(job.train, state.batches_per_step, ranks.world_size)
    setup.warnings.extend(uneven_step_warnings)
    engine = start_engine(ranks, job.train, job.optim, step_shape.accumulate, setup.choose_cpu_bf16())
    cleanup.callback(engine.close)

    warm_start = setup.open_warm_start()
    assets = setup.initial_assets(warm_start)
    indexer = setup.open_indexer()
    data = build_data(job, setup.family, indexer, ranks, assets)
    is_budget_auto = job.data.batch_seconds == "auto"
    # Comparing the data with the checkpoint's needs the final batch plan. With a fixed batch size, that exists now, so
    # a refusal need not wait for a large model to load. With "auto", the comparison follows the memory probe below.
    if not is_budget_auto:
        setup.adapt_state_to_data(data)

    model = setup.build_model(warm_start, engine)
    save_copy_bytes = setup.background_save_bytes(model, engine)
    probe = MemoryProbe(job, setup.family, data, model, engine, save_copy_bytes)
    batch_seconds = None
    if is_budget_auto:
        batch_seconds = setup.choose_batch_seconds(probe, step_shape.batches)
        data = data.with_batch_seconds(batch_seconds, job, setup.family)
        setup.adapt_state_to_data(data)

    plan = plan_run(job, data, step_shape, schedule_length(job.train, state), batch_seconds)
    logger.debug("Planned %s with %s", job.output_dir, step_shape)
    setup.adapt_state_to_plan(plan, data)
    if not is_budget_auto and job.train.try_batches and not plan.progress.is_over(state):
        require_batches_to_fit(probe)

    device_use = DeviceUse(plan.job, engine.device, probe.step_bytes, plan.progress.steps_per_epoch(state))
    setup.warn_of_ineffective_keys(data, model, inherited_assets=assets.files if warm_start else ())
    setup.warnings.extend(device_use.warnings(engine.precision))
    setup.warn_of_short_shared_memory(data)
    compiling = setup.choose_compiling(plan, data, model, engine)
    if compiling.compiles_blocks:
        engine.enable_compiling(cuda_graphs=compiling.uses_cuda_graphs)

    prepared = PreparedRun(
        start=start,
        flags=flags,
        plan=plan,
        state=state,
        family=setup.family,
        data=data,
        engine=engine,
        device_use=device_use,
        saves_in_background=save_copy_bytes > 0,
        index_names=indexer.opened_names,
        notes=setup.notes,
        warnings=setup.warnings,
    )
    return prepared, model


def _with_unsaved_restart(flags: StartFlags, start: StartPlan) -> StartFlags:
    """Returns the flags, with the `--exclude` of an earlier resume from this same checkpoint if there was one.

    That flag resets tensors to their initial values. If its session was killed before it could save, the reset is in
    no checkpoint, and must be repeated.
    """
    if start.checkpoint is None or flags.exclude:
        return flags
    return replace(flags, exclude=start.record.restarts.get(start.checkpoint.state.step, ()))


@dataclass(frozen=True)
class _Setup:
    """The steps of `prepare_run`. They adapt the state to this session, and collect what to tell the user."""

    start: StartPlan
    flags: StartFlags
    ranks: Ranks
    family: Family
    state: State
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def choose_cpu_bf16(self) -> bool:
        """Returns whether "auto" means bf16 on this CPU. A run that began in another way never changes to that."""
        is_fast = self.ranks.on_cpu and all(self.ranks.all_gather(devices.has_fast_cpu_bf16()))
        if self.start.checkpoint is None:
            self.state.cpu_bf16 = is_fast
        return is_fast and self.state.cpu_bf16

    def open_warm_start(self) -> WarmStart | None:
        """Opens the weights of `model.init_from`. A resumed run does not need them."""
        settings = self.start.job.model
        if self.start.checkpoint is not None or settings.init_from is None:
            return None
        warm_start = WarmStart(settings, self.flags.base, self.warnings.append)
        self.warnings.extend(warm_start.option_warnings(self.family.weight_options, self.start.record.given))
        return warm_start

    def initial_assets(self, warm_start: WarmStart | None) -> InitialAssets:
        """Returns the family's files, such as its vocabulary, that come from the checkpoint or `model.init_from`."""
        if self.start.checkpoint is not None:
            return InitialAssets(self.start.checkpoint.assets, are_complete=True)
        inherited = warm_start.kept_assets(self.family.asset_tensors) if warm_start else {}
        return InitialAssets(inherited, are_complete=False)

    def open_indexer(self) -> Indexer:
        """Returns the reader of manifests. It prefers the cached indexes that the checkpoint's run has used."""
        checkpoint_run = self.start.checkpoint.run if self.start.checkpoint else None
        used_before = read_index_names(checkpoint_run) if checkpoint_run else ()
        return Indexer(self.ranks, self.start.job.data, used_before)

    def adapt_state_to_data(self, data: RunData) -> None:
        """Records the data in the state. It raises if a resumed run's data has changed without the user's consent."""
        job = self.start.job
        reread_rows = self.ranks.on_main(lambda: find_reread_rows(data, self.state))
        changes = data_changes.find_data_changes(job, data, self.state, self.start.changed_keys, reread_rows)
        if not self.flags.allow_data_change:
            data_changes.refuse_data_changes(job, changes)
        self.warnings.extend(data_changes.apply_data_changes(job, data, self.state, changes))

    def build_model(self, warm_start: WarmStart | None, engine: Engine) -> BuiltModel:
        """Builds the model, and records in the state which of its tensors checkpoints leave out."""
        job = self.start.job
        checkpoint = self.start.checkpoint
        if checkpoint is None:
            model = build_new_model(job, self.family, warm_start, engine.frozen_dtype)
            if engine.ranks.is_main and model.blend_base is not None:  # only this rank writes the state
                self.state.base_digest = model.blend_base.digest()
        else:
            flags = self.flags
            model = build_resumed_model(job, self.family, checkpoint, flags.base, flags.exclude, engine.frozen_dtype)
        self.state.excluded = self.ranks.on_main(lambda: model.describe_base(job, self.state.excluded))
        return model

    def background_save_bytes(self, model: BuiltModel, engine: Engine) -> int:
        """Returns the host memory for the copy that is saved in the background, or 0 if saves must pause training."""
        if engine.sharded:  # under FSDP or ZeRO, all ranks take part in a save
            return 0
        size = model.checkpoint_bytes(self.start.job.optim)
        if self.ranks.on_main(lambda: fits_a_host_copy(size)):
            return size
        self.notes.append(f"The host cannot spare {decimal(size)} to save in the background, so saves pause training.")
        return 0

    def choose_batch_seconds(self, probe: MemoryProbe, batches_per_step: int) -> float:
        budget = find_largest_budget(probe, batches_per_step)
        self.notes.append(f"data.batch_seconds is {budget.seconds:g}, {budget.explanation}. A resume keeps it.")
        return budget.seconds

    def adapt_state_to_plan(self, plan: RunPlan, data: RunData) -> None:
        """Applies the flags and this release's scoring to the state. It raises for a flag that would have no effect."""
        checkpoint = self.start.checkpoint
        if self.flags.base and checkpoint is None and plan.job.model.init_from is None:
            raise UserError("--base has no effect: the run starts from no checkpoint.")
        if self.flags.exclude:
            if checkpoint is None:
                raise UserError("--exclude has no effect: the run has no checkpoint yet.")
            data_changes.restart_ranking(self.state)  # the earlier scores belong to weights that are now partly reset

        old_run = checkpoint.run if checkpoint and checkpoint.run else RunDir(plan.job.output_dir)
        self.warnings.extend(apply_scoring_changes(plan, self.family, data, self.state, old_run))
        self.warnings.extend(wordless_set_warnings(plan.job, data.valid, data.test))
        self.warnings.extend(garbled_text_warnings(plan.job, data.named_sets.values()))
        if plan.progress.is_over(self.state):
            self._adapt_state_with_no_steps_left(data)

    def _adapt_state_with_no_steps_left(self, data: RunData) -> None:
        if self.flags.exclude:
            raise UserError("--exclude would leave those parts untrained. Lengthen the run with --set.")
        if data.valid and not self.state.scores:  # every run ends with a validation of its last step
            self.state.validation_due = True
        # Scores without a history mean that a resume has restarted the ranking. The run takes no more steps, so no
        # new scores will replace the old ones.
        if self.state.scores and not self.state.history:
            self.warnings.append(
                "The run is over, so nothing is validated anew, and its result goes by the old scores. "
                "Lengthen it with --set, or score it with `accel-asr evaluate`."
            )

    def warn_of_ineffective_keys(self, data: RunData, model: BuiltModel, inherited_assets: Collection[str]) -> None:
        """Warns of keys that the user has set, but that have no effect on this run."""
        job = self.start.job  # the plan's job would not do, since its "auto" values have been replaced
        launch = LaunchFacts(
            excludes_tensors=bool(model.excluded_names),
            has_base=self.state.base_digest != NO_BASE,
            steps=schedule_length(job.train, self.state),
            ranks=self.ranks.world_size,
            device=self.ranks.device.type,
        )
        facts = RunFacts(
            user_keys=self.start.changed_keys if self.start.checkpoint else self.start.record.given,
            sets=[corpus.utterances for corpus in data.named_sets.values() if isinstance(corpus.utterances, Rows)],
            inherited_assets=inherited_assets,
            launch=launch,
        )
        self.warnings.extend(ineffective_key_warnings(job, self.family, facts))

    def warn_of_short_shared_memory(self, data: RunData) -> None:
        workers = worker_count(self.start.job.data, self.ranks.device, launcher.local_cores())
        if warning := shared_memory_warning(workers, largest_batch_bytes(data.batch_plan, self.family.sample_rate)):
            self.warnings.append(warning)

    def choose_compiling(self, plan: RunPlan, data: RunData, model: BuiltModel, engine: Engine) -> CompileChoice:
        """Decides whether to compile. The state keeps what "auto" chose, so that a resume makes the same choice."""
        settings = plan.job.train
        if settings.compile == "auto" and (self.state.step == 0 or "train.compile" in self.start.changed_keys):
            epochs_left = plan.progress.steps_left(self.state) * plan.step_shape.batches / self.state.epoch_batches
            hours_left = epochs_left * data.batch_plan.utterances * float(data.train.seconds.mean()) / 3600
            self.state.compile_pays = is_compiling_worthwhile(self.family, engine, hours_left)
        choice = choose_compiling(settings, self.family, model.module, engine, self.state.compile_pays)
        self.notes.extend(choice.notes)
        return choice

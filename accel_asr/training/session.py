"""Runs one session: it prepares, trains, and then either stops or averages the best checkpoints and tests the result.

A run is everything that is trained into one output folder. A session is one launch of `train` or `resume` on it.
"""

import contextlib
import shlex
from contextlib import ExitStack

from accel_asr.engine import launcher
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.errors import EXIT_STOPPED
from accel_asr.job.changes import flat_settings
from accel_asr.models.resolution import decode_settings
from accel_asr.reporting.reporter import Reporter
from accel_asr.run_dir import consent, status
from accel_asr.run_dir.startup import remove_leftovers
from accel_asr.training.checkpoint_scorer import CheckpointScorer
from accel_asr.training.fault_monitor import divergence_error
from accel_asr.training.finish.finishing import finish_run
from accel_asr.training.resume.start_plan import StartFlags, StartPlan
from accel_asr.training.setup import run_folder
from accel_asr.training.setup.compiling import padded_shapes, warm_up_compiler
from accel_asr.training.setup.loop_builder import build_loop, load_into_engine
from accel_asr.training.setup.model import BuiltModel
from accel_asr.training.setup.prepare import PreparedRun, prepare_run
from accel_asr.training.setup.summary import report_summary, start_fields
from accel_asr.utils.text import format_count


def run_session(
    start: StartPlan, flags: StartFlags, ranks: Ranks, stop_monitor: StopMonitor, cleanup: ExitStack
) -> int:
    """Trains until the run is finished or stopped, and returns the exit code. All ranks call this together."""
    run, model = prepare_run(start, flags, ranks, cleanup)
    ranks.on_main(lambda: remove_leftovers(run.run_dir))
    # Until here, a request to stop ends the process at once. From here on, the run saves a checkpoint first.
    stop_monitor.arm(ranks, run.run_dir.stop_file, run.plan.job.train)
    reporter = _begin(run, model, stop_monitor)
    try:
        stop = _train(run, model, reporter, stop_monitor)
        if not stop:
            _refuse_non_finite_weights(run, model)
            # The models that are scored next are loaded from disk, and need the memory that training held.
            del model
            run.engine.release()
            stop = _finish(run, reporter, stop_monitor)
    except BaseException as error:
        if ranks.is_main:
            _record_failure(run, reporter, error)
        raise
    finally:
        reporter.close()
    if not stop:
        ranks.on_main(lambda: _record_finish(run, reporter))
        return 0
    ranks.on_main(lambda: _record_stop(run, reporter, stop))
    with stop_monitor.ending_launcher_quietly():
        ranks.on_main(lambda: _show_how_to_continue(run, reporter, stop))
    return EXIT_STOPPED


def _begin(run: PreparedRun, model: BuiltModel, stop_monitor: StopMonitor) -> Reporter:
    """Has the main rank write the run's files and its summary. Returns the reporter, which is silent on other ranks."""
    reporter = Reporter()
    tensors_to_store = model.take_tensors_to_store()

    def begin_on_main() -> None:
        nonlocal reporter
        run_folder.write_run_files(run, tensors_to_store)
        reporter = run_folder.open_reporter(run)
        run_folder.set_aside_outdated_files(run, reporter)
        report_summary(run, model, reporter)
        stop_monitor.announce_with(reporter.announce)

    run.engine.ranks.on_main(begin_on_main)
    return reporter


def _train(run: PreparedRun, model: BuiltModel, reporter: Reporter, stop_monitor: StopMonitor) -> StopReason:
    """Builds the loop and runs it. Returns why it was stopped, or `StopReason.NO` (which is false) if it ended."""
    job = run.plan.job
    engine = run.engine
    has_steps_left = not run.plan.progress.is_over(run.state)
    if has_steps_left:
        _score_base_again_if_needed(run, reporter)

    load_into_engine(run, model)
    shapes = padded_shapes(job, run.family, run.data.batch_plan, engine.device)
    loop = build_loop(run, model, shapes, reporter, stop_monitor)
    fields = start_fields(run)
    if engine.compiles_blocks and has_steps_left:
        worst_cases = run.data.worst_case.cases(run.data.batch_plan)
        fields["compile_seconds"] = warm_up_compiler(job, run.family, engine, worst_cases, shapes)
    reporter.event("start", run.state.step, fields)

    stop_monitor.agree()  # the ranks meet here, which starts the clock that detects a stalled one
    with contextlib.closing(loop.saver):
        stop = loop.run()
    reporter.end_display()
    return stop


def _score_base_again_if_needed(run: PreparedRun, reporter: Reporter) -> None:
    """Scores the base, which is the model before the first step, if a resume has discarded its scores.

    A resume discards them when the validation set or the scoring has changed. It then also restarts the ranking: the
    checkpoints so far no longer compete for the best score. `state.ranked_after` is the step of that restart, or 0.
    """
    job = run.plan.job
    were_discarded = job.train.valid_at_start and run.state.ranked_after > 0 and not run.state.first_scores
    if were_discarded and run.data.ranking_set is not None:
        scorer = CheckpointScorer(job, run.family, run.engine.ranks, reporter)
        decode = decode_settings(job.decode, run.family, validating=True)
        run.state.first_scores = scorer.score_base(run.data.ranking_set, decode)


def _refuse_non_finite_weights(run: PreparedRun, model: BuiltModel) -> None:
    """Raises if the run ended on skipped steps because its weights hold a NaN or an infinity."""
    if not run.state.skipped_in_a_row:
        return
    names = [name for name, parameter in model.module.named_parameters() if parameter.requires_grad]
    # A sharded engine gathers each tensor from all ranks. So this is a list: no rank may stop at the first bad tensor.
    are_finite = [bool(tensor.isfinite().all()) for _, tensor in run.engine.weights(names)]
    if not all(are_finite):
        raise divergence_error(run.state.step, run.state.skipped_in_a_row, "Nor are the weights.")


def _finish(run: PreparedRun, reporter: Reporter, stop_monitor: StopMonitor) -> StopReason:
    """Averages the best checkpoints and tests the result. Returns why that was stopped, or `StopReason.NO`."""
    job = run.plan.job
    if run.plan.progress.steps_left(run.state):  # only early stopping ends a run that has steps left
        patience = format_count(job.train.patience, "validation")
        reporter.say(f"Ending early: no gain in {job.checkpoint.metric} for {patience} (train.patience).")

    # A session that has taken no step ignores `train.max_hours`, or short sessions could never finish the run.
    checkpoint = run.start.checkpoint
    has_taken_steps = checkpoint is None or run.state.step > checkpoint.state.step
    # The reasons are ordered: NO < MAX_HOURS < all others.
    highest_ignored_reason = StopReason.NO if has_taken_steps else StopReason.MAX_HOURS

    def should_stop() -> bool:
        return stop_monitor.agreed_stop() > highest_ignored_reason

    scorer = CheckpointScorer(job, run.family, run.engine.ranks, reporter, should_stop)
    return finish_run(scorer, run.data, run.state.step, stop_monitor)


def _record_failure(run: PreparedRun, reporter: Reporter, error: BaseException) -> None:
    reporter.note(f"Error: {error}")
    with contextlib.suppress(OSError):  # the error may be a full disk
        newest_step = max(run.run_dir.checkpoint_steps(), default=0)
        status.set_status(run.run_dir, "failed", newest_step, str(error))


def _record_stop(run: PreparedRun, reporter: Reporter, stop: StopReason) -> None:
    reporter.sync()
    status.set_status(run.run_dir, "stopped", run.state.step, str(stop))


def _show_how_to_continue(run: PreparedRun, reporter: Reporter, stop: StopReason) -> None:
    step = run.state.step
    when = f"and saved at step {step}" if step else "before the first step"
    resume = consent.resume_command(run.run_dir.path, flat_settings(run.plan.job))
    if launcher.is_launched() and not launcher.can_shut_down_quietly():
        reporter.say("The launcher may report this stop as a failure. Nothing is wrong.")
    reporter.say(f"Stopped by {stop} {when}. To continue:\n  {launcher.restart_command()} {resume}")


def _record_finish(run: PreparedRun, reporter: Reporter) -> None:
    """Stores that the run is finished, and shows the commands to type next."""
    step = run.state.step
    path = run.run_dir.path
    reporter.sync()
    has_ended_early = run.plan.progress.steps_left(run.state) > 0
    status.set_status(run.run_dir, "finished", step, "train.patience" if has_ended_early else "")
    transcribe = consent.transcribe_command(path, flat_settings(run.plan.job))
    report = f"accel-asr report {shlex.quote(str(path))} -o report.html"
    reporter.say(f"Finished at step {step}. To use the model, and to see its errors:\n  {transcribe}\n  {report}")

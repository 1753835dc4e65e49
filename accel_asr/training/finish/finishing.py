"""The end of a run: its average, its result, and the result's test scores."""

from collections.abc import Iterator
from dataclasses import dataclass

from accel_asr.checkpoint import average
from accel_asr.checkpoint.comparable import comparable_checkpoints
from accel_asr.checkpoint.result import RunResult, find_result
from accel_asr.checkpoint.store import move_average_aside, rank_checkpoints
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.stop_monitor import StopMonitor, StopReason
from accel_asr.inference.evaluator import Evaluator, InterruptedByStop, score_sets
from accel_asr.inference.loading import load_model
from accel_asr.job import Job
from accel_asr.job.values import byte_count
from accel_asr.models.family import Family
from accel_asr.models.registry import decode_settings
from accel_asr.reporting.reporter import Reporter
from accel_asr.reporting.terminal import format_score
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.metrics import find_base_line, read_metrics
from accel_asr.training.finish import averaging
from accel_asr.training.finish.averaging import Averaged
from accel_asr.training.setup.data import Data


@dataclass(frozen=True)
class Finishing:
    job: Job
    family: Family
    data: Data
    step: int
    ranks: Ranks
    stop_monitor: StopMonitor
    reporter: Reporter
    bearable: StopReason  # it stops for any reason above this

    def run(self) -> StopReason:
        ranks, reporter = self.ranks, self.reporter
        try:
            # Averaging a large model, and loading one, may take longer than a stall.
            with self.stop_monitor.stall_detection_paused():
                if averaged := ranks.on_main(self._write_average):
                    self._validate(averaged)
            with self.stop_monitor.stall_detection_paused():
                result = ranks.on_main(lambda: find_result(RunDir(self.job.output_dir), reporter.warn))
                reporter.say(f"The result is {result.checkpoint.path}")
                if self.data.test:
                    self._test(result)
        except InterruptedByStop:
            return self.stop_monitor.agreed_stop()
        if ranks.is_main:
            for line in _gains(result, RunDir(self.job.output_dir), self.step):
                reporter.say(line)
            if result.lost_to_base:
                reporter.warn(
                    f"{result.lost_to_base_message} `export` refuses the run. Try a lower optim.lr, or more data."
                )
        return StopReason.NO

    def _should_stop(self) -> bool:
        return self.stop_monitor.agreed_stop() > self.bearable

    def _write_average(self) -> Averaged | None:
        run, settings, warn = RunDir(self.job.output_dir), self.job.checkpoint, self.reporter.warn
        count = min(settings.average_best, settings.keep_best or settings.average_best)
        has_ranking = count and rank_checkpoints(comparable_checkpoints(run, warn), settings.metric)
        chosen = average.choose_checkpoints(run, count, settings.metric, warn) if has_ranking else []
        is_same = chosen and average.is_average_of(run.average, [one.state.step for one in chosen])
        if not is_same and (retired := move_average_aside(run, self.step)):
            self.reporter.say(retired)
        if not chosen:
            return None
        averaged = averaging.write(chosen, settings.metric, run.average, byte_count(settings.max_shard_size), None)
        self.reporter.say(str(averaged))
        return averaged

    def _validate(self, averaged: Averaged) -> None:
        data, state, name = self.data, averaged.checkpoint.state, next(iter(self.data.valid), "")
        digests = data.digests.get(f"valid/{name}", ""), data.audio_digests.get(f"valid/{name}", "")
        if not state.validation_due:  # an earlier start has validated these very weights
            for line in state.validations:
                self.reporter.event("average", self.step, {**line, "steps": state.averaged})
        elif averaging.has_the_same_validation_set(averaged.checkpoint, name, *digests):
            run = RunDir(self.job.output_dir)
            averaging.validate(
                averaged,
                run,
                self.job,
                self.family,
                data.valid,
                self.ranks,
                self.reporter,
                self.step,
                self._should_stop,
            )

    def _test(self, result: RunResult) -> None:
        job = self.job
        precision = DecodingPrecision.of(job, self.ranks.device)
        model = load_model(self.family, result.checkpoint, None, self.ranks.device, precision)
        decode = decode_settings(job.decode, self.family)
        evaluator = Evaluator(self.family, job.data, decode, self.ranks, half_type=precision.half_type)
        steps = result.checkpoint.state.weight_steps
        score_sets(evaluator, model, self.data.test, self._should_stop, self.reporter, "test", self.step, steps=steps)


def _gains(result: RunResult, run: RunDir, step: int) -> Iterator[str]:
    """The result's own scores, beside the base's."""
    state, metric = result.checkpoint.state, result.metric
    pairs = [("Validation", state.first_scores, state.scores)]
    lines = read_metrics(run)
    for test in (line for line in lines if line["event"] == "test" and line["step"] == step):
        if base := find_base_line(test, lines):
            pairs.append(("The test" if test["set"] == "test" else f"The test set {test['set']}", base, test))
    for title, before, after in pairs:
        if after.get(metric) is None:
            continue
        own = format_score(metric, after[metric])
        if before.get(metric) is None:
            yield f"It validates at {own}."
        else:
            yield f"{title} went from {format_score(metric, before[metric])} at the start to {own} in the result."

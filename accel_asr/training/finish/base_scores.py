"""Validating a run's base again, after a resume has changed the validation."""

from accel_asr.checkpoint.state import Scores
from accel_asr.checkpoint.warm_start import WarmStart
from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.decoding import DecodingPrecision
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.inference.evaluator import Evaluator
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.models.registry import decode_settings
from accel_asr.reporting.reporter import Reporter
from accel_asr.reporting.terminal import format_scores
from accel_asr.training.setup.model import build_model


def validate_base(job: Job, family: Family, corpus: Corpus, ranks: Ranks, reporter: Reporter) -> Scores:
    """Builds the weights that the run began with. There are no scores if their source is gone."""
    model, fault = None, ""
    try:
        warm = WarmStart(job.model, None, reporter.warn) if job.model.init_from else None
        model = build_model(job, family, warm, None, ()).module
    except UserError as error:
        fault = str(error)
    if fault := next(filter(None, ranks.all_gather(fault)), ""):
        reporter.warn(f"The base cannot be validated again, so the result is not compared with it. {fault}")
        return {}
    assert model is not None
    half_type = DecodingPrecision.of(job, ranks.device).half_type
    evaluator = Evaluator(
        family, job.data, decode_settings(job.decode, family, validating=True), ranks, half_type=half_type
    )
    scores = evaluator.run(model.to(ranks.device).eval(), corpus).scores
    reporter.say(f"valid of the base: {format_scores(scores)}")
    return scores

"""Decides whether an export is run in its runtime, and gathers the audio and our own transcripts for that."""

from dataclasses import replace

import torch

from accel_asr.data.index.corpus import Corpus
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.exporting.request import ExportRequest
from accel_asr.exporting.runtime_check import CHECKED_UTTERANCES, SCORED_UTTERANCES, RuntimeCheck
from accel_asr.exporting.validation_sample import draw_sample
from accel_asr.inference.evaluator import Evaluator
from accel_asr.inference.loading import ResolvedModel, load_model
from accel_asr.inference.recognizer import with_cpu_batch_limit
from accel_asr.job.source import parse_override
from accel_asr.models.deployment.exporter import RuntimeExporter
from accel_asr.models.family import Family
from accel_asr.utils.terminal import Progress
from accel_asr.utils.text import format_list


def plan_check(model: ResolvedModel, format_name: str, request: ExportRequest, ranks: Ranks) -> RuntimeCheck | None:
    """Returns None if the export is not run. It raises for a request that cannot be met. All ranks call it together."""
    family = model.family
    exporter = family.exporters[format_name]
    if not isinstance(exporter, RuntimeExporter):
        _refuse_runtime_options(family, format_name, request)
        return None
    exporter.require(family)
    if not (exporter.is_checked or request.int8):
        _refuse_runtime_options(family, format_name, request)
        return None

    if exporter.require_runtime is not None:
        exporter.require_runtime()
    override_keys = dict(map(parse_override, request.overrides))
    count = SCORED_UTTERANCES if request.int8 else CHECKED_UTTERANCES
    sample = draw_sample(model, request.valid, override_keys, ranks, count, exporter.max_seconds)
    our_texts = []
    if sample is not None and exporter.is_checked:
        # The card's code is not told each row's language, so neither is our model.
        utterances = [replace(row, language=None) for row in sample.corpus.utterances[:CHECKED_UTTERANCES]]
        corpus = Corpus(utterances, sample.corpus.seconds[:CHECKED_UTTERANCES])
        our_texts = _decode_greedily(model, corpus, request, ranks)
    return RuntimeCheck(format_name, sample, our_texts, family.sample_rate, model.job.decode.normalize, request.int8)


def _refuse_runtime_options(family: Family, format_name: str, request: ExportRequest) -> None:
    """Raises `UserError` if an export that is not run was given `--int8` or `--valid`."""
    if request.int8:
        formats = [name for name, other in family.exporters.items() if isinstance(other, RuntimeExporter)]
        advice = f"Those that do: {format_list(formats)}." if formats else "Nor does any other format of this model."
        raise UserError(f"The format {format_name} does not take --int8. {advice}")
    if request.valid is not None:
        raise UserError(f"--valid has no effect on the format {format_name}, except with --int8.")


def _decode_greedily(model: ResolvedModel, corpus: Corpus, request: ExportRequest, ranks: Ranks) -> list[str]:
    """Decodes as a runtime does: greedily, in fp32, without timestamps, and each utterance whole."""
    job = with_cpu_batch_limit(model.job, ranks, request.overrides)
    plain = {"method": "greedy", "timestamps": False, "max_seconds": "auto"}
    decode = job.decode.model_copy(update={key: value for key, value in plain.items() if hasattr(job.decode, key)})
    network = load_model(model.family, model.checkpoint, request.base, ranks.device)
    progress = Progress("Decoding", float(corpus.seconds.sum()), ranks.is_main).announce()
    texts = Evaluator(model.family, job.data, decode, ranks, with_loss=False).run(network, corpus, progress=progress)
    del network
    torch.cuda.empty_cache()
    return texts.hypotheses

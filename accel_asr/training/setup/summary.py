"""What a session tells the user before its first step: a summary table, notes and warnings, and the `start` line."""

import importlib.metadata
import itertools
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from accel_asr import __version__
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.rows import Rows
from accel_asr.models.family import Family
from accel_asr.models.registry import FAMILY_LIBRARIES
from accel_asr.reporting.formatting import format_corpus_size, format_labelled
from accel_asr.reporting.reporter import Reporter
from accel_asr.training.setup.model import BuiltModel
from accel_asr.training.setup.prepare import PreparedRun
from accel_asr.utils.text import format_count

# A line of the summary table: a label and a text. A line with an empty label continues the one above it.
_Line = tuple[str, str]


def report_summary(run: PreparedRun, model: BuiltModel, reporter: Reporter) -> None:
    """Shows the summary. Call it before the engine shards the model, which changes the sizes of its tensors."""
    lines = [
        ("Run", str(run.run_dir)),
        *_training_data_lines(run),
        *_augmentation_lines(run),
        *_scored_set_lines(run),
        *_model_lines(run, model),
        *_engine_lines(run),
        ("Disk", _describe_disk_use(run, model)),
    ]
    reporter.say("\n".join(format_labelled(label, text) for label, text in lines))
    if run.state.step == 0:  # `reporter.note` writes only to the log file, while `say` also prints
        _log_left_out_rows(run, reporter)
        reporter.note(f"Model structure:\n{model.module}")
    else:
        reporter.say(f"Continuing from step {run.state.step}.")
    for note in run.notes:
        reporter.say(note)
    if advice := run.device_use.advice():
        reporter.say(f"Advice: {advice}")
    for warning in run.warnings:
        reporter.warn(warning)


def start_fields(run: PreparedRun) -> dict[str, Any]:
    """Returns the fields of the session's `start` line in `metrics.jsonl`."""
    engine = run.engine
    return {
        "world_size": engine.ranks.world_size,
        "engine": engine.name,
        "engine_detail": engine.description,
        "device": engine.device.type,
        "precision": engine.precision,
        "compile": "graphs" if engine.uses_cuda_graphs else engine.compiles_blocks,
        "accumulate": engine.accumulate,
        "batches_per_step": run.plan.step_shape.batches,
        "steps": run.state.step + run.plan.progress.steps_left(run.state),
        "parameter_bytes": engine.parameter_bytes,
        "versions": _library_versions(engine.name),
        "data": run.state.data,
        **run.device_use.start_fields(),
    }


def _library_versions(engine_name: str) -> dict[str, str]:
    libraries = ["torch", "accelerate", "safetensors"]
    if engine_name == "deepspeed":
        libraries.append("deepspeed")
    libraries += [name for name in FAMILY_LIBRARIES if name in sys.modules]  # optional ones, such as transformers
    versions = {"accel-asr": __version__, "python": platform.python_version()}
    return versions | {name: importlib.metadata.version(name) for name in libraries}


def _log_left_out_rows(run: PreparedRun, reporter: Reporter) -> None:
    left_out = run.data.left_out
    for reason, names in left_out.names.items():
        lines = [f"Left out, {reason}:", *names]
        if left_out.counts[reason] > len(names):
            lines.append("and more, which `accel-asr check` names")
        reporter.note("\n  ".join(lines))


def _training_data_lines(run: PreparedRun) -> Iterator[_Line]:
    settings = run.plan.job.data
    train = run.data.train
    left_out = run.data.left_out
    rows = _rows_of(train)
    yield "Train", _describe_size(train)
    if any(manifest.weight != 1 for manifest in settings.corpora):
        # `rows.bounds` holds the index of each manifest's first row, and then the number of all rows.
        for manifest, (start, end) in zip(settings.corpora, itertools.pairwise(rows.bounds), strict=True):
            yield "", f"{format_count(end - start, 'utterance')} of {manifest.path}, at a weight of {manifest.weight:g}"
    for remark in rows.remarks():
        yield "", remark
    if left_out.unchecked:  # training rows that may be copies of validation or test audio, and are trained on anyway
        suspects = f"{left_out.unchecked:,} more have the length and the transcript of a scored row, in another file"
        yield "", f"{suspects}; `accel-asr check` compares their samples"
    if settings.budget_seconds:
        too_long = int((train.seconds > settings.budget_seconds).sum())
        if too_long:
            yield "", f"{too_long:,} longer than data.batch_seconds, each in a micro-batch of its own"
    for reason, count in left_out.counts.items():
        others = f" and others, named in {run.run_dir.log_file.name}" if count > 1 else ""
        yield "Left out", f"{count:,} {reason}: {left_out.names[reason][0]}{others}"


def _augmentation_lines(run: PreparedRun) -> Iterator[_Line]:
    for number, text in enumerate(run.data.augmenter.describe() if run.data.augmenter else []):
        yield "" if number else "Augment", text


def _scored_set_lines(run: PreparedRun) -> Iterator[_Line]:
    may_overlap = run.plan.job.data.allow_overlap and run.state.step == 0  # the search is slow, so it runs only once
    for label, sets in (("Valid", run.data.valid), ("Test", run.data.test)):
        for name, corpus in sets.items():
            prefix = "" if name == label.lower() else f"{name}: "
            yield label, prefix + _describe_size(corpus)
            remarks = list(_rows_of(corpus).remarks())
            if may_overlap:
                remarks += _overlap_remarks(corpus, run.data.train)
            remarks += _untrainable_row_remarks(corpus, run.family)
            for remark in remarks:
                yield "", remark
    if not run.data.valid:
        yield "Valid", "none, so nothing is ranked and the latest checkpoint is the result"


def _overlap_remarks(scored: Corpus, train: Corpus) -> Iterator[str]:
    shared_rows = _rows_of(train).shared_with(_rows_of(scored))
    if len(shared_rows):
        example = train.utterances[int(shared_rows[0])].place
        count = format_count(len(shared_rows), "training utterance")
        yield f"its audio is in at least {count}, such as {example}: scores will look better than they are"


def _untrainable_row_remarks(scored: Corpus, family: Family) -> Iterator[str]:
    """Counts the rows of a validation or test set that the model could not train on.

    They are scored anyway, so that every model is scored on the same rows.
    """
    problems = (family.problem(utterance, seconds) for utterance, seconds in scored)
    counts = Counter((problem.reason, problem.has_loss) for problem in problems if problem)
    for (reason, has_loss), count in counts.items():
        loss_remark = "" if has_loss else ", but left out of the loss"
        yield f"{count:,} {reason}: scored all the same{loss_remark}"


def _model_lines(run: PreparedRun, model: BuiltModel) -> Iterator[_Line]:
    trainable: dict[str, int] = {}  # the number of parameters in each top-level part of the model
    frozen: dict[str, int] = {}
    for name, parameter in model.module.named_parameters():
        part = name.split(".")[0]
        trainable.setdefault(part, 0)
        frozen.setdefault(part, 0)
        counts = trainable if parameter.requires_grad else frozen
        counts[part] += parameter.numel()
    totals = f"{sum(trainable.values()):,} trainable and {sum(frozen.values()):,} frozen parameters"
    yield "Model", f"{run.plan.job.model.family}: {totals}"
    for part in trainable:
        yield "", f"{part}: {trainable[part]:,} trainable, {frozen[part]:,} frozen"
    for note in run.family.notes():
        yield "", note
    yield "Weights", model.origin


def _engine_lines(run: PreparedRun) -> Iterator[_Line]:
    engine = run.engine
    progress = run.plan.progress
    yield "Engine", f"{engine.description}, {format_count(engine.ranks.world_size, 'rank')}"
    yield "Device", run.device_use.describe()
    uses_tf32 = engine.device.type == "cuda" and run.plan.job.train.tf32
    yield "Precision", f"{engine.precision} with TF32" if uses_tf32 else engine.precision
    length = f"{progress.steps_left(run.state):,} to go, {progress.steps_per_epoch(run.state):,} per epoch"
    size = format_count(progress.batches_per_step, "micro-batch")
    yield "Steps", f"{length}, each of {size} (accumulate {engine.accumulate} per rank)"


def _describe_disk_use(run: PreparedRun, model: BuiltModel) -> str:
    settings = run.plan.job.checkpoint
    checkpoint_bytes = model.checkpoint_bytes(run.plan.job.optim)
    free_bytes = shutil.disk_usage(run.run_dir.path).free
    text = f"{decimal(checkpoint_bytes)} per checkpoint"
    if settings.keep_best == 0:
        text += ", and all are kept"
    else:
        best_count = settings.keep_best if run.data.valid else 0
        # The newest is kept even with `keep_last = 0`, and one more is on disk while it is being written.
        count = best_count + max(settings.keep_last, 1) + 1
        text += f", up to {decimal(checkpoint_bytes * count)} for {count}"
        if checkpoint_bytes * count > free_bytes:
            text += ", which is MORE than is free"
    if model.base_folder_bytes:  # the frozen tensors that checkpoints leave out, and that the run stores once
        text += f"; {decimal(model.base_folder_bytes)} once, in {run.run_dir.base.name}/"
    if model.first_weights_bytes:
        text += f"; {decimal(model.first_weights_bytes)} once, in {run.run_dir.first_weights.name}/"
    return f"{text}; {decimal(free_bytes)} free"


def _describe_size(corpus: Corpus) -> str:
    return format_corpus_size(len(corpus), float(corpus.seconds.sum()))


def _rows_of(corpus: Corpus) -> Rows:
    """Returns a set's utterances as `Rows`. A run reads every set through an index, which caches its manifest."""
    assert isinstance(corpus.utterances, Rows)
    return corpus.utterances

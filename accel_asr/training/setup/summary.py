"""What a run says before its first step."""

import importlib.metadata
import itertools
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from accel_asr import __version__
from accel_asr.checkpoint.ranking import best_first
from accel_asr.checkpoint.state import State
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.engine.plain import Engine
from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.models.weights.tensors import stored_tensors
from accel_asr.reporting.reporter import BestScore, Reporter
from accel_asr.reporting.terminal import format_corpus_size, format_labelled
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.setup.data import Data
from accel_asr.training.setup.device_use import DeviceUse
from accel_asr.training.setup.model import Model
from accel_asr.utils.text import format_count

Row = tuple[str, str]


def start_fields(engine: Engine, state: State, progress: TrainingProgress) -> dict[str, Any]:
    libraries = ["torch", "accelerate", "safetensors", *["deepspeed"] * (engine.name == "deepspeed")]
    libraries += [name for name in ("transformers", "peft", "funasr") if name in sys.modules]
    versions = {"accel-asr": __version__, "python": platform.python_version()}
    return {
        "world_size": engine.ranks.world_size,
        "engine": engine.name,
        "engine_detail": engine.description,
        "device": engine.device.type,
        "precision": engine.precision,
        "compile": "graphs" if engine.replays else engine.compiles,
        "accumulate": engine.accumulate,
        "batches_per_step": progress.step_batches,
        "steps": state.step + progress.steps_left(state),
        "parameter_bytes": engine.parameter_bytes,
        "versions": versions | {name: importlib.metadata.version(name) for name in libraries},
        "data": state.data,
    }


def best_so_far(state: State, metric: str) -> BestScore | None:
    steps = best_first(state.history, metric)[:1]
    return next(
        (BestScore(one.step, metric, one.scores[metric] or 0.0) for one in state.history if one.step in steps), None
    )


@dataclass(frozen=True)
class Summary:
    """Made before the engine shards the model, which changes what its tensors report."""

    job: Job
    family: Family
    data: Data
    model: Model
    engine: Engine
    progress: TrainingProgress
    state: State
    device_use: DeviceUse

    def report(self, reporter: Reporter) -> None:
        rows = [("Run", str(self.job.output_dir)), *self._data_rows(), *self._model_rows(), *self._engine_rows()]
        reporter.say("\n".join(format_labelled(label, text) for label, text in [*rows, self._disk_row()]))
        if self.state.step == 0:
            left_out = self.data.left_out
            for why, names in left_out.names.items():
                rest = ["and more, which `accel-asr check` names"] * (left_out.counts[why] > len(names))
                reporter.note("\n  ".join([f"Left out, {why}:", *names, *rest]))
            reporter.note(f"Model structure:\n{self.model.module}")

    def _data_rows(self) -> Iterator[Row]:
        data, settings = self.data, self.job.data
        yield "Train", _size(data.train)
        if isinstance(rows := data.train.utterances, Rows) and any(one.weight != 1 for one in settings.corpora):
            for one, (first, end) in zip(settings.corpora, itertools.pairwise(rows.bounds), strict=True):
                yield "", f"{format_count(end - first, 'utterance')} of {one.path}, at a weight of {one.weight:g}"
        yield from (("", remark) for remark in _remarks(data.train))
        if unchecked := data.left_out.unchecked:
            alike = f"{unchecked:,} more have the length and the transcript of a scored row, in another file"
            yield "", f"{alike}; `accel-asr check` compares their samples"
        if settings.budget_seconds and (over := int((data.train.seconds > settings.budget_seconds).sum())):
            yield "", f"{over:,} longer than data.batch_seconds, each in a micro-batch of its own"
        # These come after the remarks on the training rows, since a row with no label continues the one above.
        for why, count in data.left_out.counts.items():
            more = " and others, named in train.log" if count > 1 else ""
            yield "Left out", f"{count:,} {why}: {data.left_out.names[why][0]}{more}"
        for label, sets in (("Valid", data.valid), ("Test", data.test)):
            for name, corpus in sets.items():
                yield label, ("" if name == label.lower() else f"{name}: ") + _size(corpus)
                remarks = _remarks(corpus, data.train if settings.allow_overlap and self.state.step == 0 else None)
                yield from (("", remark) for remark in (*remarks, *self._without_loss(corpus)))
        if not data.valid:
            yield "Valid", "none, so nothing is ranked and the latest checkpoint is the result"

    def _without_loss(self, corpus: Corpus) -> Iterator[str]:
        problems = (self.family.problem(utterance, seconds) for utterance, seconds in corpus)
        for (why, has_loss), count in Counter((one.reason, one.has_loss) for one in problems if one).items():
            yield f"{count:,} {why}: scored all the same" + ("" if has_loss else ", but left out of the loss")

    def _model_rows(self) -> Iterator[Row]:
        sizes: dict[str, Counter[bool]] = {}
        for name, parameter in self.model.module.named_parameters():
            sizes.setdefault(name.split(".")[0], Counter())[parameter.requires_grad] += parameter.numel()
        total = sum(sizes.values(), Counter[bool]())
        yield "Model", f"{self.job.model.family}: {total[True]:,} trainable and {total[False]:,} frozen parameters"
        for part, size in sizes.items():
            yield "", f"{part}: {size[True]:,} trainable, {size[False]:,} frozen"
        yield from (("", note) for note in self.family.notes())
        yield "Weights", self.model.origin

    def _engine_rows(self) -> Iterator[Row]:
        engine, state, progress = self.engine, self.state, self.progress
        per_epoch = self.device_use.epoch_steps
        yield "Engine", f"{engine.description}, {format_count(engine.ranks.world_size, 'rank')}"
        yield "Device", self.device_use.in_words()
        yield (
            "Precision",
            engine.precision + (" with TF32" if engine.device.type == "cuda" and progress.train.tf32 else ""),
        )
        yield (
            "Steps",
            (
                f"{progress.steps_left(state):,} to go, {per_epoch:,} per epoch, "
                f"each of {format_count(progress.step_batches, 'micro-batch')} (accumulate {engine.accumulate} per rank)"
            ),
        )

    def _disk_row(self) -> Row:
        settings, tensors = self.job.checkpoint, stored_tensors(self.model.module)
        each = self.model.checkpoint_bytes(self.job.optim)
        text = f"{decimal(each)} per checkpoint, and all are kept"
        free = shutil.disk_usage(self.job.output_dir).free
        if settings.keep_best:
            count = settings.keep_best * bool(self.data.valid) + max(settings.keep_last, 1) + 1  # one is being written
            text = f"{decimal(each)} per checkpoint, up to {decimal(each * count)} for {count}"
            text += ", which is MORE than is free" if each * count > free else ""
        if self.model.base_names:
            text += f"; {decimal(sum(tensors[name].nbytes for name in self.model.base_names))} once, in base/"
        return "Disk", f"{text}; {decimal(free)} free"


def _size(corpus: Corpus) -> str:
    return format_corpus_size(len(corpus), float(corpus.seconds.sum()))


def _remarks(corpus: Corpus, train: Corpus | None = None) -> Iterator[str]:
    if isinstance(rows := corpus.utterances, Rows):
        yield from rows.remarks()
        if train and isinstance(train.utterances, Rows) and len(shared := train.utterances.shared_with(rows)):
            first = train.utterances[int(shared[0])].place
            count = format_count(len(shared), "training utterance")
            yield f"its audio is in at least {count}, such as {first}: scores will flatter"

"""The `export` command: loads a model, lets its family write one format, and adds the model card and the file list.

A family is the code for one kind of model, such as Whisper.
"""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable
from pathlib import Path

import torch

from accel_asr.errors import UserError
from accel_asr.exporting.card import Card
from accel_asr.exporting.check_plan import plan_check
from accel_asr.exporting.file_list import find_unchanged_files, write_file_list
from accel_asr.exporting.request import ExportRequest
from accel_asr.exporting.runtime_check import RuntimeCheck, RuntimeReport
from accel_asr.inference.loading import (
    ResolvedModel,
    build_with_unread_weights,
    load_model,
    open_model,
    retry_if_pruned,
)
from accel_asr.inference.recognizer import decoding_ranks
from accel_asr.job.source import parse_override
from accel_asr.job.values import absolute, match_keyword
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.deployment.exporter import Deployment, RuntimeExporter
from accel_asr.models.family import StreamingExporter
from accel_asr.models.ineffective_keys import unread_key_warnings
from accel_asr.models.weights.lazy import LazyTensors
from accel_asr.models.weights.tensors import stored_tensors
from accel_asr.reporting.comparison import describe_blend, describe_dropped_style, find_scores
from accel_asr.run_dir import outputs
from accel_asr.utils import disk
from accel_asr.utils.terminal import show_warning
from accel_asr.utils.text import format_list

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"

_KEYS_THAT_NO_CHECK_READS = "decode.*method decode.beam decode.hotword* decode.lm* decode.word_bonus decode.precision"

Writer = Callable[[Path], str | Deployment]  # writes the model into a folder, and returns the code for its card


def export_model(request: ExportRequest) -> str:
    """Exports a model into the folder `request.target`, and returns the message for the user.

    Under a launcher, every rank must call this. Only the main rank writes, and the others wait for it.
    """
    # An existing folder is accepted only if it holds nothing but the unchanged files of an earlier export.
    output = outputs.claim_folder(absolute(request.target), find_unchanged_files)
    with contextlib.closing(decoding_ranks(request.overrides)) as ranks:

        def load() -> tuple[ResolvedModel, RuntimeCheck | None, list[Writer]]:
            resolved = open_model(request.model, request.overrides, ranks, to_export=True)
            format_name = _choose_format(resolved, request.format_name)
            check = plan_check(resolved, format_name, request, ranks)
            return resolved, check, [_prepare_writer(resolved, format_name, request.base)] if ranks.is_main else []

        # A run that is still training may delete the chosen checkpoint while it is being opened.
        resolved, check, writers = retry_if_pruned(request.model, ranks, load)
        message = ranks.on_main(lambda: _write_export(request, output, resolved, check, writers))
    return message if ranks.is_main else ""


def _write_export(
    request: ExportRequest,
    output: outputs.OutputPath,
    resolved: ResolvedModel,
    check: RuntimeCheck | None,
    writers: list[Writer],
) -> str:
    """Writes the folder. It takes the one writer out of `writers`, so that the model is freed before the check."""
    overridden_keys = dict(map(parse_override, request.overrides))
    unread_keys = "data decode" if check is None else _KEYS_THAT_NO_CHECK_READS
    for warning in unread_key_warnings(overridden_keys, unread_keys, command="export"):
        show_warning(warning)
    format_name = _choose_format(resolved, request.format_name)
    with output.write_folder() as folder:
        logger.debug("Writing %s as %s into %s.", resolved.name, format_name, folder)
        written = writers.pop()(folder)
        report = _finish_folder(folder, resolved, format_name, written, check)
    lines = [f"Exported {resolved.name} as {format_name} into {output.user_path}", *report.describe()]
    return "\n".join([*lines, f"Its {CARD_FILE} shows how to use it."])


def _prepare_writer(resolved: ResolvedModel, format_name: str, base: Path | None) -> Writer:
    """Opens the model's weights, and loads them unless the format's exporter reads them itself."""
    family = resolved.family
    exporter = family.exporters[format_name]
    if not isinstance(exporter, StreamingExporter | RuntimeExporter):
        return functools.partial(exporter, family, load_model(family, resolved.checkpoint, base, torch.device("cpu")))
    network, saved = build_with_unread_weights(family, resolved.checkpoint, base)
    tensors = stored_tensors(network)
    values = LazyTensors.of(tensors) | saved
    weights = {tensor: values.entries[name] for name, tensor in tensors.items()}
    return functools.partial(exporter.write, family, network.eval(), weights)


def _choose_format(resolved: ResolvedModel, requested: str | None) -> str:
    """Returns the requested format as the family spells it, or the family's first format if none is requested."""
    formats = list(resolved.family.exporters)
    family_name = resolved.job.model.family
    if not formats:
        raise UserError(
            f"No format fits the family {family_name}. Its weights are plain safetensors in {resolved.name}."
        )
    format_name = match_keyword(requested or formats[0], formats)
    if format_name not in formats:
        raise UserError(
            f'The format "{requested}" does not fit the {family_name} family. Those that do: {format_list(formats)}.'
        )
    return format_name


def _finish_folder(
    folder: Path, resolved: ResolvedModel, format_name: str, written: str | Deployment, check: RuntimeCheck | None
) -> RuntimeReport:
    """Runs and quantises the written model if that is planned, and adds the card and the list of files."""
    report = RuntimeReport([], [])
    if isinstance(written, Deployment):
        usage = f"{written.load_code}\n{written.transcribe_code}"
        if check is not None:
            gc.collect()
            report = check.run(folder, written)
    else:
        usage = written
    (folder / CARD_FILE).write_text(str(_build_card(resolved, format_name, usage, report)), encoding="utf-8")
    for path in folder.rglob("*.safetensors"):  # safetensors makes files that only their owner can read
        disk.share_like_its_folder(path)
    write_file_list(folder, format_name)
    return report


def _build_card(resolved: ResolvedModel, format_name: str, usage: str, report: RuntimeReport) -> Card:
    family = resolved.family
    checkpoint = resolved.checkpoint  # None for a pretrained model that is exported as it is
    languages: list[str] = []
    remarks: list[str] = []
    if isinstance(family, BuiltinFamily):
        languages = family.languages
        remarks = family.card_remarks() if checkpoint else []  # they describe training, which only a checkpoint had
    scored_sets = find_scores(checkpoint) if checkpoint else []
    if checkpoint:
        blend_remarks = describe_blend(checkpoint.state, resolved.job.checkpoint.metric)
        remarks = [*blend_remarks, *describe_dropped_style(scored_sets), *remarks]
    return Card(
        family=resolved.job.model.family,
        format=format_name,
        bases=family.bases,
        languages=languages,
        steps=checkpoint.state.weight_steps if checkpoint else [],
        scores=[line for scored in scored_sets for line in scored if line],
        remarks=remarks,
        sample_rate=family.sample_rate,
        usage=usage,
        runtime=report,
    )

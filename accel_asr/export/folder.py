"""`export`: choosing the format, and writing the folder with its model card."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.errors import UserError
from accel_asr.export.card import Card
from accel_asr.inference.loading import ResolvedModel, load_model, open_model, retry_if_pruned
from accel_asr.inference.recognizer import decoding_ranks
from accel_asr.job.source import parse_override
from accel_asr.job.values import absolute, match_keyword
from accel_asr.models import ineffective_keys
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.run_dir import outputs
from accel_asr.run_dir.metrics import find_base_line, read_metrics
from accel_asr.utils import disk
from accel_asr.utils.terminal import show_warning
from accel_asr.utils.text import format_list

CARD_FILE, LIST_FILE = "README.md", "accel-asr-export.json"


def export_model(name: str, asked: str | None, target: Path, overrides: Sequence[str], base: Path | None) -> str:
    """Returns what was done, in words. Under a launcher all ranks must meet, and only the main one writes."""
    output = outputs.claim_folder(absolute(target), _untouched_files)
    with contextlib.closing(decoding_ranks(overrides)) as ranks:

        def load() -> tuple[ResolvedModel, nn.Module | None]:
            found = open_model(name, overrides, ranks, must_beat_base=True)
            _format(found, asked)
            cpu = torch.device("cpu")
            return found, load_model(found.family, found.checkpoint, base, cpu) if ranks.is_main else None

        found, model = retry_if_pruned(name, ranks, load)
    if model is None:
        return ""
    chosen = _format(found, asked)
    for warning in ineffective_keys.unread_key_warnings(dict(map(parse_override, overrides)), "data decode", "export"):
        show_warning(warning)
    with output.write_folder() as folder:
        usage = found.family.exporters[chosen](found.family, model, folder)
        (folder / CARD_FILE).write_text(str(_card(found, chosen, usage)), encoding="utf-8")
        for path in folder.rglob("*.safetensors"):
            disk.share_like_its_folder(path)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        checksums = {path.relative_to(folder).as_posix(): disk.sha256(path) for path in files}
        listing = {"format": chosen, "files": list(checksums), "checksums": checksums}
        (folder / LIST_FILE).write_text(json.dumps(listing, indent=1))
    return f"Exported {found.name} as {chosen} into {output.user_path}\nIts {CARD_FILE} shows how to use it."


def _untouched_files(folder: Path) -> list[Path]:
    """The list is written last. So a file that it has no checksum for is untouched if it is no newer."""
    try:
        listing = json.loads((folder / LIST_FILE).read_bytes())
        checksums, written = dict(listing.get("checksums", {})), (folder / LIST_FILE).stat().st_mtime_ns
        names = [name for name in listing["files"] if (folder / name).is_file()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []

    def is_untouched(name: str) -> bool:
        if name in checksums:
            return disk.sha256(folder / name) == checksums[name]
        return (folder / name).stat().st_mtime_ns <= written

    return [folder / name for name in (LIST_FILE, *filter(is_untouched, names))]


def _format(found: ResolvedModel, asked: str | None) -> str:
    writers, family = found.family.exporters, found.job.model.family
    if not writers:
        raise UserError(f"No format fits the family {family}. Its weights are plain safetensors in {found.name}.")
    chosen = match_keyword(asked or next(iter(writers)), writers)
    if chosen not in writers:
        raise UserError(
            f'The format "{asked}" does not fit the {family} family. Those that do: {format_list(writers)}.'
        )
    return chosen


def _card(found: ResolvedModel, chosen: str, usage: str) -> Card:
    family = found.family
    checkpoint = found.checkpoint
    steps = checkpoint.state.weight_steps if checkpoint else []
    return Card(
        family=found.job.model.family,
        format=chosen,
        bases=family.bases,
        languages=family.languages if isinstance(family, BuiltinFamily) else [],
        steps=steps,
        scores=list(_scores(checkpoint, steps)) if checkpoint else [],
        remarks=family.card_remarks() if checkpoint and isinstance(family, BuiltinFamily) else [],
        sample_rate=family.sample_rate,
        usage=usage,
    )


def _scores(checkpoint: Checkpoint, steps: list[int]) -> Iterator[dict[str, Any]]:
    """The scores of these very weights, and the base's where they compare."""
    state = checkpoint.state
    lines = read_metrics(checkpoint.run) if checkpoint.run else []
    validations = [line for line in lines if line["event"] == "valid"]
    first = [line for line in validations if line["step"] == 0]
    if first and state.first_scores and state.first_scores.items() <= first[0].items():  # or the validation has changed
        yield from first
    if state.validations:
        yield from ({**line, "event": "valid", "step": state.step} for line in state.validations)
    else:
        yield from (line for line in validations if [line["step"]] == steps)
    for test in (line for line in lines if line["event"] == "test" and line.get("steps") == steps):
        if base := find_base_line(test, lines):
            yield {**base, "event": "test"}
        yield test

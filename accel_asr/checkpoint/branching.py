"""Starts a new run from a checkpoint of another one, as `resume --set output_dir=NEW` does."""

import contextlib
import logging
import shutil
from pathlib import Path

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.run_dir.layout import RunDir
from accel_asr.run_dir.metrics import copy_metrics
from accel_asr.utils import disk

logger = logging.getLogger(__name__)


def branch_from(checkpoint: Checkpoint, new_run: RunDir) -> None:
    """Copies a checkpoint into the new run, with the earlier checkpoints and the metrics up to its step.

    The new run needs that history to go on ranking and averaging as the old one would have.
    """
    step = checkpoint.state.step
    old_run = checkpoint.run
    if old_run is not None:
        copy_metrics(old_run, new_run, checkpoint.state.metrics_lines)
    _link_folder(checkpoint.path, new_run.checkpoint(step))
    if old_run is None:
        return
    if old_run.first_weights.is_dir():
        _link_folder(old_run.first_weights, new_run.first_weights)
    for earlier_step in old_run.checkpoint_steps():
        if earlier_step < step:
            with contextlib.suppress(FileNotFoundError):  # the old run may be live, and prune it meanwhile
                _link_folder(old_run.checkpoint(earlier_step), new_run.checkpoint(earlier_step))


def _link_folder(source: Path, target: Path) -> None:
    """Copies a checkpoint by hard links where possible. That is safe, since its files are never modified in place."""
    with disk.new_folder(target) as folder:
        for file in source.iterdir():
            if not file.is_file():
                continue
            try:
                (folder / file.name).hardlink_to(file)
            except OSError as error:
                logger.debug("Copying %s, which cannot be hard-linked: %s", file, error)
                shutil.copyfile(file, folder / file.name)

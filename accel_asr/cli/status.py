"""`accel-asr status`: prints the state of a run from its files, without loading torch."""

import json
from pathlib import Path

from accel_asr.cli.arguments import AsJson, Run, Verbose
from accel_asr.engine import launcher
from accel_asr.utils.terminal import show


def status(run: Run = Path(), as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Show a run's curves, its checkpoints and the next command.

    The run may still be training.
    """
    if launcher.global_rank() != 0:  # under a launcher every rank runs this command, and one is enough
        return
    from accel_asr.checkpoint.lookup import find_run
    from accel_asr.reporting.run_view import RunView
    from accel_asr.reporting.status import format_status, status_fields

    view = RunView(find_run(run))
    if as_json:
        show(json.dumps(status_fields(view)))
    else:
        show("\n".join(format_status(view)))

"""`accel-asr demo`: shows the whole workflow on a small corpus of synthetic speech."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Verbose
from accel_asr.engine import launcher
from accel_asr.errors import Stopped, UserError


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="The folder to write the corpus, the job and the run to.")
    ] = Path("demo"),
    recordings_only: Annotated[
        bool, typer.Option("--recordings-only", help="Write the tutorial's sample recordings, and train nothing.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Fine-tune whisper-tiny on synthetic speech, survive a kill, and export the model."""
    if launcher.world_size() > 1:
        raise UserError("The demo runs as one process. Afterwards, its job.toml trains under any launcher.")
    try:
        from accel_asr.cli.demo import walkthrough

        if recordings_only:
            walkthrough.write_tutorial_recordings(folder)
        else:
            raise typer.Exit(walkthrough.run_demo(folder))
    except KeyboardInterrupt:
        raise Stopped("The demo was stopped. Run the same command to continue.") from None

"""`accel-asr configs`: writes the configuration files for `accelerate launch`, one for each way to train."""

from pathlib import Path
from typing import Annotated

import typer

from accel_asr.cli.arguments import Verbose
from accel_asr.utils.terminal import show


def configs(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder to write the files to.")] = Path(
        "accelerate_configs"
    ),
    verbose: Verbose = False,
) -> None:
    """Write the launch configurations for DDP, FSDP, DeepSpeed and several machines."""
    from accel_asr.engine.configs import CONFIGS
    from accel_asr.run_dir.outputs import claim_file

    contents = {folder / f"{name}.yaml": text.encode() for name, text in CONFIGS.items()}
    unwritten = [path for path, content in contents.items() if not _has_content(path, content)]
    # `claim_file` refuses to overwrite a file. Unchanged files were left out above, so the command can be repeated.
    # All other paths are claimed before the first write, so nothing is written if the user has edited any of the files.
    outputs = [claim_file(path, hint="Give another folder.") for path in unwritten]
    for output in outputs:
        output.write(contents[output.user_path])
    show("\n".join(str(path) for path in contents))


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content

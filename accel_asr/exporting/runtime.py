"""Runs an export in its own runtime, by the code of its card."""

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from accel_asr.data.audio.audio_io import Wave
from accel_asr.errors import RunError
from accel_asr.models.deployment.exporter import Deployment
from accel_asr.utils.terminal import Progress

logger = logging.getLogger(__name__)

_RUNNER = Path(__file__).with_name("card_runner.py")


def transcribe_in_runtime(
    folder: Path, deployment: Deployment, waves: Sequence[Wave], sample_rate: int, activity: str
) -> list[str]:
    """Returns the text of each wave. `activity` names the work in the lines of progress.

    The runtime gets a process of its own, since sherpa-onnx ends its process on a model that it cannot use.
    """
    progress = Progress(activity, sum(map(len, waves)) / sample_rate, is_shown=True).announce()
    texts: list[str] = []
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryFile() as error_file:
        waves_file = Path(temporary, "waves.npz")
        np.savez(waves_file, *waves)
        request = {"folder": str(folder), "waves": str(waves_file)}
        request |= {"load_code": deployment.load_code, "transcribe_code": deployment.transcribe_code}
        command = [sys.executable, "-P", str(_RUNNER)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=error_file) as process:
            assert process.stdin is not None and process.stdout is not None
            try:
                with process.stdin:
                    process.stdin.write(json.dumps(request).encode())
                for wave, line in zip(waves, process.stdout, strict=False):
                    texts.append(" ".join(json.loads(line).split()))
                    progress.advance(len(wave) / sample_rate)
                process.wait()
            finally:
                process.kill()  # it is still running only if this process was interrupted
        error_file.seek(0)
        errors = error_file.read().decode(errors="replace").strip()
    logger.debug("The runtime ended with code %d, and said: %s", process.returncode, errors)
    if process.returncode or len(texts) < len(waves):
        cause = errors.rpartition("\n")[2] or f"it ended with code {process.returncode}"
        raise RunError(f"The export fails in its runtime, so nothing is written: {cause}")
    return texts

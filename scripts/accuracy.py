"""Train `examples/fsdd.toml` and check its test WER and its time.

python -m scripts.accuracy
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

JOB = Path(__file__).parent.parent / "examples" / "fsdd.toml"
MOST_WER, MOST_SECONDS = 3.0, 600


def main(seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run, started = Path(folder) / "fsdd", time.monotonic()
        overrides = ["--set", f"output_dir={run}", "--set", f"seed={seed}"]
        if code := subprocess.run([sys.executable, "-m", "accel_asr", "train", JOB, *overrides]).returncode:
            raise SystemExit(code)
        seconds, test = time.monotonic() - started, json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"FSDD test WER {test['wer']:.2f}% on {test['utterances']} utterances, in {seconds:.0f} s")
    if test["wer"] > MOST_WER or seconds > MOST_SECONDS:
        raise SystemExit(f"The target is at most {MOST_WER}% in {MOST_SECONDS} s.")


if __name__ == "__main__":
    typer.run(main)

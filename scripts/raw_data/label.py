"""Tunes whisper-tiny on model-labelled speechocean, and compares its test WER with that of the untuned model.

    python -m scripts.raw_data.label [TEACHER] [--precision P] [--keep FOLDER]

The teacher labels every third clip of the training audio. No human transcript is trained or validated on: `init` holds
out some of the model-labelled rows. With --keep, a stopped measurement continues.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from scripts import measuring
from scripts.raw_data import material

_MIN_GAIN = 0.2
_CLIP_STRIDE = 3


def measure(teacher: material.Model, folder: Path) -> dict[str, float]:
    audio_list = folder / "audio.txt"
    clips = material.read_split("speechocean", "train")[::_CLIP_STRIDE]
    audio_list.write_text("".join(f"{clip.path.resolve()}\n" for clip in clips))
    labelled = folder / "labelled.jsonl"
    arguments = ["label", *teacher.arguments, str(audio_list), "-o", str(labelled), "--json"]
    result = json.loads(measuring.run_command(*arguments, capture=True))

    base = material.Model(material.WHISPER_TINY, teacher.precision)
    job = folder / "job.toml"
    run = folder / "run"
    if not job.exists():
        settings = measuring.set_options([f"output_dir={run}", f"train.precision={base.precision}", *base.settings])
        measuring.run_command("init", labelled, "--pretrained", base.name, "-o", job, *settings)
    measuring.run_command("train", job, *measuring.set_options([measuring.NO_BLEND, measuring.ONE_RATE]))

    test = measuring.SHARED_DATA / "speechocean/test.jsonl"
    # The teacher and the base write some numbers as digits, which only this normaliser does not count as errors.
    untuned = measuring.evaluate(base.name, test, *base.settings, "decode.normalize=english")["wer"]
    tuned = measuring.evaluate(run, test, "decode.normalize=english")["wer"]
    return {
        "utterances": result["utterances"],
        "seconds": result["seconds"],
        **result["dropped_seconds"],
        "untuned_wer": untuned,
        "tuned_wer": tuned,
        "gain": 1 - tuned / untuned,
    }


def main(
    teacher: Annotated[str, typer.Argument(help="The model that labels.")] = material.PARAKEET,
    precision: material.Precision = "auto",
    keep: Annotated[Path | None, typer.Option(help="A folder for the labels and the run.")] = None,
) -> None:
    """Prints the scores. The exit code is 1 if the WER does not fall by a fifth."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = (keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if not material.report(teacher, measure(material.Model(teacher, precision), folder), {"gain": _MIN_GAIN}):
            raise SystemExit(1)


if __name__ == "__main__":
    typer.run(main)

"""Measures what `model.window = "trimmed"` saves in training time, and what it costs in accuracy on long speech.

    python -m scripts.whisper_windows [KEY=VALUE]...

Whisper's encoder normally sees every clip padded to a full window of 30 s. A trimmed window ends soon after the audio.
This fine-tunes Whisper once for each choice of training clips and of window, and prints a Markdown table.
"""

import itertools
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from scripts import measuring

_JOB = measuring.EXAMPLES / "whisper-librispeech.toml"
# The job settings for each row of the table. Training on short clips alone is the hard case, since a trimmed window
# then never reaches the positions that long speech has.
_CLIP_SETTINGS = {"up to 6 s": ["data.max_seconds=6", "data.max_left_out=1", "train.epochs=3"], "all": []}
_WINDOW_SETTINGS = {
    "trimmed": ["model.window=trimmed", "model.full_share=0"],
    "a fifth full": ["model.window=trimmed", "model.full_share=0.2"],
    "full": ["model.window=full"],
}
_VALIDATE_ONLY_AT_THE_END = ["train.valid_at_start=false", "train.valid_every=100 epochs"]
_HEADER = "| Training clips | Window | Training seconds | Held-out loss | Held-out WER | Test WER |"


def _measure_untrained_rows(run: measuring.Run) -> list[str]:
    """Returns the table's row for the model before training, if this run has validated it, and otherwise no rows."""
    rows = []
    for valid in run.events("valid")[:-1]:
        test = measuring.evaluate(run.job["model"]["pretrained"], run.test_manifest, "model.language=en")
        rows.append(f"| none | | | {valid['loss']:.2f} | {valid['wer']:.1f}% | {test['wer']:.1f}% |")
    return rows


def _format_trained_row(run: measuring.Run, clips: str, window: str) -> str:
    valid = run.events("valid")[-1]
    (test,) = run.events("test")
    seconds = sum(epoch["seconds"] for epoch in run.events("epoch"))
    return f"| {clips} | {window} | {seconds:.0f} | {valid['loss']:.2f} | {valid['wer']:.1f}% | {test['wer']:.1f}% |"


def main(
    settings: Annotated[list[str] | None, typer.Argument(help="More keys for the job.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A folder for the runs.")] = None,
) -> None:
    """Trains with each window, and prints the table."""
    rows = [_HEADER]
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        for number, (clips, window) in enumerate(itertools.product(_CLIP_SETTINGS, _WINDOW_SETTINGS)):
            run_settings = list(_VALIDATE_ONLY_AT_THE_END)
            if number == 0:  # all runs start from the same model, so only the first one scores it
                run_settings.append("train.valid_at_start=true")
            run_settings += [*_CLIP_SETTINGS[clips], *_WINDOW_SETTINGS[window], *(settings or [])]
            run = measuring.train(
                _JOB, folder / f"{clips}-{window}".replace(" ", "-"), measuring.NO_BLEND, *run_settings
            )
            rows += _measure_untrained_rows(run)
            rows.append(_format_trained_row(run, clips, window))
    print("\n".join(rows))


if __name__ == "__main__":
    typer.run(main)

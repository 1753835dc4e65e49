"""What Whisper's trimmed window costs on long speech, and what it saves.

python -m scripts.whisper_windows [KEY=VALUE]...
"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from scripts import measuring

JOB = measuring.EXAMPLES / "whisper-librispeech.toml"
# Training on short clips alone is the hard case: a trimmed window then never reaches the positions of long speech.
CORPORA = {"up to 6 s": ["data.max_seconds=6", "data.max_left_out=1", "train.epochs=3"], "all": []}
WINDOWS = {
    "trimmed": ["model.window=trimmed", "model.full_share=0"],
    "a fifth full": ["model.window=trimmed", "model.full_share=0.2"],
    "full": ["model.window=full"],
}
ONE_RESULT = ["train.valid_at_start=false", "train.valid_every=100 epochs"]


def main(
    settings: Annotated[list[str] | None, typer.Argument(help="More keys for the job.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A folder for the runs.")] = None,
) -> None:
    rows = ["| Training clips | Window | Training seconds | Held-out loss | Held-out WER | Test WER |"]
    with tempfile.TemporaryDirectory() as folder:
        for corpus, selection in CORPORA.items():
            for window, keys in WINDOWS.items():
                path = (keep or Path(folder)) / f"{corpus}-{window}".replace(" ", "-")
                first = ["train.valid_at_start=true"] * (len(rows) == 1)
                run = measuring.train(JOB, path, *ONE_RESULT, *first, *selection, *keys, *(settings or []))
                (*start, valid), (test,) = run.events("valid"), run.events("test")
                for line in start:
                    before = measuring.evaluate(run.job["model"]["pretrained"], run.test_manifest, "model.language=en")
                    rows.append(f"| none | | | {line['loss']:.2f} | {line['wer']:.1f}% | {before['wer']:.1f}% |")
                seconds = sum(line["seconds"] for line in run.events("epoch"))
                scores = f"{valid['loss']:.2f} | {valid['wer']:.1f}% | {test['wer']:.1f}%"
                rows.append(f"| {corpus} | {window} | {seconds:.0f} | {scores} |")
    print("\n".join(rows))


if __name__ == "__main__":
    typer.run(main)

"""Takes each published model through its whole life with LoRA, and compares it with transformers and peft.

python -m scripts.real_models.check --torchaudio FOLDER [MODEL]...

Only the reference gets torchaudio, which transformers needs for Granite's features. accel-asr runs without it.
"""

import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
import safetensors
import soundfile
import torch
import typer

from accel_asr.data.audio import audio_io
from accel_asr.data.manifests import read_manifest
from accel_asr.models.registry import family_for_pretrained
from accel_asr.run_dir.layout import RunDir
from scripts.accuracy import Figure, report
from scripts.measuring import SHARED_DATA, folder_bytes, set_options
from scripts.real_models.processes import Measured, run_measured

# Maps a short name to the hub id, and to the settings that say that the speech is English.
MODELS = {
    "granite": ("ibm-granite/granite-speech-5.0-470m-turboctc", []),
    "parakeet": ("nvidia/parakeet-ctc-0.6b", []),
    "parakeet-tdt": ("nvidia/parakeet-tdt-0.6b-v3", []),
    "canary": ("nvidia/canary-1b-v2", []),  # it must detect the language
    "whisper": ("openai/whisper-large-v3-turbo", ["model.language=en"]),
}
_CORPUS = SHARED_DATA / "speechocean"
_WEIGHTS_FILE = "model.safetensors"
_SAMPLE_RATE = 16_000
_COMPARED_UTTERANCES = 20  # for the model as it was published
_TRANSDUCER_TEST_UTTERANCES = 50  # its search is our own, so it is compared on the test set too
_EXPORT_UTTERANCES = 2  # these also are the validation set
_TRAINING_UTTERANCES = 40
# The run saves at steps 2 and 4. It is killed once it has logged step 3, which the resumed run must repeat exactly.
_KILLED_STEP = 3
_SHORT_RUN = ["model.lora=true", "data.batch_seconds=15", "train.steps=4", "train.valid_every=2", "train.log_every=1"]
_SHORT_RUN += ["train.valid_at_start=false", "checkpoint.average_best=0", "checkpoint.base_weight=0"]
_MAX_PEAK_FACTOR = 1.3  # a command may take this many times the weights in fp32, and `_MAX_PEAK_EXTRA_GB` more
_MAX_PEAK_EXTRA_GB = 1.0
_GB = 1e9


@dataclass(frozen=True)
class Workspace:
    """A folder for one model's files, and the commands that run there."""

    folder: Path
    torchaudio: Path

    def accel_asr(self, *words: str | Path, should_kill: Callable[[], bool] | None = None) -> Measured:
        return run_measured([sys.executable, "-m", "accel_asr", *words], self.folder / f"{words[0]}.log", should_kill)

    def count_differences(self, model: str | Path, files: Sequence[Path], ours: Measured) -> int:
        """Prints each file for which the reference gives another text than `transcribe` did, and counts them."""
        script = Path(__file__).with_name("reference.py")
        command: list[str | Path] = ["env", f"PYTHONPATH={self.torchaudio}", sys.executable, script, model, *files]
        expected = json.loads(run_measured(command, self.folder / "reference.log").output)
        triples = zip(files, ours.output.splitlines(), expected, strict=True)
        differences = [(file.name, text, reference) for file, text, reference in triples if text != reference]
        for name, text, reference in differences:
            print(f"{model}, {name}: {text!r} here, and {reference!r} in the reference")
        return len(differences)

    def write_clips(self, split: str, count: int, manifest_rows: int) -> list[Path]:
        """Writes evenly spaced utterances of the corpus as WAV files, and a manifest of the first of them."""
        utterances = read_manifest(_CORPUS / f"{split}.jsonl")
        rows = []
        for utterance in utterances[:: len(utterances) // count][:count]:
            path = self.folder / f"{utterance.key}.wav"
            soundfile.write(path, audio_io.load(utterance, _SAMPLE_RATE), _SAMPLE_RATE)
            rows.append({"source": str(path), "target": utterance.target})
        (self.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:manifest_rows]))
        return [Path(row["source"]) for row in rows]


def _read_events(run: RunDir, event: str) -> list[dict[str, Any]]:
    text = run.metrics_file.read_text() if run.metrics_file.exists() else ""
    lines = [json.loads(line) for line in text.split("\n")[:-1]]  # the last line may be only half written
    return [line for line in lines if line["event"] == event]


def _count_fp32_bytes(weights_file: Path) -> int:
    """Returns the size of the file's tensors in fp32, the precision of decoding. The file may store fewer bits."""
    with safetensors.safe_open(weights_file, "pt") as weights:
        names = weights.keys()
        return torch.float32.itemsize * sum(math.prod(weights.get_slice(name).get_shape()) for name in names)


def measure(workspace: Workspace, name: str, language: Sequence[str]) -> Iterator[Figure]:
    """Yields the figures of one model."""
    folder = workspace.folder
    snapshot = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", _WEIGHTS_FILE])
    workspace.write_clips("train", _TRAINING_UTTERANCES, _TRAINING_UTTERANCES)
    files = workspace.write_clips("valid", _COMPARED_UTTERANCES, _EXPORT_UTTERANCES)
    untuned = workspace.accel_asr("transcribe", name, *files, *set_options(language))
    yield Figure("other transcripts, untuned", workspace.count_differences(name, files, untuned), limit=0)
    yield Figure("GB to transcribe those", untuned.peak_bytes / _GB)
    if family_for_pretrained(name, "MODEL") == "transducer":
        test_files = workspace.write_clips("test", _TRANSDUCER_TEST_UTTERANCES, manifest_rows=0)
        ours = workspace.accel_asr("transcribe", name, *test_files)
        yield Figure("other transcripts of the test set", workspace.count_differences(name, test_files, ours), limit=0)

    run = RunDir(folder / "run")
    yield from _measure_training(workspace, run, name, language)
    weight_gb = _count_fp32_bytes(Path(snapshot) / _WEIGHTS_FILE) / _GB
    limit_gb = _MAX_PEAK_FACTOR * weight_gb + _MAX_PEAK_EXTRA_GB
    yield Figure("GB of weights in fp32", weight_gb)
    yield Figure("GB to average and validate", workspace.accel_asr("average-best", run.path).peak_bytes / _GB, limit_gb)
    files = files[:_EXPORT_UTTERANCES]
    tuned = workspace.accel_asr("transcribe", run.average, *files)
    yield Figure("GB to load and transcribe", tuned.peak_bytes / _GB, limit_gb)
    for format_name in ("hf", "peft"):
        export = folder / format_name
        exporting = workspace.accel_asr("export", run.average, "--format", format_name, "-o", export)
        yield Figure(f"GB to export as {format_name}", exporting.peak_bytes / _GB, limit_gb)
        yield Figure("  its MB on disk", folder_bytes(export) / 1e6)
        yield Figure("  its other transcripts", workspace.count_differences(export, files, tuned), limit=0)


def _measure_training(workspace: Workspace, run: RunDir, name: str, language: Sequence[str]) -> Iterator[Figure]:
    """Trains the job of `init`, kills it, and resumes it."""
    folder = workspace.folder
    job = folder / "job.toml"
    settings = [*language, *_SHORT_RUN, f"output_dir={run.path}", f"data.valid={folder / 'valid.jsonl'}"]
    init = workspace.accel_asr("init", folder / "train.jsonl", "--pretrained", name, "-o", job, *set_options(settings))
    yield Figure("GB that init estimates", float(re.findall(r"Memory: about ([\d.]+) GB", init.output)[0]))

    started = time.monotonic()
    seconds_until: dict[str, float] = {}

    def has_logged_the_step() -> bool:
        for event in ("start", "train"):
            if _read_events(run, event):
                seconds_until.setdefault(event, time.monotonic() - started)
        return len(_read_events(run, "train")) >= _KILLED_STEP

    killed = workspace.accel_asr("train", job, should_kill=has_logged_the_step)
    loss_before = _read_events(run, "train")[_KILLED_STEP - 1]["loss"]
    resumed = workspace.accel_asr("resume", "--ckpt", run.path)
    loss_after = _read_events(run, "train")[_KILLED_STEP - 1]["loss"]
    assert [line["step"] for line in _read_events(run, "start")] == [0, _KILLED_STEP - 1], "it did not resume"
    yield Figure("GB to train", max(killed.peak_bytes, resumed.peak_bytes) / _GB)
    yield Figure("seconds until the first step begins", seconds_until["start"])
    yield Figure("seconds until it ends", seconds_until["train"])
    yield Figure("changed losses after the kill", float(loss_after != loss_before), limit=0)
    yield Figure("MB in a checkpoint", folder_bytes(max(run.checkpoints.iterdir())) / 1e6)


def main(
    torchaudio: Annotated[Path, typer.Option(help="A folder that torchaudio is installed into.")],
    models: Annotated[list[str] | None, typer.Argument(help=f"Default: {', '.join(MODELS)}.")] = None,
) -> None:
    """Prints each model's figures. The exit code is 1 if any figure misses its limit."""
    if not _CORPUS.is_dir():
        print(f"Skipped, since the speech in {_CORPUS} is absent.")
        return

    def measure_all() -> Iterator[tuple[str, Figure]]:
        for model in models or MODELS:
            with tempfile.TemporaryDirectory() as temporary:
                workspace = Workspace(Path(temporary), torchaudio.absolute())
                yield from ((model, figure) for figure in measure(workspace, *MODELS[model]))

    report(measure_all())


if __name__ == "__main__":
    typer.run(main)

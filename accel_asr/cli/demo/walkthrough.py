"""The steps of the demo: write a job, synthesize a corpus, train on it, and transcribe a few test files."""

import shlex
from contextlib import closing
from pathlib import Path

from accel_asr.cli.demo import corpus
from accel_asr.data.manifests import read_manifest
from accel_asr.engine import launcher
from accel_asr.engine.ranks import Ranks
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import UserError
from accel_asr.inference.recognizer import Recognizer
from accel_asr.job.source import JobSource
from accel_asr.run_dir import outputs
from accel_asr.training import start
from accel_asr.utils import disk
from accel_asr.utils.terminal import show

JOB = """\
# The speech is synthetic. To train on your own, point [data] at your manifests and choose another output_dir.
output_dir = "run"

[data]
train = "corpus/train.jsonl"
valid = "corpus/valid.jsonl"
test = "corpus/test.jsonl"
batch_seconds = 12

[model]
size = "tiny"

[train]
epochs = 20
valid_every = "2 epochs"
log_every = 100

[checkpoint]
average_best = 3
"""

_TRANSCRIBED_FILES = 5


def run_demo(folder: Path, stop_monitor: StopMonitor) -> int:
    """Runs the demo in `folder`, and returns the exit code. In a folder of an earlier demo, it continues that one."""
    if launcher.world_size() > 1:
        raise UserError("The demo runs as one process. Afterwards, its job.toml trains under any launcher.")
    job_file = _ensure_job_file(folder)

    corpus_folder = folder / "corpus"
    if not corpus_folder.exists():
        show(f"Making a corpus in {corpus_folder}. The speech is synthetic: two Piper voices speak household commands.")
        disk.remove_temporary_files(folder)  # an interrupted demo may have left a half-written corpus
        corpus.write_corpus(corpus_folder, corpus.load_voices())

    show(f"\n$ accel-asr train {shlex.quote(str(job_file))}")
    exit_code = start.train(JobSource(job_file), start.StartFlags(), stop_monitor)
    if exit_code != 0:
        return exit_code

    _show_transcripts(folder / "run", corpus_folder / "test.jsonl")
    show(f"\nThis speech is synthetic and easy, so the scores say nothing of real speech. The job is {job_file}.")
    return 0


def _ensure_job_file(folder: Path) -> Path:
    """Writes the demo's job unless it is there already, and returns its path. Another job in its place is refused."""
    job_file = folder / "job.toml"
    first_line = JOB.encode().splitlines()[0]  # marks the file as the demo's, even if the user has changed settings
    if not job_file.exists():
        outputs.claim_folder(folder, hint="Give the demo a new folder.")  # raises unless it is new or empty
        outputs.claim_file(job_file).write(JOB.encode())
    elif not job_file.read_bytes().startswith(first_line):
        raise UserError(f"{job_file} is not the demo's job. Give the demo a new folder.")
    return job_file


def _show_transcripts(run: Path, manifest: Path) -> None:
    """Transcribes the manifest's first few files with the run's model, and prints each beside its reference."""
    utterances = read_manifest(manifest)[:_TRANSCRIBED_FILES]
    files = [str(utterance.path) for utterance in utterances]
    show(f"\n$ {shlex.join(['accel-asr', 'transcribe', str(run), files[0]])} ...")
    with closing(Ranks()) as ranks:
        # `[]` and `None` stand for no --set and no --base.
        recognizer = Recognizer.load(str(run), [], None, ranks, "transcribe")
        hypotheses = [transcript.text for transcript in recognizer.transcribe(files)]
    for utterance, hypothesis in zip(utterances, hypotheses, strict=True):
        show(f"  reference:  {utterance.target}\n  hypothesis: {hypothesis}")

"""The steps of the demo: synthesize a corpus, fine-tune on it through a kill, compare the models, and export."""

import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console

from accel_asr import api
from accel_asr.cli.demo import corpus, voices
from accel_asr.data.manifests import read_manifest
from accel_asr.engine.stop_monitor import StopMonitor
from accel_asr.errors import RunError, UserError, import_extra
from accel_asr.job.source import JobSource
from accel_asr.reporting.report import write_report
from accel_asr.run_dir import outputs
from accel_asr.run_dir.layout import RunDir
from accel_asr.training import start
from accel_asr.utils import disk
from accel_asr.utils.terminal import show

BASE_MODEL = "openai/whisper-tiny"
JOB = """\
# The demo's job, which teaches Whisper some drug names. For your own data, `accel-asr init` writes a job.
output_dir = "run"

[data]
train = "corpus/train.jsonl"
valid = "corpus/valid.jsonl"
test = "corpus/test.jsonl"
batch_seconds = 20

[model]
family = "whisper"
pretrained = "{base_model}"
language = "en"

[train]
epochs = 3
log_every = 10

[checkpoint]
base_weight = 0  # a blend with the base would forget less, but choosing it takes more validations
"""

_COMPARED_FILES = 4
_POLL_SECONDS = 0.2
_SECONDS_FROM_SAVE_TO_KILL = 1  # so that the kill comes in the middle of an epoch


def write_tutorial_recordings(folder: Path) -> None:
    output = outputs.claim_folder(folder, hint="Give the demo a new folder.")
    show(f"Making sample recordings in {folder}. The speech is synthetic: two Piper voices dictate pharmacy notes.")
    speakers = voices.load_voices()
    with output.write_folder() as temporary_folder:
        corpus.write_recordings(temporary_folder, speakers)


def run_demo(folder: Path) -> int:
    """Runs the demo in `folder`, and returns the exit code. In a folder of an earlier demo, it continues that one."""
    for module in ("transformers", "sherpa_onnx"):  # a missing package is reported before minutes of work
        import_extra(module, "demo")
    job_file = _ensure_job_file(folder)
    run = RunDir(folder / "run")
    corpus_folder = folder / "corpus"

    show("1. Making a corpus. The speech is synthetic: two Piper voices dictate pharmacy notes, full of drug names.")
    if not corpus_folder.exists():
        disk.remove_temporary_files(folder)  # an interrupted demo may have left a half-written corpus
        corpus.write_clips(corpus_folder, voices.load_voices())

    show(f"\n2. Fine-tuning {BASE_MODEL}. The demo kills this run after its first checkpoint.")
    if not run.checkpoint_steps():
        _show_command("train", job_file)
        exit_code = _train_until_killed(job_file, run)
        if exit_code != 0:
            return exit_code

    show("\n3. The same command continues from that checkpoint.")
    _show_command("train", job_file)
    with StopMonitor() as stop_monitor:
        exit_code = start.train(JobSource(job_file), start.StartFlags(), stop_monitor)
    if exit_code != 0:
        return exit_code

    show("\n4. Exporting the model for phones and browsers.")
    export_folder = folder / "model"
    _show_command("export", run.path, "--format", "sherpa-onnx", "--int8", "-o", export_folder)
    api.export(run.path, export_folder, "sherpa-onnx", int8=True)

    show("\n5. Transcribing test sentences, before and after fine-tuning.")
    _compare_transcripts(run.path, corpus_folder / "test.jsonl")
    report = folder / "report.html"
    write_report([run.path], report, True)
    _show_what_to_try(run.path, report)
    return 0


def _show_command(*words: str | Path) -> None:
    show(f"$ accel-asr {shlex.join(map(str, words))}")


def _ensure_job_file(folder: Path) -> Path:
    """Writes the demo's job unless it is there already, and returns its path. Another job in its place is refused."""
    job_file = folder / "job.toml"
    job = JOB.format(base_model=BASE_MODEL).encode()
    first_line = job.splitlines()[0]  # marks the file as the demo's, even if the user has changed settings
    if not job_file.exists():
        outputs.claim_folder(folder, hint="Give the demo a new folder.")  # raises unless it is new or empty
        outputs.claim_file(job_file).write(job)
    elif not job_file.read_bytes().startswith(first_line):
        raise UserError(f"{job_file} is not this demo's job. Give the demo a new folder: accel-asr demo FOLDER")
    return job_file


def _train_until_killed(job_file: Path, run: RunDir) -> int:
    """Trains in a new process, and kills it after its first checkpoint. Returns its exit code if it ends sooner."""
    # SIGTERM then raises KeyboardInterrupt too, so that the new process is never left behind.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    process = subprocess.Popen([sys.executable, "-m", "accel_asr", "train", job_file])
    try:
        while not run.checkpoint_steps():
            if process.poll() is None:
                time.sleep(_POLL_SECONDS)
            elif process.returncode < 0:
                raise RunError(f"Training was ended by {signal.Signals(-process.returncode).name} before it had saved.")
            else:
                return process.returncode  # it has said why
        time.sleep(_SECONDS_FROM_SAVE_TO_KILL)
        process.kill()
    finally:
        process.terminate()  # after an interruption, this makes it save and exit
        process.wait()
        signal.signal(signal.SIGTERM, previous_handler)
        Console().show_cursor()  # a killed process's live display leaves it hidden
    if process.returncode == -signal.SIGKILL:
        show("\nKilled with SIGKILL.")
    return 0


def _compare_transcripts(run: Path, manifest: Path) -> None:
    utterances = read_manifest(manifest)[:_COMPARED_FILES]
    files = [utterance.path for utterance in utterances]
    before = api.transcribe(BASE_MODEL, files, settings={"model.language": "en"})
    after = api.transcribe(run, files)
    for utterance, base_transcript, tuned_transcript in zip(utterances, before, after, strict=True):
        show(f"  spoken: {utterance.target}\n  before: {base_transcript.text}\n  after:  {tuned_transcript.text}\n")


def _show_what_to_try(run: Path, report: Path) -> None:
    program = shlex.quote(_program())
    show(
        "This speech is synthetic and easy, so expect a smaller gain on real speech. What to try next:\n"
        f"  Open {report} to see the curves, and to hear the errors.\n"
        f"  Transcribe a recording of your own:  {program} transcribe {shlex.quote(str(run))} AUDIO\n"
        f"  Write a job for your own data:       {program} init DATA --pretrained openai/whisper-small\n"
        "  Follow the tutorial in docs/tutorial.md, which starts from long recordings."
    )


def _program() -> str:
    """Returns the command that starts accel-asr in the user's shell. After `make demo`, it is not on the PATH."""
    return "accel-asr" if shutil.which("accel-asr") else str(Path(sys.executable).with_name("accel-asr"))

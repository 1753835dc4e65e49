"""The commands. Each imports its machinery when it runs, so that `--help` needs no torch."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from accel_asr import __version__
from accel_asr.cli import exiting
from accel_asr.engine import launcher
from accel_asr.errors import UserError
from accel_asr.reporting import transcripts
from accel_asr.reporting.transcripts import Format
from accel_asr.utils.terminal import show, show_warning

app = typer.Typer(
    help="Train speech recognisers. `accelerate launch -m accel_asr` takes the same commands.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a key of the job, such as train.epochs=60.")
]
Base = Annotated[Path | None, typer.Option(metavar="PATH", help="Where the base of the excluded tensors lies now.")]
Model = Annotated[
    str,
    typer.Argument(help="A checkpoint, an average, a run (for its result), or a pretrained model's id or folder."),
]
Run = Annotated[Path, typer.Argument(help="A run, or its job file or the folder of that.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"accel-asr {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    job: Annotated[Path, typer.Argument(help="A TOML file.")], overrides: Overrides = None, base: Base = None
) -> None:
    """Train a job, or continue the run that it began."""
    from accel_asr.engine.stop_monitor import StopMonitor
    from accel_asr.job.source import JobSource

    source = JobSource(job, overrides or [])
    with StopMonitor() as stop_monitor:
        from accel_asr.training import start as commands

        raise typer.Exit(commands.train(source, commands.StartFlags(base and base.absolute()), stop_monitor))


@app.command()
def resume(
    ckpt: Annotated[Path, typer.Option(metavar="PATH", help="A checkpoint, or a run for its newest sound one.")],
    overrides: Overrides = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Restart these tensors and their optimizer state, once.")
    ] = None,
    base: Base = None,
    allow_data_change: Annotated[
        bool, typer.Option("--allow-data-change", help="Go on with other data or batches; restarts the epoch.")
    ] = False,
) -> None:
    """Continue from a checkpoint. `--set output_dir=NEW` branches off."""
    from accel_asr.engine.stop_monitor import StopMonitor

    patterns = [pattern.strip() for given in exclude or [] for pattern in given.split(",") if pattern.strip()]
    with StopMonitor() as stop_monitor:
        from accel_asr.training import start as commands

        options = commands.StartFlags(base and base.absolute(), patterns, allow_data_change)
        raise typer.Exit(commands.resume(ckpt, overrides or [], options, stop_monitor))


@app.command()
def average_best(
    run: Run = Path(),
    count: Annotated[int | None, typer.Option("-n", min=1, help="How many. Default: checkpoint.average_best.")] = None,
    metric: Annotated[str | None, typer.Option(help="What to rank by. Default: checkpoint.metric.")] = None,
    last: Annotated[bool, typer.Option("--last", help="Take the latest checkpoints, not the best.")] = False,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="Default: RUN/average.")] = None,
    overrides: Overrides = None,
    base: Base = None,
) -> None:
    """Average a run's best checkpoints, and validate the average."""
    from accel_asr.engine.ranks import Ranks
    from accel_asr.training.finish import averaging

    request = averaging.Request(run, count, metric, last, output, base, overrides or [])
    with closing(Ranks(request.device)) as ranks:
        done = averaging.average_best(request, ranks, show_warning)
    if ranks.is_main:
        show(done)


@app.command()
def evaluate(
    model: Model,
    manifest: Annotated[Path, typer.Argument(help="In any format that training takes.")],
    overrides: Overrides = None,
    hyp: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each key, reference and hypothesis here.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Score whole recordings, not their windows.")] = False,
    as_json: AsJson = False,
    base: Base = None,
) -> None:
    """Score a model on a manifest."""
    from accel_asr.run_dir.outputs import claim_file

    hyp_file = claim_file(hyp, "hypotheses", "Give another name with --hyp.") if hyp else None
    with exiting.output_kept_clean():
        from accel_asr.inference.recognizer import Recognizer, decoding_ranks

        with closing(decoding_ranks(overrides or [])) as ranks:
            recognizer = Recognizer.load(model, overrides or [], base, ranks, with_loss=True)
            result = recognizer.evaluate(manifest, hyp_file, whole)
    if ranks.is_main and as_json:
        print(json.dumps(result))
    elif ranks.is_main:
        from accel_asr.reporting import evaluation

        show("\n".join(evaluation.format_evaluation(result)))


@app.command()
def transcribe(
    model: Model,
    audio: Annotated[list[str], typer.Argument(help="Audio files.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
    form: Annotated[
        Format | None, typer.Option("--format", case_sensitive=False, help="All but text have segment times.")
    ] = None,
    channel: Annotated[int | None, typer.Option(min=0, metavar="N", help="From 0. Default: all, mixed.")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="Write a file for each.")] = None,
    base: Base = None,
) -> None:
    """Print the text of each audio file, one line per file, or its subtitles."""
    from accel_asr.run_dir.outputs import claim_file

    if as_json and form not in (None, Format.JSON):
        raise UserError(f"--json and --format {form} ask for different things. Give one.")
    kind = form or (Format.JSON if as_json else Format.TEXT)
    paths = transcripts.output_paths(audio, kind, output)
    targets = [claim_file(path, hint="Give another folder with -o.") for path in paths]
    with exiting.output_kept_clean():
        from accel_asr.inference.recognizer import Recognizer, decoding_ranks

        with closing(decoding_ranks(overrides or [])) as ranks:
            recognizer = Recognizer.load(model, overrides or [], base, ranks, False, form not in (None, Format.TEXT))
            result = recognizer.transcribe(audio, channel)
    for number, found in enumerate(result.transcripts) if ranks.is_main else ():
        text = transcripts.transcript(audio[number], found.text, found.segments, kind)
        if targets:
            targets[number].write(f"{text}\n".encode())
        show(str(paths[number]) if targets else text)


@app.command()
def check(
    target: Annotated[Path, typer.Argument(metavar="JOB_OR_MANIFEST", help="A TOML job, a manifest or a folder.")],
    overrides: Overrides = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read the audio's headers, without decoding it.")] = False,
    clean: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a manifest of the usable rows to this new file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Report every problem of the data, with file and line. Ends with code 2 if there is one."""
    if launcher.global_rank() == 0:
        with exiting.output_kept_clean():
            from accel_asr.cli.check import checker as checking

            findings = checking.check(target, overrides or [], decode=not quick, clean=clean)
        if as_json:
            print(json.dumps(findings.fields()))
        for line in () if as_json else findings.lines():
            show(line)
        raise typer.Exit(UserError.exit_code if findings.faults else 0)


@app.command()
def init(
    data: Annotated[Path, typer.Argument(help="A manifest, a corpus's folder, or a FunASR config.yaml.")],
    family: Annotated[
        str | None, typer.Option(metavar="F", help="conformer, whisper, ctc, speech-llm or funasr.")
    ] = None,
    pretrained: Annotated[str | None, typer.Option(metavar="ID", help="A hub id or a folder to start from.")] = None,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="JOB", help="A new file.")] = Path("job.toml"),
    overrides: Overrides = None,
) -> None:
    """Write a short job that fits the data, or that translates a FunASR config."""
    if launcher.global_rank() == 0:
        from accel_asr.cli.init.draft import write_job

        show(write_job(data, family, pretrained, output, overrides or []))


@app.command()
def pack(
    manifest: Annotated[Path, typer.Argument(help="In any format that training takes.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new folder.")],
    size: Annotated[
        int, typer.Option("--shard-size", min=1, metavar="N", help="The most utterances in a shard.")
    ] = 1000,
    overrides: Overrides = None,
) -> None:
    """Write tar shards and DIR/manifest.jsonl, for disks that are slow to open many files."""
    if launcher.global_rank() == 0:
        from accel_asr.cli import pack as packing

        show(packing.pack(manifest, output, size, overrides or []))


@app.command()
def export(
    model: Model,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new folder, or an earlier export.")],
    format_name: Annotated[
        str | None,
        typer.Option("--format", metavar="hf|ctranslate2|onnx|funasr", help="Default: the first that fits the model."),
    ] = None,
    overrides: Overrides = None,
    base: Base = None,
) -> None:
    """Write a self-contained model for another runtime."""
    from accel_asr.export.folder import export_model

    if done := export_model(model, format_name, output, overrides or [], base):
        show(done)


@app.command()
def status(run: Run = Path(), as_json: AsJson = False) -> None:
    """Show how a run stands: its curves, its checkpoints and the next command. It may be live."""
    if launcher.global_rank() == 0:
        from accel_asr.checkpoint.lookup import find_run
        from accel_asr.reporting.run_view import RunView
        from accel_asr.reporting.status import format_status, status_fields

        view = RunView(find_run(run))
        show(json.dumps(status_fields(view)) if as_json else "\n".join(format_status(view)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Several are shown side by side.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="A new file, or an earlier report.")
    ] = Path("report.html"),
    audio: Annotated[bool, typer.Option(help="Put the worst utterances' audio into the page.")] = True,
) -> None:
    """Write one HTML page of curves, settings and errors, which works offline."""
    if launcher.global_rank() == 0:
        from accel_asr.reporting.report import write_report

        show(write_report(runs, output, audio))


@app.command()
def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where it all goes.")] = Path("demo")) -> None:
    """Speak a small synthetic corpus, then train, average and transcribe."""
    from accel_asr.engine.stop_monitor import StopMonitor

    with StopMonitor() as stop_monitor:
        from accel_asr.cli.demo.walkthrough import run_demo

        raise typer.Exit(run_demo(folder, stop_monitor))


@app.command()
def configs(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where they go.")] = Path("accelerate_configs"),
) -> None:
    """Write the launch configurations for DDP, FSDP, DeepSpeed and several machines."""
    from accel_asr.engine.configs import CONFIGS
    from accel_asr.run_dir.outputs import claim_file

    contents = {folder / f"{name}.yaml": text.encode() for name, text in CONFIGS.items()}
    new = [path for path, content in contents.items() if not (path.is_file() and path.read_bytes() == content)]
    for output in [claim_file(path, hint="Give another folder.") for path in new]:
        output.write(contents[output.user_path])
    show("\n".join(map(str, contents)))


def run(arguments: list[str]) -> int:
    """Run one command in this process, and return its exit code."""
    return exiting.exit_code(lambda: app(arguments, prog_name="accel-asr"))


def main() -> None:
    exiting.leave(run(sys.argv[1:]))

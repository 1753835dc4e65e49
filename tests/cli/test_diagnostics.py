"""`--verbose`: the package's log and the traceback of an error, on standard error and only when asked for."""

import json
import logging
import os
import re
import subprocess
import sys

import pytest
import typer

from accel_asr.cli.app import app
from scripts import tones
from tests.launching import Process, launcher
from tests.support import ROOT, command, refused, write_job

LOG_LINE = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} (\[rank \d+\] )?accel_asr[\w.]*: ", re.MULTILINE)
COMMANDS = list(typer.main.get_command(app).commands)

# A user's family that sends all logging to standard output as it is imported, as some libraries do.
CHATTY_FAMILY = """
import logging, sys
from tests.toy import ToyFamily

logging.basicConfig(level=logging.{level}, stream=sys.__stdout__, force=True)
logging.getLogger("accel_asr.probe").info("from inside the package")
logging.getLogger("some.library").debug("from a library")
"""


def run_python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def fail_configs_with(monkeypatch, error):
    def claim_file(*arguments, **options):
        raise error

    monkeypatch.setattr("accel_asr.run_dir.outputs.claim_file", claim_file)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("flag", ["-v", "--verbose"])
def test_every_command_takes_the_flag_before_and_after_its_name(name, flag):
    # `-o` lacks its value or is unknown, which ends the command before it does any work.
    assert LOG_LINE.search(command(flag, name, "-o", expect=2).err)
    assert "-v, --verbose" in command(name, "--help").out


@pytest.mark.parametrize("arguments", [["-v", "configs"], ["configs", "--verbose"], ["--verbose", "configs", "-v"]])
def test_each_line_appears_once_on_standard_error_and_the_next_command_is_quiet(arguments):
    verbose = command(*arguments)
    quiet = command("configs")
    assert verbose.out == quiet.out and quiet.err == ""
    assert verbose.err.count("Python 3.") == 1 and LOG_LINE.match(verbose.err) and "rank" not in verbose.err


def test_a_command_leaves_the_callers_logging_as_it_was(caplog):
    caplog.set_level(logging.DEBUG)
    command("-v", "configs")
    logging.getLogger("accel_asr.probe").debug("afterwards")
    assert caplog.messages == ["afterwards"]


def test_the_traceback_shows_a_library_error_that_the_message_hides(tmp_path):
    (tmp_path / "job.toml").write_text("[optim\n")
    message = refused("train", "job.toml")
    verbose = command("train", "job.toml", "-v", expect=2).err
    assert "TOMLDecodeError" not in message
    assert "Traceback" in verbose and "TOMLDecodeError" in verbose and verbose.endswith(message)


@pytest.mark.parametrize(
    ("error", "message"),
    [(OSError(28, "No space left on device"), "No space"), (RuntimeError("CUDA out of memory"), "Out of memory")],
)
def test_an_error_that_is_reworded_keeps_its_own_traceback(monkeypatch, error, message):
    fail_configs_with(monkeypatch, error)
    assert "Traceback" not in command("configs", expect=1).err
    *log, last_line = command("configs", "-v", expect=1).err.splitlines()
    assert f"{type(error).__name__}: {error}" in log and message in last_line


def test_a_users_text_in_the_log_cannot_drive_the_terminal():
    shown = command("train", "\x1b]0;title\x07\r.toml", "-v", expect=2).err
    log = shown.rpartition("\nError: ")[0]
    assert r"\x1b]0;title\x07\r.toml" in log and not {"\x1b", "\x07", "\r"} & set(shown)


def test_completing_a_line_that_has_the_flag_prints_no_log(monkeypatch):
    request = {"_ACCEL_ASR_COMPLETE": "complete_bash", "COMP_WORDS": "accel-asr -v tra", "COMP_CWORD": "2"}
    for name, value in request.items():
        monkeypatch.setenv(name, value)
    result = command()
    assert result.out.split() == ["train", "transcribe"] and result.err == ""


@pytest.mark.parametrize(("level", "flags"), [("INFO", []), ("DEBUG", []), ("INFO", ["-v"])])
def test_a_root_logger_that_other_code_configures_changes_nothing(tmp_path, level, flags):
    (tmp_path / "chatty.py").write_text(CHATTY_FAMILY.format(level=level))
    manifest = tones.write_corpus(tmp_path / "m.jsonl", ["ab", "cde"])
    result = run_python(
        "-m", "accel_asr", "check", manifest, "--json", "--set", "model.family=chatty:ToyFamily", *flags
    )
    assert json.loads(result.stdout)["utterances"] == 2, result.stderr
    if flags:
        assert result.stderr.count("from inside the package") == 1 and "from a library" not in result.stderr
    else:
        assert "accel_asr" not in result.stderr


def test_the_python_api_configures_no_logging(tmp_path):
    write_job(tmp_path, {"train.epochs": 1})
    script = """
import logging, accel_asr
accel_asr.load_model(accel_asr.train("job.toml")).transcribe("train/0.wav")
names = [name for name in logging.root.manager.loggerDict if name.startswith("accel_asr")]
assert names and not logging.root.handlers and logging.root.level == logging.WARNING
for logger in map(logging.getLogger, names):
    assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True), logger
"""
    result = run_python("-c", script)
    assert result.returncode == 0 and not LOG_LINE.search(result.stdout + result.stderr), result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["-v", "train", "job.toml"], pytest.param(["train", "job.toml", "--verbose"], marks=pytest.mark.matrix)],
)
def test_under_the_launcher_each_line_names_its_rank(tmp_path, arguments):
    write_job(tmp_path, {"train.epochs": 1})
    with Process([*launcher("ddp"), *arguments], tmp_path) as process:
        assert process.wait() == 0, process.text
    assert set(LOG_LINE.findall(process.text)) == {"[rank 0] ", "[rank 1] "}

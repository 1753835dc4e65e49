"""Only run_dir/ knows the names of a run's files, and it tells a run's folder from a user's project."""

import ast
import re
import shutil
from pathlib import Path

import pytest

import accel_asr
from accel_asr.run_dir.layout import RunDir
from tests.support import checkpoints, command, refused, snapshot

PACKAGE = Path(accel_asr.__file__).parent
RUN = RunDir(Path())
RUN_NAMES = {path.name for path in (*RUN.reserved_paths, RUN.lock_file, RUN.wandb_row_file)}
# These also name metrics events, trackers or a user's own job, so they count only where they are used as a path.
COMMON_WORDS = {"job.toml", "checkpoints", "average", "base", "damaged", "hypotheses", "tensorboard"}

# Each is the start of a module's path, and a name that it may spell.
EXCEPTIONS = {
    ("cli/demo", "job.toml"),  # the job that it writes for the user
    # These lie below run_dir/, so they cannot import it. Neither opens the file.
    ("data/manifests/", "run.json"),  # a search for audio skips runs
    ("models/", "job.toml"),  # an error adds a hint if a run is given as a pretrained model
}


def spelled_names(code):
    """Returns the names of a run's files that the code spells. Prose, such as messages and docstrings, is ignored."""
    nodes = list(ast.walk(ast.parse(code)))
    joined = [node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)]
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("glob", "joinpath", "with_name"):
            joined += node.args
    names = set()
    for node in nodes:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)) or re.search(r"\s", node.value):
            continue
        is_path = node in joined or "/" in node.value
        for part in node.value.split("/"):
            is_run_name = part in RUN_NAMES and (is_path or part not in COMMON_WORDS)
            is_suffix = part == ".lock" and not is_path  # of some other lock file
            if (is_run_name and not is_suffix) or part.startswith(("step-", "average-step-")):
                names.add(part)
    return names


def test_no_module_outside_run_dir_spells_the_name_of_a_runs_file():
    spelled = []
    for path in PACKAGE.rglob("*.py"):
        module = path.relative_to(PACKAGE).as_posix()
        if module.startswith("run_dir/"):
            continue
        for name in spelled_names(path.read_text(encoding="utf-8")):
            if not any(module.startswith(prefix) and name == allowed for prefix, allowed in EXCEPTIONS):
                spelled.append(f"{module}: {name}")
    assert not spelled, "Take these paths from RunDir"


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ('NAME = "metrics.jsonl"', {"metrics.jsonl"}),
        ('run / "average"', {"average"}),
        ('f"{run}/job.toml"', {"job.toml"}),
        ('run.glob("checkpoints/step-*")', {"checkpoints", "step-*"}),
        ('folder / f"step-{step:08}"', {"step-"}),
        ('report("average", "See train.log for more.")', set()),
    ],
)
def test_the_search_for_spelled_names_finds_paths_and_not_prose(code, names):
    assert spelled_names(code) == names


def test_a_finished_run_holds_only_names_that_the_layout_reserves(finished):
    assert {path.name for path in finished.iterdir()} <= RUN_NAMES


@pytest.mark.parametrize(
    "lost", [["run.json"], ["job.toml"], ["checkpoints"], ["run.json", "job.toml", "metrics.jsonl", "train.log"]]
)
def test_a_run_that_has_lost_files_is_still_a_run(finished, lost):
    for name in lost:
        (finished / name).rename(f"lost-{name}")
    assert RunDir(finished).is_run()
    command("status", finished)


@pytest.mark.parametrize("name", ["job.toml", "run.json", "train.log"])
def test_a_project_that_keeps_a_checkpoint_can_be_read_but_is_not_trained_in(finished, name):
    shutil.copytree(checkpoints(finished)[0], "project/checkpoints/step-00000008")
    Path("project", name).write_text("# mine")
    before = snapshot(Path("project"))
    assert "neither a checkpoint nor a run" in refused("resume", "--ckpt", "project")
    command("transcribe", "project", "valid/0.wav")
    assert snapshot(Path("project")) == before

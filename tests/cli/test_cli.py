import os
import subprocess
import sys

from tests.support import ROOT


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "accel_asr", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and "average-best" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr


def test_help_takes_under_half_a_second():
    def processor_seconds():  # the clock would also count the other tests' share of the machine
        before = sum(os.times()[2:4])
        subprocess.run([sys.executable, "-m", "accel_asr", "--help"], cwd=ROOT, capture_output=True, check=True)
        return sum(os.times()[2:4]) - before

    assert min(processor_seconds() for _ in range(3)) < 0.5


def test_the_help_of_init_lists_a_family_that_is_added_to_the_table():
    script = """
from accel_asr.models.registry import FAMILIES
from accel_asr.models.registry import FamilyRow
FAMILIES["newcomer"] = FamilyRow("new.module:Newcomer")
from accel_asr.cli.app import main
main()
"""
    result = subprocess.run([sys.executable, "-c", script, "init", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "newcomer" in result.stdout

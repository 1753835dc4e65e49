"""The SLURM script hands its cores on to the ranks."""

import os
import subprocess

from tests.support import ROOT


def test_the_slurm_script_asks_for_cores_and_passes_them_to_srun(tmp_path):
    for name, body in {"srun": 'printf "%s\\n" "$@" > srun.txt', "scontrol": "echo 127.0.0.1"}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "NNODES": "1", "GPUS_ON_NODE": "8", "JOB_NODELIST": "here", "CPUS_PER_TASK": "48"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    script = ROOT / "scripts/train.sbatch"
    subprocess.run(["bash", script, "job.toml", "run"], env={**environment, "PATH": f"{tmp_path}:{os.defpath}"})
    arguments = (tmp_path / "srun.txt").read_text().splitlines()
    assert "--cpus-per-task=48" in arguments[: arguments.index("bash")]
    assert "\n#SBATCH --cpus-per-task=" in script.read_text().partition("\nset -u")[0]

#!/bin/bash
# Sets up .venv with the given extras, at the versions in constraints.txt. For example: scripts/install.sh deepspeed,demo
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
pip=(.venv/bin/pip install --quiet --disable-pip-version-check)
constraints=constraints.txt
torch=$(grep '^torch==' "$constraints")

has_gpu() { nvidia-smi -L &>/dev/null || [[ -e /dev/kfd ]]; }
if .venv/bin/pip show --quiet torch 2>/dev/null; then
    # This torch may be the one build that suits the user's GPU, so it stays. Each torch limits setuptools differently.
    constraints=.venv/constraints.txt
    grep -Ev '^(torch|setuptools)==' constraints.txt >"$constraints"
elif [[ $(uname) == Linux ]] && ! has_gpu; then
    # On Linux the default torch is a CUDA build of several gigabytes.
    echo "No GPU found: installing a CPU build of torch."
    "${pip[@]}" --no-deps "$torch+cpu" 2>/dev/null ||
        "${pip[@]}" --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "$torch" ||
        echo "No CPU build is available, so the default one is installed."
fi
echo "Installing accel-asr[$1] into .venv."
"${pip[@]}" --constraint "$constraints" --editable ".[$1]"

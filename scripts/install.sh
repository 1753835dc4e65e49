#!/bin/bash
# Sets up .venv with the given extras, such as: scripts/install.sh deepspeed,demo
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
pip=(.venv/bin/pip install --quiet --disable-pip-version-check)

# On Linux a bare `torch` is a CUDA build of several gigabytes, so look for a CPU build where there is no GPU.
has_gpu() { nvidia-smi -L &>/dev/null || [[ -e /dev/kfd ]]; }
if [[ $(uname) == Linux ]] && ! has_gpu && ! .venv/bin/pip show --quiet torch 2>/dev/null; then
    echo "No GPU found: installing a CPU build of torch."
    "${pip[@]}" torch==2.13.0+cpu 2>/dev/null ||
        "${pip[@]}" --retries 1 --index-url https://download.pytorch.org/whl/cpu 'torch>=2.11' ||
        echo "No CPU build is to be had, so the default one is installed."
fi
echo "Installing accel-asr[$1] into .venv."
"${pip[@]}" --editable ".[$1]"

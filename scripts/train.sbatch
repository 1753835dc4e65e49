#!/bin/bash
# Trains one job over as many allocations as it needs:
#   sbatch scripts/train.sbatch JOB.toml RUN_FOLDER [LAUNCH_CONFIG.yaml]
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# The cores of one node. Its ranks and their loader workers share them.
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SLURM sends SIGUSR1 to this shell alone, five minutes before the time is up. That must cover one step and one save.
#SBATCH --signal=B:USR1@300
set -u
job=$1
run=$(realpath -m "$2")
config=${3:-accelerate_configs/ddp.yaml}
has_status() { grep -qs "^ \"status\": \"$1\"" "$run/run.json"; }
# Prints the inode and the time of run.json, which change whenever the trainer writes that file.
run_json_version() { stat -c '%i %y' "$run/run.json" 2>/dev/null; }

version_before=$(run_json_version)

# The launcher would die on SIGUSR1. So this shell creates the stop file instead, which makes the run save and exit.
time_is_up=false
trap 'time_is_up=true; mkdir -p "$run"; touch "$run/STOP"' USR1

address=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# In some releases of SLURM, srun does not inherit the cores, and all ranks of a node would share one.
srun --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$config" \
    --num_machines "$SLURM_NNODES" \
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$address" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    -m accel_asr train "$job" --set "output_dir=$run" &
launcher=$!
# The trap interrupts `wait`, so wait again until the launcher is really gone.
while true; do
    wait "$launcher"
    code=$?
    kill -0 "$launcher" 2>/dev/null || break
done

# The launcher does not pass the trainer's exit code on, so run.json has to tell a stop from a failure.
if has_status finished; then
    exit "$code"
fi
# A "stopped" that an earlier allocation wrote does not count, or a job with a mistake in it would be requeued for ever.
if ! has_status stopped || [[ $(run_json_version) == "$version_before" ]]; then
    exit 1
fi
if $time_is_up || ! grep -qs 'the stop file' "$run/run.json"; then
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "Someone created the stop file, so the job is not requeued."
fi

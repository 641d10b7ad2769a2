#!/bin/bash
# Not run: this script has not been tried on a Slurm cluster.
#
#   sbatch examples/cluster/slurm.sbatch run.yaml [KEY=VALUE ...]
#
# The run folder and the token cache must be on storage that all nodes share.
#
#SBATCH --job-name=broadloom
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540  # seconds for the last save; older versions of torch always allow 30
ulimit -n "$(ulimit -Hn)"  # torchrun's store holds sockets for every rank

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29400" --rdzv-id="$SLURM_JOB_ID" \
    -m broadloom train "$@" &
training=$!

# Ten minutes before the time is up, the ranks save and exit, and the job goes back into the queue.
save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait "$training" || true
    scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1
wait "$training"

#!/bin/bash
# Prepares a corpus on CPU nodes under Slurm, with a Dask worker on each core. Install '.[cluster]'
# in an environment that all nodes see, activate it, and:
#   sbatch --ntasks=256 recipes/slurm_prepare.sh --config=my.yaml --output=$SCRATCH/corpus
# The same command resumes. Whoever can reach the scheduler's port can run code as you, so use this
# only on a network that you trust.
#SBATCH --job-name=gshard-moe-prepare
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

host=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
trap 'kill $(jobs -p)' EXIT

quiet=(--no-dashboard --dashboard-address=127.0.0.1:0)
dask scheduler --host="$host" --port="$port" "${quiet[@]}" &
srun --kill-on-bad-exit=0 dask worker "tcp://$host:$port" --nthreads=1 "${quiet[@]}" &
gshard-moe prepare --scheduler="tcp://$host:$port" "$@" &
wait -n  # so that the job also ends if the scheduler or all workers do

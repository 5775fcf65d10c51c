#!/bin/bash
# Trains on GPUs under Slurm. Install '.[cuda]' in an environment that all nodes see, activate it, and:
#   sbatch --nodes=2 recipes/slurm.sh --config=my.yaml --workdir=$SCRATCH/run
# The same command resumes. If the driver is before 580, install '.[cuda12]' instead.
#SBATCH --job-name=gshard-moe
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# JAX would take only 75% of each GPU's memory. NCCL needs some of the rest.
export XLA_CLIENT_MEM_FRACTION=0.9

srun gshard-moe doctor "$@"
srun gshard-moe train "$@"

#!/usr/bin/env bash
# Usage: sbatch scripts/slurm.sbatch [FLAG OF dfa.train ...]
#
# Install first, on a login node, with the site's MPI loaded and without the mpich extra:
#   python3 -m venv ~/dfa-env && ~/dfa-env/bin/pip install .
#SBATCH --job-name=dfa
#SBATCH --ntasks=15
#SBATCH --cpus-per-task=1
#SBATCH --distribution=block
#SBATCH --time=00:30:00
#SBATCH --signal=TERM@60
set -euo pipefail

# Load the site's MPI and OpenCL here, such as: module load openmpi pocl
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# Without --kill-on-bad-exit, the other ranks would wait for a crashed one until the time limit.
srun --kill-on-bad-exit=1 --mpi="${DFA_SLURM_MPI:-pmix}" \
  "${DFA_ENV:-$HOME/dfa-env}/bin/python" -m dfa.train --out "runs/slurm-$SLURM_JOB_ID" "$@"

#!/usr/bin/env bash
# One training stage on Slurm. From an activated environment:
#   sbatch --nodes=2 scripts/slurm/train.sbatch --config xl-stage2 data=DATA out=RUN
# RUN must be on storage that every node sees. MMICL_CACHE may be on each node's own disk.
#SBATCH --job-name=mmicl
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -uo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 20000))}

# Slurm starts the ranks itself, so its SIGTERM reaches each: they save together, and exit with 143.
trap : TERM
srun --kill-on-bad-exit=1 bash -c '
  export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
  exec python -m mmicl.api.rank "$@"' rank "$@"
status=$?

# After a pre-emption Slurm requeues the job by itself. Before the time limit, we ask it to.
# A job that was cancelled is no longer running.
if [ "$status" -eq 143 ] && [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

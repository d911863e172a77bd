#!/usr/bin/env bash
# Train under Slurm: save before the time limit, and requeue until the run is finished.
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 launch/slurm.sbatch --data DATA --out RUN [flags]
#
# One task is one rank, on the GPUs that Slurm chose. Submit it with the environment active, so that
# minimind-ds is on PATH. RUN must be in a bucket or on shared storage, since a requeued job may land elsewhere.
# A job that fails is requeued too, up to MAX_RESTARTS times in a row (default 3).
#SBATCH --job-name=minimind-ds
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=4
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

status=0
# Under KillOnBadExit the first rank to exit with 75 would get the others killed, and a signal outranks that status.
srun --mpi=none --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" minimind-ds train "$@" || status=$?

# srun reports the highest status of its tasks. 75 is a pause. 2 is bad input, which would only fail again.
failures=.minimind-ds-failures-$SLURM_JOB_ID # a line for each; Slurm's own count includes the pauses
if [ "$status" -eq 75 ]; then
  rm -f "$failures"
  echo "paused: requeueing job $SLURM_JOB_ID"
  exec scontrol requeue "$SLURM_JOB_ID"
elif [ "$status" -ne 0 ] && [ "$status" -ne 2 ]; then
  echo "$status" >>"$failures"
  if [ "$(wc -l <"$failures")" -le "${MAX_RESTARTS:-3}" ]; then
    echo "failed with status $status: requeueing job $SLURM_JOB_ID"
    exec scontrol requeue "$SLURM_JOB_ID"
  fi
fi
rm -f "$failures"
exit "$status"

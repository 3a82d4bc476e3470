#!/bin/bash
# Runs a file of requests, over as many time limits as it takes:
#   sbatch --nodes=2 generate.sbatch --model DIR --input requests.jsonl --output results.jsonl [FLAG...]
# Two minutes before its limit the job stops and requeues itself, at most $MOIETY_MAX_REQUEUES times (20).
#SBATCH --job-name=moiety-generate
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
set -uo pipefail

srun --mpi=pmix --cpu-bind=none --kill-on-bad-exit=1 "${MOIETY_BIN:-moiety}" generate --resume "$@" &
engine=$!
warned=false
trap 'warned=true; kill -USR1 "$engine"' USR1 # srun passes it on to the ranks.
while
  wait "$engine"
  status=$?
  kill -0 "$engine" 2>/dev/null # A signal ends `wait` early.
do :; done

# The engine exits with 75 when a signal stops it, and srun reports a higher status if a signal killed a rank. A job
# that was cancelled got no warning, and is not requeued.
if $warned && ((status >= 75)); then
  if ((${SLURM_RESTART_COUNT:-0} < ${MOIETY_MAX_REQUEUES:-20})); then
    echo "Near the time limit: requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Unfinished after ${SLURM_RESTART_COUNT:-0} requeues: submit the same command to go on" >&2
  fi
fi
exit "$status"

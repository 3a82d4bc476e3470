#!/bin/bash
# Serves a model, with a rank on each GPU:
#   sbatch --nodes=2 serve.sbatch --model DIR [FLAG...]
# Clients find `ready`, `api.key` and `admin.key` in $MOIETY_RUN_DIR, by default ./moiety-JOBID.
#SBATCH --job-name=moiety-serve
#SBATCH --output=%x-%j.log
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
# A restarted engine would have lost what was pushed.
#SBATCH --no-requeue
set -euo pipefail

run=${MOIETY_RUN_DIR:-$PWD/moiety-$SLURM_JOB_ID}
mkdir -p "$run"
for key in "$run/api.key" "$run/admin.key"; do
  [[ -s $key ]] || (umask 077 && od -An -vtx1 -N32 /dev/urandom | tr -d ' \n' >"$key")
done
echo "The ready file and the keys are in $run"

exec srun --mpi=pmix --cpu-bind=none --kill-on-bad-exit=1 "${MOIETY_BIN:-moiety}" serve --host 0.0.0.0 --port 0 \
  --ready-file "$run/ready" --api-key-file "$run/api.key" --admin-key-file "$run/admin.key" "$@"

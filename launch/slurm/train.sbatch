#!/bin/bash
# Runs an engine on the first $MOIETY_ENGINE_NODES nodes (1), and a trainer's command once on each of the others:
#   sbatch --nodes=2 train.sbatch --model DIR [FLAG...] -- python train.py [ARGUMENT...]
# The trainer finds `ready`, `api.key` and `admin.key` in $MOIETY_RUN_DIR, and its own first node in $MASTER_ADDR.
# When either side ends, so does the job.
#SBATCH --job-name=moiety-train
#SBATCH --output=%x-%j.log
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --no-requeue
set -euo pipefail

fail() {
  echo "train.sbatch: $1" >&2
  exit 2
}

flags=()
while (($#)) && [[ $1 != -- ]]; do
  flags+=("$1")
  shift
done
(($# > 1)) || fail "give the engine's flags, then --, then the trainer's command"
shift

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
engines=${MOIETY_ENGINE_NODES:-1}
[[ $engines =~ ^[1-9][0-9]*$ ]] && ((engines < ${#nodes[@]})) ||
  fail "MOIETY_ENGINE_NODES is $engines, but the engine and the trainer each need some of the job's ${#nodes[@]} nodes"
trainers=$((${#nodes[@]} - engines))

export MOIETY_RUN_DIR=${MOIETY_RUN_DIR:-$PWD/moiety-$SLURM_JOB_ID} MASTER_ADDR=${nodes[engines]}
run=$MOIETY_RUN_DIR
mkdir -p "$run"
# The engine would refuse a ready file that is in use, but by then the trainer could have reached the other job's engine.
if [[ -e $run/ready.instance ]]; then
  flock --nonblock --conflict-exit-code 75 "$run/ready.instance" true || (($? != 75)) ||
    fail "another job's engine is using $run; give each job its own MOIETY_RUN_DIR"
fi
for key in "$run/api.key" "$run/admin.key"; do
  [[ -s $key ]] || (umask 077 && od -An -vtx1 -N32 /dev/urandom | tr -d ' \n' >"$key")
done
echo "The ready file and the keys are in $run"

srun --relative=0 --nodes="$engines" --ntasks=$((engines * SLURM_NTASKS_PER_NODE)) \
  --mpi=pmix --cpu-bind=none --kill-on-bad-exit=1 "${MOIETY_BIN:-moiety}" serve --host 0.0.0.0 --port 0 \
  --ready-file "$run/ready" --api-key-file "$run/api.key" --admin-key-file "$run/admin.key" "${flags[@]}" &
engine=$!
srun --relative="$engines" --nodes="$trainers" --ntasks="$trainers" --ntasks-per-node=1 \
  --mpi=none --cpu-bind=none --kill-on-bad-exit=1 "$@" &
trainer=$!

status=0
wait -n || status=$?
if kill "$trainer" 2>/dev/null; then
  echo "The engine ended with status $status before the trainer did" >&2
  status=$((status ? status : 1))
else
  kill -USR1 "$engine" 2>/dev/null || true # srun passes this on; SIGTERM would make it kill the ranks.
fi
wait
exit "$status"

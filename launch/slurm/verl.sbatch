#!/bin/bash
# Starts Ray on every node of the job, and then runs a verl command on the first:
#   sbatch --nodes=2 verl.sbatch python -m verl.trainer.main_ppo actor_rollout_ref.rollout.name=moiety trainer.nnodes=2 ...
# verl starts the engines itself, from $MOIETY_BIN or the `moiety` on PATH. The job ends when the command does.
#SBATCH --job-name=moiety-verl
#SBATCH --output=%x-%j.log
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --no-requeue
set -euo pipefail

fail() {
  echo "verl.sbatch: $1" >&2
  exit 2
}

(($#)) || fail "give the command that runs verl"
for program in ray python "${MOIETY_BIN:-moiety}"; do
  command -v "$program" >/dev/null || fail "$program was not found; submit the job from the environment that has it"
done
python -c 'import sys, ray; sys.exit([int(part) for part in ray.__version__.split(".")[:2]] < [2, 52])' ||
  fail "Ray 2.52 or later is needed; earlier releases ignore the token, and would let anyone run code as you"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${nodes[0]}:6379
# Whoever can reach Ray's ports can run code as you, unless they need this token.
RAY_AUTH_TOKEN=$(od -An -vtx1 -N32 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
for node in "${nodes[@]}"; do
  role=(--address "$head")
  [[ $node != "${nodes[0]}" ]] || role=(--head --port "${head##*:}" --include-dashboard=false)
  srun --nodelist="$node" --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --mpi=none --cpu-bind=none \
    ray start --block --disable-usage-stats "${role[@]}" &
done

# verl refuses to start unless all its GPUs have joined.
export RAY_ADDRESS=$head
joined='import sys, ray; ray.init(); sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]))'
until timeout 120 python -c "$joined" "${#nodes[@]}"; do
  ((SECONDS < 600 && $(jobs -rp | wc -l) == ${#nodes[@]})) || fail "Ray did not start on all ${#nodes[@]} nodes"
  sleep 1
done

"$@"

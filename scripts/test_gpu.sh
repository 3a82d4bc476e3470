#!/usr/bin/env bash
# Runs every GPU test with the programs in DIR/bin (a build or a pack): kernels, compute-sanitizer, then end to end.
# usage: test_gpu.sh DIR [PYTEST_ARGUMENT...]   STAGES="kernels sanitizer e2e" and PYTHON choose what runs, and how.
set -uo pipefail

bin=$(realpath "${1:?usage: test_gpu.sh DIR [PYTEST_ARGUMENT...]}")/bin
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if ! nvidia-smi -L; then
  echo "No NVIDIA GPU was found, so no GPU test ran." >&2
  exit 1
fi
export MOIETY_REQUIRE_GPU=1 # A test that finds no GPU fails, and does not skip.

# Runs the kernel tests under the given tool, if any. They skip if they cannot use the GPU, which here is a failure.
kernels() {
  "$@" "$bin/kernels_test" --gtest_brief=1 --gtest_filter="Cuda/*-${left_out:-}" 2>&1 |
    awk '{ print } /^\[  SKIPPED \]/ { skipped = 1 } END { exit skipped }'
}

# One test makes an allocation fail on purpose, which the sanitizer would count as an error.
sanitizer() {
  left_out='*.RoomThatTheGpuLacks*' PATH=$PATH:/usr/local/cuda/bin kernels compute-sanitizer --error-exitcode 1
}

e2e() {
  MOIETY_BIN=$bin/moiety PYTHON=$python scripts/with_mps.sh scripts/pytest_gpu.sh "$@"
}

failed=()
for stage in ${STAGES:-kernels sanitizer e2e}; do
  echo "== $stage"
  case $stage in
    kernels | sanitizer) "$stage" ;;
    e2e) e2e "$@" ;;
    *) echo "Unknown stage; choose from kernels, sanitizer and e2e." >&2 && false ;;
  esac || failed+=("$stage")
done
if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi

#!/usr/bin/env bash
# Runs every GPU test with the programs in DIR/bin (a build or a pack): kernels, compute-sanitizer, then end to end.
# On Hopper it then does the same with --kernels portable, end to end only for the families, formats, adapters and drafts.
# usage: test_gpu.sh DIR [PYTEST_ARGUMENT...]
# STAGES="kernels sanitizer e2e", KERNELS="auto portable" and PYTHON choose what runs, and how.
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
  if [[ $MOIETY_TEST_KERNELS == portable ]]; then
    set -- tests/e2e/test_{parity,real_width,quantised,int4,gpt_oss,deepseek_v4,recurrent,sparse_attention,kv_cache}.py \
      tests/e2e/test_{lora,twelve_bits,drafting}.py "$@"
  fi
  MOIETY_BIN=$bin/moiety PYTHON=$python scripts/with_mps.sh scripts/pytest_gpu.sh "$@"
}

if [[ -z ${KERNELS:-} ]]; then
  KERNELS=auto
  [[ $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader) != 9.0* ]] || KERNELS="auto portable"
fi
failed=()
export MOIETY_TEST_KERNELS
for MOIETY_TEST_KERNELS in $KERNELS; do
  for stage in ${STAGES:-kernels sanitizer e2e}; do
    echo "== $stage, with --kernels $MOIETY_TEST_KERNELS"
    case $stage in
      kernels | sanitizer) "$stage" ;;
      e2e) e2e "$@" ;;
      *) echo "Unknown stage; choose from kernels, sanitizer and e2e." >&2 && false ;;
    esac || failed+=("$stage ($MOIETY_TEST_KERNELS)")
  done
done
if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi

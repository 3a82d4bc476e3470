#!/usr/bin/env bash
# Runs the C++ and the Python tests of a build, and names those that were skipped.
# usage: test.sh BUILD PYTHON [PYTEST_ARGUMENT...]
set -uo pipefail

build=$(realpath "${1:?usage: test.sh BUILD PYTHON [PYTEST_ARGUMENT...]}")
python=$2
shift 2
cd "$(dirname "$0")/.."
status=0

ctest --test-dir "$build" --output-on-failure --no-tests=error --timeout 900 || status=1
skipped=$(sed -n 's/^\[  SKIPPED \] \([^ ]*\)\..* ms)$/\1/p' "$build/Testing/Temporary/LastTest.log" | sort | uniq -c)
[[ -z $skipped ]] || printf 'C++ tests skipped, by suite:\n%s\n' "$skipped"

wrapper=()
if [[ ${CUDA_VISIBLE_DEVICES-all} ]] && nvidia-smi -L >/dev/null 2>&1; then
  wrapper=(scripts/with_mps.sh)
fi
cores=$(nproc)
MOIETY_BIN=$build/bin/moiety "${wrapper[@]}" "$python" -m pytest -q -n $((cores < 8 ? cores : 8)) --dist worksteal "$@" ||
  status=1
exit $status

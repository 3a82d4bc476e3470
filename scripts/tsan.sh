#!/usr/bin/env bash
# Builds the CPU engine with ThreadSanitizer, and runs the C++ tests of its threaded code and the short soak.
# usage: tsan.sh BUILD PYTHON
set -euo pipefail

build=$(realpath -m "${1:?usage: tsan.sh BUILD PYTHON}")
python=$2
cd "$(dirname "$0")/.."
tests=(engine_test commands_test adapters_test sync_test rank_test)

cmake -S . -B "$build" -G Ninja --log-level=WARNING -DMOIETY_CUDA=OFF -DCMAKE_BUILD_TYPE=Tsan \
  -DCMAKE_CXX_FLAGS_TSAN="-O1 -g1 -DNDEBUG -fsanitize=thread"
cmake --build "$build" -j "${JOBS:-$(nproc)}" --target moiety "${tests[@]}"

rm -f "$build"/race.*
export TSAN_OPTIONS="suppressions='$PWD/tests/tsan.supp' log_path='$build/race'"
status=0
for test in "${tests[@]}"; do
  "$build/bin/$test" --gtest_brief=1 --gtest_filter='-*Cheap' || status=1 # That one times itself.
done
MOIETY_BIN=$build/bin/moiety "$python" -m pytest -q tests/e2e/test_soak.py || status=1
if compgen -G "$build/race.*" >/dev/null; then
  cat "$build"/race.*
  exit 1
fi
((status)) || echo "ThreadSanitizer found nothing."
exit $status

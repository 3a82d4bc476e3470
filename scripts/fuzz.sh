#!/usr/bin/env bash
# Builds the readers of files and pushes with libFuzzer, ASan and UBSan, and fuzzes each. Findings land in BUILD.
# usage: fuzz.sh BUILD SECONDS [READER...]
set -euo pipefail

build=$(realpath -m "${1:?usage: fuzz.sh BUILD SECONDS [READER...]}")
seconds=$2
shift 2
(($#)) || set -- safetensors adapter expert_map loads push
cd "$(dirname "$0")/.."

cmake -S . -B "$build" -G Ninja --log-level=WARNING -DMOIETY_CUDA=OFF -DMOIETY_FUZZ=ON -DCMAKE_BUILD_TYPE=Fuzz \
  -DCMAKE_CXX_COMPILER=clang++
cmake --build "$build" -j "${JOBS:-$(nproc)}" --target fuzzer

# -entropic=0, since libFuzzer's entropic choice of inputs would take three quarters of the time.
status=0
for reader in "$@"; do
  mkdir -p "$build/corpus/$reader"
  folders=("$build/corpus/$reader")
  [[ ! -d tests/fuzz/inputs/$reader ]] || folders+=("tests/fuzz/inputs/$reader")
  if MOIETY_READER=$reader UBSAN_OPTIONS=print_stacktrace=1 "$build/bin/fuzzer" -max_total_time="$seconds" -timeout=20 \
    -entropic=0 -artifact_prefix="$build/$reader-" "${folders[@]}" >"$build/$reader.log" 2>&1; then
    echo "$reader: $(tail -n 1 "$build/$reader.log")"
  else
    echo "$reader has a finding:"
    grep -v '^#[0-9]' "$build/$reader.log"
    status=1
  fi
done
exit $status

#!/usr/bin/env bash
# Checks every source file. usage: lint.sh BUILD, where BUILD has been built, for its generated headers.
set -euo pipefail

build=$(realpath "${1:?usage: lint.sh BUILD}")
cd "$(dirname "$0")/.."
tools=${VENV:-.venv}/bin

"$tools/ruff" check
"$tools/ruff" format --check
"$tools/mypy"
git ls-files -z '*.h' '*.cc' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run -Werror

# clang-tidy 14 cannot parse CUDA 13's device code; nvcc's warnings cover the .cu files.
"$tools/python" scripts/tidy.py "$build" --jobs "${JOBS:-$(nproc)}"
echo "Lint is clean."

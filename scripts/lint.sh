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

# The .cc files that this build compiles, largest first. clang-tidy 14 cannot parse CUDA 13's device code.
git ls-files '*.cc' | while read -r file; do
  if grep -qF "\"$PWD/$file\"" "$build/compile_commands.json"; then echo "$file"; fi
done | xargs ls -S | xargs -P "${JOBS:-$(nproc)}" -n 1 clang-tidy -p "$build" --quiet 2>&1 |
  { grep -v ' warnings\? generated\.$' || true; }
echo "Lint is clean."

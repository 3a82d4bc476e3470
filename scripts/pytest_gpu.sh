#!/usr/bin/env bash
# Runs the end-to-end GPU tests. Only two of those marked `large` fit an 80 GB card at a time, so they have workers of
# their own, beside those of the rest.
# usage: PYTHON=... pytest_gpu.sh [PYTEST_ARGUMENT...]
set -uo pipefail

run() { "$PYTHON" -m pytest -q -n "$1" --dist worksteal -m "$2" "${@:3}"; }

log=$(mktemp)
trap 'rm "$log"' EXIT
run 2 "gpu and large" "$@" >"$log" 2>&1 &
workers=$((($(nproc) + 1) / 2)) # Each starts up to four ranks, and MPS takes 48 clients.
run $((workers < 8 ? workers : 8)) "gpu and not large" "$@"
rest=$?
wait $!
large=$?
cat "$log"
[[ "$rest $large" =~ ^(0 0|0 5|5 0)$ ]] # Status 5 is "no test selected", which the arguments may cause in one run.

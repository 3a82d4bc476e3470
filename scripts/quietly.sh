#!/usr/bin/env bash
# Runs a build, and shows only what it installs and each fifth of Ninja's progress. If it fails, its whole log follows.
# usage: quietly.sh COMMAND...
set -uo pipefail

progress() {
  local line fifths shown=-1
  while IFS= read -r line; do
    if [[ $line =~ ^\[([0-9]+)/([0-9]+)\]\ (Building|Linking) ]]; then
      fifths=$((5 * BASH_REMATCH[1] / BASH_REMATCH[2]))
      ((fifths == shown)) || echo "Compiling the engine: $((20 * fifths))%"
      shown=$fifths
    elif [[ $line =~ ^(Installing|This\ needs\ sudo) ]]; then
      echo "$line"
    fi
  done
}

log=$(mktemp)
trap 'rm "$log"' EXIT
NINJA_STATUS='[%f/%t] ' "$@" 2>&1 | tee "$log" | progress && exit
status=$?
cat "$log" >&2
exit $status

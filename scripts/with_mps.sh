#!/usr/bin/env bash
# Runs a command under a private MPS daemon, so that ranks sharing a GPU run side by side and do not take turns.
# It changes no setting of the card.
set -euo pipefail

if [[ -n ${CUDA_MPS_PIPE_DIRECTORY:-} ]]; then
  exec "$@"
fi
if ! command -v nvidia-cuda-mps-control >/dev/null; then
  echo "nvidia-cuda-mps-control was not found: ranks that share a GPU will be slow." >&2
  exec "$@"
fi

folder=$(mktemp -d)
export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
trap 'echo quit | timeout 30 nvidia-cuda-mps-control || true; rm -rf "$folder"' EXIT
nvidia-cuda-mps-control -d
"$@"

#!/usr/bin/env bash
# Writes the Python stubs of proto/moiety/v1 under DIR/moiety/v1 (default: python/). They are committed, so that the
# package installs without protoc. Use the distribution's old protoc: newer protobuf runtimes load its output,
# but older ones would not load that of a new protoc.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-python}
mkdir -p "$out/moiety/v1"
echo '"""Stubs of the gRPC API, written by scripts/generate_stubs.sh."""' >"$out/moiety/v1/__init__.py"
protoc -I proto --python_out="$out" --pyi_out="$out" --grpc_out="$out" \
  --plugin=protoc-gen-grpc="$(command -v grpc_python_plugin)" proto/moiety/v1/*.proto
python3 scripts/generate_request_keywords.py "$out/moiety/v1/engine_pb2.pyi" >"$out/moiety/v1/request_keywords.py"

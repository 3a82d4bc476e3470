#!/usr/bin/env bash
# Packs BUILD's programs for a GPU host that has CUDA, NCCL and Open MPI but not our other libraries.
# Writes BUILD/pack/, with the tests and the Python package beside them, and the same as BUILD/moiety-pack.tar.gz.
set -euo pipefail

build=$(realpath "${1:?usage: pack.sh BUILD}")
cd "$(dirname "$0")/.."
pack=$build/pack
# These libraries are not packed. The GPU host's driver, CUDA and MPI expect its own copies, and a second PMIx would
# clash with the first.
from_host='^(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|gomp|cuda|cudart|cublas|cublasLt|nccl|mpi|open-rte|open-pal|pmix|hwloc|udev|event_.*))\.so'

rm -rf "$pack"
mkdir -p "$pack/bin" "$pack/lib"
for name in moiety moiety_faulty kernels_test; do
  strip -o "$pack/bin/$name" "$build/bin/$name"
  ldd "$build/bin/$name" | awk '$2 == "=>" { print $1, $3 }' | while read -r library path; do
    [[ $library =~ $from_host ]] || cp -L "$path" "$pack/lib/$library"
  done
  # RPATH, unlike RUNPATH, also serves the libraries' own dependencies, and unlike LD_LIBRARY_PATH leaves Python alone.
  patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$pack/bin/$name"
done

tar -c --exclude=__pycache__ --exclude='*.egg-info' --exclude='*.cc' --exclude='*.h' \
  LICENSE pyproject.toml docs python scripts launch/slurm bench examples tests/conftest.py tests/e2e | tar -x -C "$pack"
{ git describe --always --dirty 2>/dev/null || echo unknown; } >"$pack/COMMIT"
tar -czf "$build/moiety-pack.tar.gz" -C "$build" --transform 's/^pack/moiety-pack/' pack
echo "Wrote $build/moiety-pack.tar.gz ($(du -h "$build/moiety-pack.tar.gz" | cut -f1))."
echo "On the GPU host: tar xf moiety-pack.tar.gz && moiety-pack/scripts/test_gpu.sh moiety-pack"

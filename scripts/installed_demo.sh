#!/usr/bin/env bash
# Runs the demo of an installation as a cluster's user might: the environment is not active, nothing names the engine,
# and the `mpirun` on PATH is that of some other MPI. An engine from pip must also need only the C and C++ runtimes.
# usage: installed_demo.sh PYTHON_ENVIRONMENT
set -euo pipefail

environment=$(realpath "${1:?usage: installed_demo.sh PYTHON_ENVIRONMENT}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset MOIETY_BIN PYTHONPATH
printf '#!/bin/sh\necho "the mpirun on PATH was used" >&2; exit 1\n' >mpirun
chmod +x mpirun
PATH=$scratch:$PATH "$environment/bin/python" -m moiety demo | tail -n 1

if compgen -G "$environment/lib/python*/site-packages/moiety_engine/bin/moiety" >/dev/null; then
  # The command is a Python script that then runs the engine, so the engine's libraries follow the first transfer.
  LD_DEBUG=libs "$environment/bin/moiety" --version 2>&1 |
    sed -n '/transferring control/,$ s/.*calling init: \(.*\/lib[^/]*\)$/\1/p' >loaded
  grep -q "moiety_engine/mpi/lib/libmpi" loaded
  if grep -vF "$environment/" loaded | grep -vE '/lib(c|m|dl|rt|pthread|resolv|util|stdc\+\+|gcc_s)\.so'; then
    echo "The engine took the libraries above from this machine, and not from its wheel." >&2
    exit 1
  fi
fi

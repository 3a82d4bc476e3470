#!/usr/bin/env bash
# Installs the missing system packages of the named groups (engine, test, lint, fuzz, pack, deb, slurm) on Debian or Ubuntu.
# Elsewhere, or with MOIETY_NO_INSTALL=1, it installs nothing and leaves it to CMake to find the libraries.
set -euo pipefail

declare -A groups=(
  [engine]="g++ cmake ninja-build ccache pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler
    protobuf-compiler-grpc libabsl-dev libopenmpi-dev openmpi-bin libhwy-dev libcli11-dev nlohmann-json3-dev
    libspdlog-dev libxxhash-dev libre2-dev prometheus-cpp-dev libmicrohttpd-dev python3-venv"
  [test]="libgtest-dev libgmock-dev"
  [lint]="clang-format clang-tidy git"
  [fuzz]="clang libclang-rt-dev"
  [pack]="patchelf"
  [deb]="dpkg-dev file"
  # These enable system services, so no make target asks for them.
  [slurm]="slurmctld slurmd slurm-client munge iproute2"
)

if [[ -n ${MOIETY_NO_INSTALL:-} ]] || ! command -v apt-get >/dev/null; then
  exit 0
fi

missing=()
for group in "$@"; do
  for package in ${groups[$group]}; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
done
((${#missing[@]})) || exit 0

echo "Installing missing packages: ${missing[*]}"
as_root=()
if ((EUID != 0)); then
  echo "This needs sudo. If these libraries come from conda, Spack or modules, set MOIETY_NO_INSTALL=1 instead."
  echo "docs/installing.md says how to install without root."
  command -v sudo >/dev/null || { echo "sudo was not found: install the packages as root, or see docs/installing.md." >&2; exit 1; }
  as_root=(sudo)
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"

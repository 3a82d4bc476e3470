#!/usr/bin/env bash
# Installs the last commit from conda-forge as docs/installing.md says, as a user without root, and runs the demo outside
# the checkout. Then pip builds the git URL there, and that engine runs without the conda environment.
# usage: test_conda.sh [FOLDER], with micromamba on PATH. Root runs it as the user `nobody`. A FOLDER is kept, so that
# the next run finds the packages and the compiler cache in it. CUDA, GPUS and JOBS are as for make.
set -euo pipefail

install() {
  cd source
  make install CUDA="$CUDA" PREFIX="$CONDA_PREFIX"
  pip install .
  cd ..
  python -m venv venv
  MOIETY_CUDA=$CUDA MOIETY_GPUS=$GPUS venv/bin/pip install "git+file://${PWD// /%20}/source#subdirectory=packaging/engine"
}

as_user() {
  # The packages and the engine are then for the glibc of Red Hat 8, the oldest that clusters commonly have.
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --file source/environment.yml
  micromamba run --name moiety scripts/quietly.sh bash -euc "$(declare -f install); install"
  rm -rf source
  echo "The demo, from conda-forge, as $(id -un):"
  scripts/installed_demo.sh "$MAMBA_ROOT_PREFIX/envs/moiety"
  rm -rf "$MAMBA_ROOT_PREFIX"/envs/moiety/lib/{libabsl,libgrpc,libmpi,libnccl,libcublas}*
  echo "The demo, from the git URL, built with conda-forge's compilers:"
  scripts/installed_demo.sh venv
}

command -v micromamba >/dev/null || { echo "test_conda.sh needs micromamba on PATH" >&2; exit 2; }
checkout=$(realpath "$(dirname "$0")/..")
if (($#)); then
  folder=$(realpath -m "$1")/moiety-conda
else
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
fi
mkdir -p "$folder/bin"
cd "$folder"
rm -rf source scripts venv mamba/envs
git clone --quiet --no-hardlinks "$checkout" source
cp -r source/scripts .
cp "$(command -v micromamba)" bin

user=()
if ((EUID == 0)); then
  chown -R nobody: .
  user=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
fi
unset MAKEFLAGS MAKELEVEL CUDA_HOME CUDA_PATH NCCL_HOME LD_LIBRARY_PATH CCACHE_DIR XDG_CACHE_HOME
export HOME=$folder MAMBA_ROOT_PREFIX=$folder/mamba PATH=$folder/bin:/usr/bin:/bin CUDA=${CUDA:-1} GPUS=${GPUS:-all}
export CCACHE_COMPILERCHECK=content # The compilers are installed anew in each run.
"${user[@]}" bash -euo pipefail -c "$(declare -f install as_user); as_user"

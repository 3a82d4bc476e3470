#!/usr/bin/env bash
# Runs `python -m moiety demo` outside the checkout, as it is installed in each of two ways: from the Debian package
# and a wheel, and from `make install` and the repository's git URL. The Python package is that of the last commit.
# usage: test_install.sh BUILD, after `make deb`. It changes nothing outside a temporary folder.
set -euo pipefail

build=$(realpath "${1:?usage: test_install.sh BUILD}")
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset MOIETY_BIN PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
"${PYTHON:-python3}" -m venv venv

demo() {
  echo "The demo, from $2:"
  [[ -f $1/share/moiety/slurm/serve.sbatch ]]
  PATH=$1/bin:$PATH venv/bin/python -m moiety demo | tail -n 1
}

package=$(find "$build" -maxdepth 1 -name 'moiety_*.deb' | sort -V | tail -n 1)
apt-get install --simulate "$package" >/dev/null # Its dependencies can be met.
dpkg-deb --extract "$package" root
git clone --quiet "$checkout" source
venv/bin/pip wheel --no-deps ./source
rm -rf source
venv/bin/pip install --no-compile moiety-*-py3-none-any.whl
demo "$scratch/root/usr" "the Debian package and the wheel"

rm -rf root
venv/bin/pip uninstall --yes moiety
cmake --install "$build" --prefix "$scratch/prefix" >/dev/null
venv/bin/pip install --no-compile "git+file://${checkout// /%20}"
demo "$scratch/prefix" "an installed engine and the git URL"

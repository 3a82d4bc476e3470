# make            the engine (build/bin/moiety) and the Python package (.venv)
# make demo       two ranks on the bundled model, with an adapter pushed during generation
# make test       every test that this machine can run
# make test-gpu   every GPU test, compute-sanitizer included
# make test-verl  the plug-in for verl, in an environment of its own; with a GPU, verl's trainer too
# make soak       ten minutes of a thousand streams, with pushes and moves
# make fuzz       the readers of files and pushes, under libFuzzer
# make tsan       the threaded code, under ThreadSanitizer
# make test-install  the demo, from the packages and outside the checkout
# make test-conda    the same from a conda-forge environment, as a user without root
# make bench      the GPU benchmarks, into build/bench.json
# make lint       clang-format, clang-tidy, ruff and mypy
# make pack       a build for a GPU host that lacks our libraries
# make deb        a Debian package of the engine
# make wheel      the Python package with the engine in it
# make install    the engine, under PREFIX
# CUDA=0 leaves out the CUDA back end, and CUDA=1 insists on it. GPUS says which GPUs to compile for.
# docs/development.md has the rest.

# conda's compilers set BUILD to the name of their platform.
ifeq ($(BUILD),$(CONDA_TOOLCHAIN_BUILD))
BUILD = build
endif
BUILD ?= build
VENV ?= .venv
PREFIX ?= /usr/local
PYTHON ?= python3
JOBS ?= $(shell nproc)
GPUS ?= $(MOIETY_GPUS)
SOAK_SECONDS ?= 600
FUZZ_SECONDS ?= 60

cuda_0 := OFF
cuda_1 := ON
cuda_ := AUTO
ifeq ($(cuda_$(CUDA)),)
$(error CUDA must be 0 or 1, not "$(CUDA)")
endif
cuda = $(cuda_$(CUDA))
tests = OFF
gpus = native
# What is installed or packed may run on other hosts.
deb install pack wheel: gpus = all

export MOIETY_BIN := $(abspath $(BUILD))/bin/moiety
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

# configure: with the calling target's `cuda`, `gpus` and `tests`.
configure = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DMOIETY_CUDA=$(cuda) -DMOIETY_TESTS=$(tests) \
	-DMOIETY_GPUS='$(or $(GPUS),$(gpus))' $(CMAKE_FLAGS)
compile = cmake --build $(BUILD) -j $(JOBS)

.PHONY: all engine with-tests demo test test-gpu test-verl test-install test-conda soak fuzz tsan bench lint
.PHONY: pack deb wheel install packages clean
.NOTPARALLEL:

all: engine $(VENV)/.installed

packages:
	@scripts/install_packages.sh engine

engine: packages
	$(configure)
	$(compile) --target moiety

with-tests: tests = ON
with-tests: packages
	@scripts/install_packages.sh test
	$(configure)
	$(compile)

# The demo runs on the CPU, so it does not wait for CUDA kernels to compile, unless the build already has them.
ifeq ($(CUDA)$(wildcard $(BUILD)/CMakeFiles/*/CMakeCUDACompiler.cmake),)
demo: cuda = OFF
endif
demo:
	@scripts/quietly.sh $(MAKE) all cuda=$(cuda)
	$(VENV)/bin/python -m moiety demo

# An engine without CUDA cannot use the machine's GPU, so its tests must not see one.
ifeq ($(CUDA),0)
test: export CUDA_VISIBLE_DEVICES =
endif
test: with-tests $(VENV)/.installed-test $(VENV)/verifiers/.installed
	@scripts/test.sh $(BUILD) $(VENV)/bin/python $(PYTEST_FLAGS)

test-gpu bench pack: cuda = ON
test-gpu: with-tests $(VENV)/.installed-test
	@PYTHON=$(abspath $(VENV))/bin/python scripts/test_gpu.sh $(BUILD) $(PYTEST_FLAGS)

test-verl: with-tests $(VENV)/verl/.installed
	$(VENV)/verl/bin/python -m pytest -q tests/verl_plugin
	$(VENV)/verl/bin/python -m pytest -q tests/e2e/test_verl.py

test-install: deb wheel
	@PYTHON=$(PYTHON) MOIETY_CUDA=$(or $(CUDA),1) MOIETY_GPUS='$(or $(GPUS),all)' scripts/test_install.sh $(BUILD)

test-conda:
	@CUDA=$(or $(CUDA),1) GPUS='$(or $(GPUS),all)' JOBS=$(JOBS) scripts/test_conda.sh $(FOLDER)

soak: engine $(VENV)/.installed-test
	MOIETY_SOAK_SECONDS=$(SOAK_SECONDS) $(VENV)/bin/python -m pytest -q tests/e2e/test_soak.py

fuzz: packages
	@scripts/install_packages.sh fuzz
	@JOBS=$(JOBS) scripts/fuzz.sh $(BUILD)-fuzz $(FUZZ_SECONDS) $(READERS)

tsan: packages $(VENV)/.installed-test
	@scripts/install_packages.sh test
	@JOBS=$(JOBS) scripts/tsan.sh $(BUILD)-tsan $(VENV)/bin/python

bench: engine $(VENV)/.installed-test
	$(VENV)/bin/python bench/run.py $(ROWS)

lint: with-tests $(VENV)/.installed-lint
	@scripts/install_packages.sh lint
	@VENV=$(VENV) JOBS=$(JOBS) scripts/lint.sh $(BUILD)

pack: with-tests
	@scripts/install_packages.sh pack
	@scripts/pack.sh $(BUILD)

deb: engine
	@scripts/install_packages.sh deb
	cd $(BUILD) && cpack

# A wheel lacks CUDA only if CUDA=0 says so.
ifeq ($(CUDA),)
test-install wheel: cuda = ON
endif
wheel: engine | $(VENV)/bin/pip
	rm -f $(BUILD)/moiety-*.whl
	MOIETY_BUILD=$(abspath $(BUILD)) MOIETY_CUDA=$(or $(CUDA),1) $(VENV)/bin/pip wheel --quiet --disable-pip-version-check \
		--no-deps --wheel-dir $(BUILD) ./packaging/engine
	@ls $(BUILD)/moiety-*.whl

install: engine
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD) $(BUILD)-fuzz $(BUILD)-tsan

$(VENV)/bin/pip: | packages
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing the Python package into $(VENV)"
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing the Python package and its '$*' extra into $(VENV)"
	@$(VENV)/bin/pip install --disable-pip-version-check --quiet --no-compile --editable '.[$*]'
	@touch $@

# verifiers pins an older openai than the other tests use. Its test puts this folder first on the path of a process.
$(VENV)/verifiers/.installed: | $(VENV)/.installed-test
	@echo "Installing verifiers into $(@D)"
	@$(VENV)/bin/pip install --disable-pip-version-check --quiet --no-compile --upgrade --target $(@D) \
		'verifiers==0.4.0; python_version >= "3.11"'
	@mkdir -p $(@D) && touch $@

# verl pins an older transformers and TRL than the other tests use. It shares their other packages, such as PyTorch.
site_packages = $$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')
$(VENV)/verl/.installed: $(VENV)/.installed-test
	@echo "Installing verl into $(@D)"
	@$(PYTHON) -m venv $(@D)
	@echo $(call site_packages,$(VENV)) >$(call site_packages,$(@D))/tests.pth
	@$(@D)/bin/pip install --disable-pip-version-check --quiet --no-compile --editable '.[verl]' transformers==5.9.0 trl==0.27.0
	@touch $@
